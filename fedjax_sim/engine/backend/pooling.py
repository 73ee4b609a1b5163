"""Max pooling and its gradient as comparisons of strided slices."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs

_LARGEST_WINDOW = 16


def strided_slices(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule for max pooling over small windows that do not overlap, and for its gradient."""
    primitive, params = equation.primitive, equation.params
    if primitive is lax.reduce_window_max_p and _has_small_disjoint_windows(equation):
        return partial(_pool, window=params["window_dimensions"], padding=params["padding"])
    is_gradient = primitive is lax.select_and_scatter_add_p and params["select_prim"] is lax.ge_p
    if is_gradient and _has_small_disjoint_windows(equation):
        return partial(
            _pool_gradient, window=params["window_dimensions"], padding=params["padding"]
        )
    return None


def _has_small_disjoint_windows(equation: JaxprEqn) -> bool:
    """Whether a pooling's windows are small, and lie side by side without overlap."""
    params = equation.params
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    return (
        tuple(params["window_dimensions"]) == tuple(params["window_strides"])
        and math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
        and all(gap == 1 for gap in dilations)
        and jnp.issubdtype(jaxprs.abstract(equation.outvars)[0].dtype, jnp.floating)
    )


def _margins(
    shape: Sequence[int], window: Sequence[int], padding: Sequence[tuple[int, int]]
) -> list[tuple[int, int, int]]:
    """The padding, negative where it trims, after which whole windows cover the array."""
    return [
        (low, high - (size + low + high) % side, 0)
        for size, side, (low, high) in zip(shape, window, padding, strict=True)
    ]


def _candidates(
    x: jax.Array, window: Sequence[int], padding: Sequence[tuple[int, int]]
) -> list[jax.Array]:
    """For each position in a window, in row-major order, that entry of all the windows."""
    x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), _margins(x.shape, window, padding))
    return [lax.slice(x, at, x.shape, window) for at in itertools.product(*map(range, window))]


def _pool(x: jax.Array, window: Sequence[int], padding: Sequence[tuple[int, int]]) -> jax.Array:
    return reduce(jnp.maximum, _candidates(x, window, padding))


def _pool_gradient(
    grads: jax.Array, x: jax.Array, window: Sequence[int], padding: Sequence[tuple[int, int]]
) -> jax.Array:
    """Gives each window's gradient to its first largest entry, as XLA's own operation does."""
    best, *others = _candidates(x, window, padding)
    winner = jnp.zeros(best.shape, np.int32)
    for position, candidate in enumerate(others, start=1):
        winner = jnp.where(candidate > best, position, winner)
        best = jnp.maximum(best, candidate)
    winner, grads = lax.optimization_barrier((winner, grads))
    outer, inner = range(0, 2 * x.ndim, 2), range(1, 2 * x.ndim, 2)
    positions = jnp.expand_dims(jnp.arange(math.prod(window)).reshape(window), outer)
    is_winner = jnp.expand_dims(winner, inner) == positions
    spread = jnp.where(is_winner, jnp.expand_dims(grads, inner), 0)
    spread = spread.reshape(np.multiply(grads.shape, window).tolist())
    undo = [(-low, -high, 0) for low, high, _ in _margins(x.shape, window, padding)]
    return lax.pad(spread, jnp.zeros((), spread.dtype), undo)
