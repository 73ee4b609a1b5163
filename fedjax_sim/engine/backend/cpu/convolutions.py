"""Faster forms, on a CPU, of convolutions and their gradients."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.convolutions import in_plain_layout, is_convolution

_MOST_MEETINGS = 32

# Along one axis, for each place of the output: the pairs (input's place, tap) that meet there.
Meetings = list[list[tuple[int, int]]]


def faster(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    if not is_convolution(equation):
        return None
    if meetings := _few_meetings(equation):
        return partial(in_plain_layout, partial(_meeting_convolution, meetings), **equation.params)
    return partial(in_plain_layout, _fenced_convolution, **equation.params)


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


def _few_meetings(equation: JaxprEqn) -> list[Meetings] | None:
    """Where taps meet real inputs and not padding, along each axis, if that is seldom."""
    params, layout = equation.params, equation.params["dimension_numbers"]
    if params["feature_group_count"] != 1:
        return None
    operands = zip(jaxprs.abstract([*equation.invars, *equation.outvars]), layout, strict=True)
    sizes = ([one.shape[axis] for axis in spec[2:]] for one, spec in operands)
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    found = []
    for size, taps, places, stride, (low, _), gap, reach in zip(
        *sizes, *(params[name] for name in names), strict=True
    ):
        if max(taps, places) > _MOST_MEETINGS:
            return None
        at = np.arange(places)[:, None] * stride + np.arange(taps) * reach - low
        real = (at % gap == 0) & (at >= 0) & (at // gap < size)
        found.append(
            [
                [(int(row[tap] // gap), int(tap)) for tap in np.flatnonzero(met)]
                for row, met in zip(at, real, strict=True)
            ]
        )
    count = math.prod(sum(map(len, axis)) for axis in found)
    return found if 0 < count <= _MOST_MEETINGS else None


def _meeting_convolution(
    meetings: list[Meetings],
    x: jax.Array,
    kernel: jax.Array,
    *,
    precision: Any,
    preferred_element_type: Any,
    **unused: Any,
) -> jax.Array:
    """A convolution of a tiny map, as one matrix product for each tap that meets a real input.

    The last stages of a ResNet on small images are mostly padding, and XLA's CPU backend is ten
    times slower still where a map is smaller than its kernel.
    """
    product = partial(jnp.dot, precision=precision, preferred_element_type=preferred_element_type)
    zeros = jnp.zeros((len(x), kernel.shape[-1]), preferred_element_type or x.dtype)
    results = []
    for place in itertools.product(*meetings):
        pairs = (zip(*pair, strict=True) for pair in itertools.product(*place))
        results.append(sum((product(x[:, *at], kernel[tap]) for at, tap in pairs), zeros))
    return jnp.stack(results, axis=1).reshape(len(x), *map(len, meetings), -1)
