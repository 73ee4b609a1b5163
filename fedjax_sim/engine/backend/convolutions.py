"""Functions that the CPU's and the GPU's rewrites of convolutions share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn


def is_convolution(equation: JaxprEqn) -> bool:
    """Whether an equation is a convolution without batch groups."""
    convolves = equation.primitive is lax.conv_general_dilated_p
    return convolves and equation.params["batch_group_count"] == 1


def in_channels_last(
    convolve: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    **params: Any,
) -> jax.Array:
    """Computes a convolution in any layout, as gradients have, by one in the NHWC layout.

    Args:
        convolve: Takes NHWC inputs, an HWIO kernel and `params`, and returns NHWC outputs.
        x: The inputs.
        kernel: The kernel.
        dimension_numbers: The layouts of `x`, `kernel` and the result.
        **params: The other parameters of the convolution's equation.
    """
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = dimension_numbers
    result = convolve(x.transpose(n, *space, c), kernel.transpose(*taps, i, o), **params)
    return result.transpose(np.argsort([out_n, *out_space, out_c]).tolist())
