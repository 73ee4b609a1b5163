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
from fedjax_sim.engine.backend.convolutions import in_channels_last, is_convolution

_MOST_TERMS = 32  # each becomes a matrix product

# Along one spatial axis, for each output position: the pairs (input position, tap) whose products
# are summed there. A tap is a position in the kernel. Pairs that read padding are left out.
Terms = list[list[tuple[int, int]]]


def skip_padding(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes a convolution of a tiny feature map without multiplying padding."""
    if is_convolution(equation) and (terms := _few_terms(equation)):
        return partial(in_channels_last, partial(_sum_terms, terms), **equation.params)
    return None


def channels_last(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes every convolution, including a gradient's, in the NHWC layout."""
    if not is_convolution(equation):
        return None
    return partial(in_channels_last, _convolve_between_barriers, **equation.params)


def _convolve_between_barriers(x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    """Inside a loop, XLA's CPU backend has a fast kernel for the NHWC layout only.

    The barriers stop XLA from folding the transposes back into the convolution.
    """
    last = x.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    layout = lax.ConvDimensionNumbers(nhwc, hwio, nhwc)
    params.pop("out_sharding", None)
    x, kernel = lax.optimization_barrier((x, kernel))
    result = lax.conv_general_dilated(x, kernel, dimension_numbers=layout, **params)
    return lax.optimization_barrier(result)


def _few_terms(equation: JaxprEqn) -> list[Terms] | None:
    """The terms along each spatial axis, or None if the convolution has too many terms."""
    params, layout = equation.params, equation.params["dimension_numbers"]
    if params["feature_group_count"] != 1:
        return None
    operands = zip(jaxprs.abstract([*equation.invars, *equation.outvars]), layout, strict=True)
    sizes = ([one.shape[axis] for axis in spec[2:]] for one, spec in operands)
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    found = []
    for size, taps, positions, stride, (low, _), gap, tap_gap in zip(
        *sizes, *(params[name] for name in names), strict=True
    ):
        if max(taps, positions) > _MOST_TERMS:
            return None
        at = np.arange(positions)[:, None] * stride + np.arange(taps) * tap_gap - low
        real = (at % gap == 0) & (at >= 0) & (at // gap < size)
        found.append(
            [
                [(int(row[tap] // gap), int(tap)) for tap in np.flatnonzero(is_real)]
                for row, is_real in zip(at, real, strict=True)
            ]
        )
    count = math.prod(sum(map(len, axis)) for axis in found)
    return found if 0 < count <= _MOST_TERMS else None


def _sum_terms(
    terms: list[Terms],
    x: jax.Array,
    kernel: jax.Array,
    *,
    precision: Any,
    preferred_element_type: Any,
    **unused: Any,
) -> jax.Array:
    """A convolution of a tiny map, as one matrix product for each term.

    The last stages of a ResNet on small images are mostly padding, and XLA's CPU backend is ten
    times slower still where a map is smaller than its kernel.
    """
    product = partial(jnp.dot, precision=precision, preferred_element_type=preferred_element_type)
    zeros = jnp.zeros((len(x), kernel.shape[-1]), preferred_element_type or x.dtype)
    results = []
    for position in itertools.product(*terms):
        pairs = (zip(*pair, strict=True) for pair in itertools.product(*position))
        results.append(sum((product(x[:, *at], kernel[tap]) for at, tap in pairs), zeros))
    return jnp.stack(results, axis=1).reshape(len(x), *map(len, terms), -1)
