"""Faster forms, on a CPU, of the matrix product that gives a dense layer's weight gradient."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs

SMALL_BATCH = 16  # the most rows of a small batch; as many floats fill a vector register
LARGE_MATRIX = 2**20  # the fewest entries of a weight matrix that exceeds the caches of a core
_FUSED_GRADIENT = 2**14  # the fewest entries of a gradient that is faster when never stored
_SMALL_PRODUCT = 2**16  # the most multiply-adds of a product whose time is mostly its dispatch


def outer_products(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes a weight's gradient on a small batch as a sum of outer products."""
    match _gradient_shapes(equation):
        case (rows, m), (_, n) if rows <= SMALL_BATCH and m * n >= _FUSED_GRADIENT:
            return _sum_of_outer_products
    return None


def explicit_transpose(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes a small weight's gradient as a transpose and then a plain product."""
    match _gradient_shapes(equation):
        case (rows, m), (_, n) if rows * m * n <= _SMALL_PRODUCT:
            return _transpose_then_multiply
    return None


def materialize(batch: jax.Array) -> jax.Array:
    """A small batch of shape [rows, features], which XLA must compute once and keep in memory.

    JAX 0.10 fuses through an optimization barrier and would recompute the batch for each use, so
    the batch is multiplied by the identity. A row that is not finite then spoils the other rows,
    which is acceptable in training only.
    """
    return jnp.eye(len(batch), dtype=batch.dtype) @ batch


def _gradient_shapes(equation: JaxprEqn) -> list[tuple[int, ...]] | None:
    """The shapes of float32 matrices a and b, if the equation is a.T @ b, a weight's gradient."""
    if equation.primitive is not lax.dot_general_p:
        return None
    a, b, result = jaxprs.abstract([*equation.invars, *equation.outvars])
    (a_axes, b_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    if batch_axes or any(one.ndim != 2 or one.dtype != np.float32 for one in (a, b, result)):
        return None
    return [a.shape, b.shape] if (*a_axes, *b_axes) == (0, 0) else None


def _sum_of_outer_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b. The sum fuses with the weight's update, so it is never written to memory."""
    return reduce(jnp.add, map(jnp.outer, materialize(a), materialize(b)))


def _transpose_then_multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b. Under `vmap`, only a plain product is one kernel and not a call for each client."""
    return lax.optimization_barrier(lax.optimization_barrier(a.T) @ b)
