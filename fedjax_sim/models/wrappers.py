"""Changes to a Network that hold for any kind of model."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params
from fedjax_sim.models.adapters import Network
from fedjax_sim.models.masking import padding


def with_master_weights(network: Network) -> Network:
    """Keeps the arrays in JAX's default float type, and gives the model parameters of its own type.

    Small updates would be rounded away in bfloat16. With 64-bit JAX, every update is a float64.
    A buffer of whole numbers, such as a count of steps, becomes a float so that it can be averaged.
    """
    types = network.types
    for name, dtype in types.params.items():
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise UsageError(
                f"The parameter {name!r} is of type {dtype}, which has no gradient. Make it a "
                "float, or a constant of the model."
            )

    def init(key: jax.Array) -> Model:
        return jax.tree.map(_as_float, network.init(key))

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        # A frozen weight has no type here, and stays as it is.
        params = {k: jnp.asarray(v, types.params.get(k)) for k, v in model.params.items()}
        buffers = {
            k: v if _is_real(types.buffers[k]) else jnp.round(v).astype(types.buffers[k])
            for k, v in model.buffers.items()
        }
        returned, buffers = network.apply(Model(params, buffers), x, key, train)
        return jax.tree.map(_widened, returned), jax.tree.map(_as_float, buffers)

    return network._replace(init=init, apply=apply)


def row_by_row(network: Network) -> Network:
    """Evaluates each row as a batch of its own, so that no other row can change its outputs."""

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        if train:
            return network.apply(model, x, key, train)
        with padding(None, running=True):
            returned = jax.vmap(lambda row: network.apply(model, row[None], key, train)[0])(x)
        rows = jax.tree.map(lambda a: a[:, 0] if a.shape[1:2] == (1,) else a, returned)
        return rows, model.buffers

    return network._replace(apply=apply)


def _is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _as_float(array: Any) -> jax.Array:
    return array if jnp.iscomplexobj(array) else jnp.asarray(array, float)


def _widened(leaf: Any) -> Any:
    return _as_float(leaf) if hasattr(leaf, "dtype") and _is_real(leaf.dtype) else leaf
