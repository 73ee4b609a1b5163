"""Faster forms, on a CPU, of the three matrix products of a dense layer."""

from collections.abc import Callable
from functools import partial, reduce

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
_BLOCK_ROWS = 64  # of a large matrix, which then fit in a core's cache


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


def row_blocks(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes batch @ matrix from a few rows of a large matrix at a time."""
    return _sum_over_row_blocks if _is_small_batch_by_large_matrix(equation, axis=0) else None


def batch_as_columns(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """The rule that computes batch @ matrix.T, an input's gradient, with a large matrix first."""
    return _matrix_first if _is_small_batch_by_large_matrix(equation, axis=1) else None


def _materialize(batch: jax.Array) -> jax.Array:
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


def _is_small_batch_by_large_matrix(equation: JaxprEqn, axis: int) -> bool:
    """Whether the equation multiplies a small batch by a large matrix, over the matrix's `axis`."""
    if equation.primitive is not lax.dot_general_p:
        return False
    batch, matrix, result = jaxprs.abstract([*equation.invars, *equation.outvars])
    (batch_axes, matrix_axes), (shared_axes, _) = equation.params["dimension_numbers"]
    return (
        (*batch_axes, *matrix_axes, *shared_axes) == (1, axis)
        and all(one.ndim == 2 and one.dtype == np.float32 for one in (batch, matrix, result))
        and batch.shape[0] <= SMALL_BATCH
        and matrix.size >= LARGE_MATRIX
        and min(matrix.shape) >= _BLOCK_ROWS
    )


def _sum_over_row_blocks(batch: jax.Array, matrix: jax.Array) -> jax.Array:
    """batch @ matrix. XLA's own product reads by columns, and so touches a page for each row."""
    cut = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

    def product(first: jax.Array | int, count: int) -> jax.Array:
        columns = cut(batch, first, count, axis=1)
        return columns @ cut(matrix, first, count)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        return total + product(block * _BLOCK_ROWS, _BLOCK_ROWS)

    blocks, rest = divmod(len(matrix), _BLOCK_ROWS)
    return lax.fori_loop(0, blocks, add_block, product(len(matrix) - rest, rest))


def _matrix_first(batch: jax.Array, matrix: jax.Array) -> jax.Array:
    """batch @ matrix.T. The matrix is read in its own order, and the batch fills whole vectors."""
    columns = jnp.pad(batch, ((0, -len(batch) % (SMALL_BATCH // 2)), (0, 0))).T
    return lax.optimization_barrier(matrix @ lax.optimization_barrier(columns)).T[: len(batch)]


def _sum_of_outer_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b. The sum fuses with the weight's update, so it is never written to memory."""
    return reduce(jnp.add, map(jnp.outer, _materialize(a), _materialize(b)))


def _transpose_then_multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b. Under `vmap`, only a plain product is one kernel and not a call for each client."""
    return lax.optimization_barrier(lax.optimization_barrier(a.T) @ b)
