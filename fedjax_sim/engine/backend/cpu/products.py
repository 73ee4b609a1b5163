"""Faster forms, on a CPU, of the matrix products in a dense layer's backward pass."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs

THIN = 16  # rows in a batch; as many floats fill a vector register
LARGE = 2**20  # entries of a weight matrix that is past the caches of a core
_FUSED = 2**14  # entries of a weight matrix whose gradient is better never stored
_SMALL = 2**16  # multiply-adds of a product whose time is mostly its dispatch


def faster(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    if equation.primitive.name != "dot_general":
        return None
    a, b, result = jaxprs.abstract([*equation.invars, *equation.outvars])
    (a_axes, b_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    if batch_axes or any(one.ndim != 2 or one.dtype != np.float32 for one in (a, b, result)):
        return None
    contracted = (*a_axes, *b_axes)
    if contracted == (0, 0) and a.shape[0] <= THIN and result.size >= _FUSED:
        return _sum_of_outer_products
    if contracted == (0, 0) and a.shape[0] * result.size <= _SMALL:
        return _transposed_first
    if contracted == (1, 1) and a.shape[0] <= THIN and b.size >= LARGE:
        return _weights_on_the_left
    return None


def _sum_of_outer_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b, a weight's gradient. It fuses with the update, and is never written to memory."""
    return reduce(jnp.add, map(jnp.outer, stored(a), stored(b)))


def _transposed_first(a: jax.Array, b: jax.Array) -> jax.Array:
    """a.T @ b. Under `vmap`, only the plain form is one kernel and not a call for each lane."""
    return lax.optimization_barrier(lax.optimization_barrier(a.T) @ b)


def _weights_on_the_left(a: jax.Array, weights: jax.Array) -> jax.Array:
    """a @ weights.T, an input's gradient. Only the right operand is repacked for each product."""
    return (weights @ jnp.pad(a.T, ((0, 0), (0, THIN - len(a)))))[:, : len(a)].T


def stored(thin: jax.Array) -> jax.Array:
    """The same values, made once. JAX 0.10 fuses through a barrier, and would remake them.

    A row that is not finite spoils the others, so this is for training only.
    """
    return jnp.eye(len(thin), dtype=thin.dtype) @ thin
