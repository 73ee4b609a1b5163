"""Arithmetic on pytrees, treated as one long vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.core import numerics

Tree = Any
Scalar = jax.Array | float

add = optax.tree.add  # (a, b) -> a + b
sub = optax.tree.sub  # (a, b) -> a - b
scale = optax.tree.scale  # (factor, a) -> factor * a


def zeros_like(a: Tree) -> Tree:
    """Zeros in the shapes and types of `a`, whose leaves may be abstract."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), a)


def dot(a: Tree, b: Tree) -> jax.Array:
    """The dot product over all leaves together."""
    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(lambda u, v: jnp.sum(u * v), a, b))))


def norm(a: Tree) -> jax.Array:
    """The Euclidean norm over all leaves together. Its gradient at zero is zero."""
    return numerics.sqrt(optax.tree.norm(a, squared=True))


def where(condition: Any, a: Tree, b: Tree) -> Tree:
    """`a` if the scalar `condition` holds, else `b`. A leaf that both share costs nothing."""
    return jax.tree.map(lambda u, v: u if u is v else jnp.where(condition, u, v), a, b)


def pick(stacked: Tree, at: jax.Array | int) -> Tree:
    """One of several trees that are stacked on a leading axis."""
    return jax.tree.map(lambda leaf: leaf[at], stacked)


def size(a: Tree) -> int:
    """The number of entries in all leaves, which may be abstract."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(a))


def nbytes(a: Tree) -> int:
    """The bytes in all leaves, which may be abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(a))
