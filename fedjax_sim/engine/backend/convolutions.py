"""What the platforms' rewrites of convolutions share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives


def is_convolution(equation: JaxprEqn) -> bool:
    """Whether an equation is a convolution without batch groups."""
    convolves = equation.primitive is primitives.conv_general_dilated_p
    return convolves and equation.params["batch_group_count"] == 1


def in_plain_layout(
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
