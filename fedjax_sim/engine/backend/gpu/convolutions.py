"""The two forms on a GPU of a convolution in which each lane has a kernel of its own.

`vmap` makes such a convolution a grouped one, with a group for each lane. It can stay so, and go to
cuDNN, or become a batched matrix product of patches. Patches suit a layer with few input channels,
where cuDNN's groups are too thin for the tensor cores, and one whose kernel is its largest array.
In other layers they multiply the memory traffic by the number of taps.

A convolution without groups, as in evaluation or in a chunk of one client, always goes to cuDNN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs, trees
from fedjax_sim.engine.backend.convolutions import in_channels_last, is_convolution

Form = Literal["by_layer", "cudnn", "patches"]

_MOST_GROWTH = 2  # of patches over the convolution's operands and result, when chosen by layer


def grouped(form: Form, equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule for convolutions with groups."""
    if not is_convolution(equation) or equation.params["feature_group_count"] == 1:
        return None
    if patch_bytes(form, equation):
        return partial(in_channels_last, _patches_by_group, **equation.params)
    taps, positions = _taps_and_positions(equation)
    if taps > positions:
        return partial(_kernel_gradient, **equation.params)
    return None


def patch_bytes(form: Form, equation: JaxprEqn) -> int:
    """The bytes of the patches that an operation gets once it has groups, or 0 if it gets none."""
    if form == "cudnn" or not is_convolution(equation):
        return 0
    taps, positions = _taps_and_positions(equation)
    x, _, result = arrays = jaxprs.abstract([*equation.invars, *equation.outvars])
    layout, groups = equation.params["dimension_numbers"], equation.params["feature_group_count"]
    batch, channels = (x.shape[axis] for axis in layout.lhs_spec[:2])
    if channels == groups == result.shape[layout.out_spec[1]] > 1:  # a depthwise layer
        return 0
    patches = batch * channels * taps * positions * x.dtype.itemsize
    return patches if form == "patches" or patches <= _MOST_GROWTH * trees.nbytes(arrays) else 0


def _taps_and_positions(equation: JaxprEqn) -> tuple[int, int]:
    """The spatial sizes of the kernel and of the result."""
    layout = equation.params["dimension_numbers"]
    (_, kernel), (result,) = jaxprs.abstract(equation.invars), jaxprs.abstract(equation.outvars)
    taps = math.prod(kernel.shape[axis] for axis in layout.rhs_spec[2:])
    return taps, math.prod(result.shape[axis] for axis in layout.out_spec[2:])


def _kernel_gradient(
    x: jax.Array, kernel: jax.Array, *, feature_group_count: int, **params: Any
) -> jax.Array:
    """The same convolution with its groups moved from the features to the batch.

    Only in that form does XLA recognize a kernel's gradient. Otherwise it asks cuDNN for a forward
    convolution whose kernel is as large as the image.
    """
    order = params["dimension_numbers"].lhs_spec
    x = x.transpose(order)
    x = x.reshape(len(x), feature_group_count, -1, *x.shape[2:]).swapaxes(0, 1)
    x = x.reshape(-1, *x.shape[2:]).transpose(np.argsort(order).tolist())
    params |= {"batch_group_count": feature_group_count, "out_sharding": None}
    return lax.conv_general_dilated(x, kernel, **params)


def _patches_by_group(
    x: jax.Array, kernel: jax.Array, *, feature_group_count: int, **params: Any
) -> jax.Array:
    x, kernel = (one.reshape(*one.shape[:-1], feature_group_count, -1) for one in (x, kernel))
    result = jax.vmap(lambda x, kernel: _patch_convolution(x, kernel, **params), -2, -2)(x, kernel)
    return result.reshape(*result.shape[:-2], -1)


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
    """A convolution as one gather and one matrix product."""
    spatial = [(*edges, gap - 1) for edges, gap in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    sizes, taps = x.shape[1:-1], kernel.shape[:-2]
    reach = (np.array(taps) - 1) * rhs_dilation + 1
    positions = ((np.array(sizes) - reach) // window_strides + 1).tolist()

    def offsets(counts: Sequence[int], steps: Sequence[int]) -> jax.Array:
        """The places of a grid's points in the flattened image."""
        grid = jnp.indices(counts).reshape(len(counts), -1)
        return sum(
            (grid[axis] * step * math.prod(sizes[axis + 1 :]) for axis, step in enumerate(steps)),
            jnp.zeros((), grid.dtype),
        )

    places = offsets(positions, window_strides)[:, None] + offsets(taps, rhs_dilation)
    patches = jnp.take(x.reshape(len(x), -1, x.shape[-1]), places, axis=1, mode="clip")
    result = jnp.einsum(
        "nptc,tco->npo",
        patches,
        kernel.reshape(-1, *kernel.shape[-2:]),
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    return result.reshape(len(x), *positions, -1)
