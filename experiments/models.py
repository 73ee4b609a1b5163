"""Models that several scripts share."""

from typing import Any

import jax

import fedjax_sim as fs


def torch_linear(spec: fs.ModelSpec, rngs: Any) -> fs.Function:
    """A linear model that starts as PyTorch's does. At small rates the start shows to the end."""
    bound, shape = spec.num_features**-0.5, (spec.num_features + 1, spec.num_outputs)

    def init(key: jax.Array) -> dict[str, jax.Array]:
        drawn = jax.random.uniform(key, shape, minval=-bound, maxval=bound)
        return {"kernel": drawn[:-1], "bias": drawn[-1]}

    return fs.Function(init, lambda params, x: x @ params["kernel"] + params["bias"])
