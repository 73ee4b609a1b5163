"""Convolutions with wide kernels on a CPU, as matrix products between real Fourier transforms.

A convolution sums input[i] * kernel[t] into output[p] wherever i + low = t + p. Each frequency of
that condition is the real part of a product of three phases, which is a sum of three products of
real cosines. So a 5 x 5 kernel on a 14 x 14 map takes 23 * 23 products for each pair of channels,
in place of 4,900.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from fedjax_sim.core import jaxprs

_TRANSFORM_COST = 40  # multiply-adds that take as long as making and reading one transformed entry
_WORTHWHILE = 0.8  # of the direct form's estimated time
_LARGEST_SIDE = 64  # of a map; the transforms are dense matrices
_STABLE = {
    *(lax.conv_general_dilated_p, lax.dot_general_p, lax.add_p, lax.sub_p, lax.mul_p, lax.neg_p),
    *(lax.max_p, lax.min_p, lax.tanh_p, lax.logistic_p),
    *(lax.reduce_window_max_p, lax.reduce_window_sum_p, lax.reduce_sum_p),
    *(lax.reshape_p, lax.transpose_p, lax.squeeze_p, lax.broadcast_in_dim_p),
    *(lax.slice_p, lax.concatenate_p),
    *(primitives.jit_p, primitives.custom_jvp_call_p),  # their inner equations are checked too
}


class Axis(NamedTuple):
    """One spatial axis of a convolution with stride 1.

    Attributes:
        size: The input's length.
        taps: The kernel's length.
        low: The padding before the input.
        high: The padding after the input.
    """

    size: int
    taps: int
    low: int
    high: int

    @property
    def positions(self) -> int:
        """The output's length."""
        return self.size + self.low + self.high - self.taps + 1

    @property
    def period(self) -> int:
        """The shortest period of the transform at which only padding wraps around."""
        return self.size + max(self.low, self.high)

    def transform(self, length: int, sign: int) -> np.ndarray:
        """[terms, length]: the transform of the input (`sign` -1) or of the kernel (`sign` 1)."""
        frequencies = np.arange(1, (self.period + 1) // 2)[:, None, None]
        turns = sign * frequencies * np.arange(length) / self.period + np.arange(3)[:, None] / 3
        highest = [(-1.0) ** np.arange(length)] * (1 - self.period % 2)
        return np.vstack([np.ones(length), *np.cos(2 * np.pi * turns), *highest])

    def inverse(self, of_input: np.ndarray, of_kernel: np.ndarray) -> np.ndarray:
        """[positions, terms]: the sums of the transforms' products that give the convolution."""
        i, t, p = np.ogrid[: self.size, : self.taps, : self.positions]
        selects = (i + self.low == t + p).reshape(-1, self.positions).astype(float)
        products = np.einsum("fi,ft->itf", of_input, of_kernel).reshape(len(selects), -1)
        return np.linalg.lstsq(products, selects)[0].T


def is_stable(equation: JaxprEqn) -> bool:
    """Whether an operation is known to keep the transforms' rounding errors small.

    An exact zero comes out of the transforms as rounding noise, which a comparison, a division or
    the gradient of a ReLU would magnify.
    """
    return equation.primitive in _STABLE


def fourier_transforms(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule for a 2-D convolution that is estimated to be faster by Fourier transforms.

    Use the rule only on a function whose equations all satisfy `is_stable`.
    """
    if equation.primitive is not lax.conv_general_dilated_p:
        return None
    params, layout = equation.params, equation.params["dimension_numbers"]
    x, kernel, result = jaxprs.abstract([*equation.invars, *equation.outvars])
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    if x.ndim != 4 or {*steps, params["feature_group_count"], params["batch_group_count"]} != {1}:
        return None
    if any(one.dtype != np.float32 for one in (x, kernel, result)) or np.min(params["padding"]) < 0:
        return None
    rows, inputs, *sizes = (x.shape[axis] for axis in layout.lhs_spec)
    outputs, _, *taps = (kernel.shape[axis] for axis in layout.rhs_spec)
    axes = [Axis(n, t, *pad) for n, t, pad in zip(sizes, taps, params["padding"], strict=True)]
    if max(sizes) > _LARGEST_SIDE:
        return None
    direct_terms = math.prod(axis.taps * axis.positions for axis in axes)
    terms, products = math.prod(len(a.transform(1, 1)) for a in axes), rows * inputs * outputs
    transformed = rows * inputs + rows * outputs + inputs * outputs
    cost = terms * (products + _TRANSFORM_COST * transformed)
    if cost >= _WORTHWHILE * direct_terms * products:
        return None
    return partial(_convolve, axes, layout)


def _convolve(
    axes: list[Axis], layout: lax.ConvDimensionNumbers, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    (n, c, *space), (o, i, *taps), (out_n, out_c, *out_space) = layout
    of_input = [axis.transform(axis.size, -1) for axis in axes]
    of_kernel = [axis.transform(axis.taps, 1) for axis in axes]
    inverse = list(map(Axis.inverse, axes, of_input, of_kernel))
    spectrum = _apply_along_axes(of_input, lax.optimization_barrier(x.transpose(*space, n, c)))
    kernel = lax.optimization_barrier(kernel.transpose(*taps, i, o))
    result = _apply_along_axes(inverse, spectrum @ _apply_along_axes(of_kernel, kernel))
    return result.transpose(np.argsort([*out_space, out_n, out_c]).tolist())


def _apply_along_axes(matrices: list[np.ndarray], array: jax.Array) -> jax.Array:
    """One matrix applied along each of the two leading axes."""
    first, second = (jnp.asarray(matrix, array.dtype) for matrix in matrices)
    flat = array.reshape(*array.shape[:2], -1)
    flat = lax.optimization_barrier(jnp.broadcast_to(second, (len(flat), *second.shape))) @ flat
    flat = first @ flat.reshape(len(flat), -1)
    return flat.reshape(len(first), len(second), *array.shape[2:])
