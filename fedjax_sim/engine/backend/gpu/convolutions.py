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
from fedjax_sim.engine.backend.convolutions import in_plain_layout, is_convolution

_MOST_PATCHES = 64


def faster(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    if is_convolution(equation) and _suits_patches(equation):
        return partial(in_plain_layout, _patch_convolution, **equation.params)
    return None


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
