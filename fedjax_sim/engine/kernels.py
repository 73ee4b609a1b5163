"""Swaps the operations that XLA runs slowly for equal ones that it runs fast.

This edits the traced step after differentiation, so it serves every model and algorithm, and the
step that is costed and debugged stays as it was written.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from fedjax_sim.core import jaxprs

_LARGEST_WINDOW = 16
_MOST_PATCHES = 64


def accelerated(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """`function` with faster convolutions and max pooling for a platform. Not differentiable."""

    def change(equation: JaxprEqn) -> JaxprEqn:
        replacement = _replacement(equation, platform)
        if replacement is None:
            return equation
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*jaxprs.abstract(equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    def run(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        results = jaxpr_as_fun(jaxprs.edit(traced, change))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _replacement(equation: JaxprEqn, platform: str) -> Callable[..., jax.Array] | None:
    name, params = equation.primitive.name, equation.params
    if name == "conv_general_dilated" and params["batch_group_count"] == 1:
        if platform == "cpu":
            return partial(_in_plain_layout, _fenced_convolution, **params)
        if platform == "gpu" and _suits_patches(equation):
            return partial(_in_plain_layout, _patch_convolution, **params)
    if name == "reduce_window_max" and _tiles(equation):
        return partial(_pool, window=params["window_dimensions"], padding=params["padding"])
    if name == "select_and_scatter_add" and _tiles(equation) and params["select_prim"] is lax.ge_p:
        return partial(_unpool, window=params["window_dimensions"], padding=params["padding"])
    return None


def _in_plain_layout(
    convolve: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    **params: Any,
) -> jax.Array:
    """Any convolution, a gradient's included, as one of NHWC inputs with an HWIO kernel."""
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = dimension_numbers
    result = convolve(x.transpose(n, *space, c), kernel.transpose(*taps, i, o), **params)
    return result.transpose(np.argsort([out_n, *out_space, out_c]).tolist())


def _fenced_convolution(x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    """Inside a loop, XLA's CPU backend has a fast kernel for the plain layout only.

    The barriers stop it from folding the transposes back into the convolution.
    """
    last = x.ndim - 1
    channels_last = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    params.pop("out_sharding", None)
    x, kernel = lax.optimization_barrier((x, kernel))
    result = lax.conv_general_dilated(x, kernel, dimension_numbers=layout, **params)
    return lax.optimization_barrier(result)


def _suits_patches(equation: JaxprEqn) -> bool:
    layout = equation.params["dimension_numbers"]
    (_, kernel), (result,) = jaxprs.abstract(equation.invars), jaxprs.abstract(equation.outvars)
    taps = math.prod(kernel.shape[axis] for axis in layout.rhs_spec[2:])
    places = math.prod(result.shape[axis] for axis in layout.out_spec[2:])
    return equation.params["feature_group_count"] == 1 and min(taps, places) <= _MOST_PATCHES


def _patch_convolution(
    x: jax.Array,
    kernel: jax.Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    precision: Any,
    preferred_element_type: Any,
    **unused: Any,
) -> jax.Array:
    """A convolution as shifted slices and one matrix product.

    With a kernel for each client, that is a batched product and not a grouped convolution.
    """
    spatial = [(*edges, gap - 1) for edges, gap in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    taps = kernel.shape[:-2]
    reach = (np.array(taps) - 1) * rhs_dilation + 1
    places = ((np.array(x.shape[1:-1]) - reach) // window_strides + 1).tolist()
    product = partial(
        jnp.einsum, precision=precision, preferred_element_type=preferred_element_type
    )
    flat = kernel.reshape(-1, *kernel.shape[-2:])

    def slices(
        shifts: Sequence[int], by: Sequence[int], counts: Sequence[int], steps: Sequence[int]
    ) -> jax.Array:
        """[batch, counts, shifts, channels], with both middle axes flattened."""
        cuts = []
        for shift in itertools.product(*map(range, shifts)):
            first = np.multiply(shift, by)
            limit = first + (np.array(counts) - 1) * steps + 1
            cuts.append(x[:, *map(slice, first.tolist(), limit.tolist(), steps)])
        return jnp.stack(cuts, axis=-2).reshape(len(x), -1, len(cuts), x.shape[-1])

    # A kernel's gradient is a convolution with many taps and few outputs: cut by the fewer.
    if math.prod(taps) <= math.prod(places):
        result = product("nptc,tco->npo", slices(taps, rhs_dilation, places, window_strides), flat)
    else:
        result = product("ntpc,tco->npo", slices(places, window_strides, taps, rhs_dilation), flat)
    return result.reshape(len(x), *places, -1)


def _tiles(equation: JaxprEqn) -> bool:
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
    """For each place in a window, in row-major order, that entry of all the windows."""
    x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), _margins(x.shape, window, padding))
    return [lax.slice(x, at, x.shape, window) for at in itertools.product(*map(range, window))]


def _pool(x: jax.Array, window: Sequence[int], padding: Sequence[tuple[int, int]]) -> jax.Array:
    return reduce(jnp.maximum, _candidates(x, window, padding))


def _unpool(
    grads: jax.Array, x: jax.Array, window: Sequence[int], padding: Sequence[tuple[int, int]]
) -> jax.Array:
    """Gives each window's gradient to its first largest entry, as XLA's own operation does."""
    best, *others = _candidates(x, window, padding)
    winner = jnp.zeros(best.shape, np.int32)
    for place, candidate in enumerate(others, start=1):
        winner = jnp.where(candidate > best, place, winner)
        best = jnp.maximum(best, candidate)
    winner, grads = lax.optimization_barrier((winner, grads))
    outer, inner = range(0, 2 * x.ndim, 2), range(1, 2 * x.ndim, 2)
    places = jnp.expand_dims(jnp.arange(math.prod(window)).reshape(window), outer)
    spread = jnp.where(jnp.expand_dims(winner, inner) == places, jnp.expand_dims(grads, inner), 0)
    spread = spread.reshape(np.multiply(grads.shape, window).tolist())
    undo = [(-low, -high, 0) for low, high, _ in _margins(x.shape, window, padding)]
    return lax.pad(spread, jnp.zeros((), spread.dtype), undo)
