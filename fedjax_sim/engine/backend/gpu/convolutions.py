"""Convolutions on a GPU as matrix products of patches."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.convolutions import in_channels_last, is_convolution

_MOST_PATCHES = 64


def patch_products(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that turns a convolution with few taps or few outputs into a matrix product."""
    if is_convolution(equation) and _has_few_patches(equation):
        return partial(in_channels_last, _patch_convolution, **equation.params)
    return None


def _has_few_patches(equation: JaxprEqn) -> bool:
    layout = equation.params["dimension_numbers"]
    (_, kernel), (result,) = jaxprs.abstract(equation.invars), jaxprs.abstract(equation.outvars)
    taps = math.prod(kernel.shape[axis] for axis in layout.rhs_spec[2:])
    positions = math.prod(result.shape[axis] for axis in layout.out_spec[2:])
    return equation.params["feature_group_count"] == 1 and min(taps, positions) <= _MOST_PATCHES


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

    Under `vmap` over clients' kernels, the product becomes a batched product, whereas a convolution
    would become a grouped convolution.
    """
    spatial = [(*edges, gap - 1) for edges, gap in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    taps = kernel.shape[:-2]
    reach = (np.array(taps) - 1) * rhs_dilation + 1
    positions = ((np.array(x.shape[1:-1]) - reach) // window_strides + 1).tolist()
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

    # A kernel's gradient is a convolution with many taps and few outputs, so slice by the fewer.
    if math.prod(taps) <= math.prod(positions):
        patches = slices(taps, rhs_dilation, positions, window_strides)
        result = product("nptc,tco->npo", patches, flat)
    else:
        patches = slices(positions, window_strides, taps, rhs_dilation)
        result = product("ntpc,tco->npo", patches, flat)
    return result.reshape(len(x), *positions, -1)
