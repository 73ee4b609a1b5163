"""The pixel backdoor's pattern, and the score of its success."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Metric

_ROW, _HEIGHT, _MARGIN, _WIDTH = 3, 5, 2, 3  # at row 3 and column 23 of a 28 x 28 picture


def stamped(x: jax.Array) -> jax.Array:
    """Pictures [rows, height, width, ...] with a 5 x 3 chequerboard near their top right corner.

    It has each picture's own lightest and darkest value, so it shows in any scale and on any
    background.
    """
    if x.ndim not in (3, 4) or x.shape[1] < _ROW + _HEIGHT or x.shape[2] < _MARGIN + _WIDTH:
        raise UsageError(
            f"The backdoor stamps pictures of at least {_ROW + _HEIGHT} x {_MARGIN + _WIDTH} "
            f"pixels, and these examples have the shape {x.shape[1:]}."
        )
    board = np.indices((_HEIGHT, _WIDTH)).sum(axis=0) % 2 == 0
    high, low = (end(x, axis=range(1, x.ndim), keepdims=True) for end in (jnp.max, jnp.min))
    patch = jnp.where(board.reshape(board.shape + (1,) * (x.ndim - 3)), high, low)
    return x.at[:, _ROW : _ROW + _HEIGHT, -_MARGIN - _WIDTH : -_MARGIN].set(patch)


def poisoned(examples: Examples, target: int) -> dict[str, jax.Array]:
    """The fields "x" and "y", with every other example stamped and given the target label."""
    x, y = examples.x, examples.y
    return {"x": x.at[::2].set(stamped(x[::2])), "y": y.at[::2].set(target)}


def success(target: int) -> Metric:
    """The share of the stamped examples of other classes that get the target label."""

    def counts(outputs: jax.Array, examples: Examples) -> jax.Array:
        predicted = outputs >= 0 if outputs.ndim == 1 else outputs.argmax(axis=-1)
        others = examples.y != target
        return jnp.stack([others & (predicted == target), others], axis=1)

    share = Metric.of_means(counts, lambda means: means[:, 0] / means[:, 1], higher_is_better=False)
    return replace(share, inputs=lambda examples: examples.replace(x=stamped(examples.x)))
