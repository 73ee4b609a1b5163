"""The factors of a client's steps so far, and the products that are computed from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_MOST_LENGTHS = 8  # of a history in its final product; each is a branch to compile


class Factors(NamedTuple):
    """The matrix [m, n] that is the sum over all rows of weight * outer(left, right)."""

    left: jax.Array  # [..., steps, rows, m]
    right: jax.Array  # [..., steps, rows, n]
    weights: jax.Array  # [..., steps, rows]

    def transposed(self) -> "Factors":
        return Factors(self.right, self.left, self.weights)

    def scaled(self, scale: Any) -> "Factors":
        return self._replace(weights=scale * self.weights)

    def steps(self, first: Any, count: int) -> "Factors":
        """The factors of `count` consecutive steps."""
        axis = self.weights.ndim - 2
        return Factors(*(lax.dynamic_slice_in_dim(one, first, count, axis) for one in self))


@dataclass(frozen=True)
class Filled:
    """How much of a history's room has been written. The rest is zeros.

    Attributes:
        steps: The number of steps written, the same for all lanes of a chunk.
        block_rows: Products skip the rest, in blocks of about so many rows. With None they do not.
    """

    steps: Any = None
    block_rows: int | None = None


def empty(shape: tuple[int, ...], steps: int, rows: int, block_rows: int | None) -> Factors:
    """Room for so many steps of so many rows each, rounded up to whole blocks."""
    steps += -steps % _block_steps(steps, rows, block_rows)
    zeros = partial(jnp.zeros, dtype=jnp.float32)
    left, right = (zeros((steps, rows, width)) for width in shape)
    return Factors(left, right, zeros((steps, rows)))


def multiply(x: jax.Array, factors: Factors, filled: Filled, precision: Any) -> jax.Array:
    """x [k, m] times the matrix [m, n], without making the matrix."""

    def product(part: Factors) -> jax.Array:
        left, right = (one.reshape(-1, one.shape[-1]) for one in (part.left, part.right))
        overlaps = lax.dot_general(x, left, (((1,), (1,)), ((), ())), precision)
        return jnp.dot(overlaps * part.weights.ravel(), right, precision=precision)

    room, rows = factors.weights.shape
    if (size := _block_steps(room, rows, filled.block_rows)) == room:
        return product(factors)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        return total + product(factors.steps(block * size, size))

    zeros = jnp.zeros((len(x), factors.right.shape[-1]), x.dtype)
    return lax.fori_loop(0, (filled.steps + size - 1) // size, add_block, zeros)


def matrix(
    factors: Factors, filled: Filled, prepare: Callable[[Factors], Factors] = lambda part: part
) -> jax.Array:
    """The matrix, summed over any leading axes.

    Args:
        factors: A history, or one for each lane.
        filled: How much of it to read.
        prepare: Is applied to the steps that are read.
    """

    def product(steps: int, whole: Factors) -> jax.Array:
        left, right, weights = prepare(whole.steps(0, steps))
        summed = tuple(range(weights.ndim))
        return lax.dot_general(left, right * weights[..., None], ((summed, summed), ((), ())))

    room, rows = factors.weights.shape[-2:]
    size = max(_block_steps(room, rows, filled.block_rows), -(-room // _MOST_LENGTHS))
    if size == room:
        return product(room, factors)
    branches = [partial(product, steps) for steps in (*range(size, room, size), room)]
    return lax.switch((filled.steps - 1) // size, branches, factors)


def _block_steps(room: int, rows: int, block_rows: int | None) -> int:
    return room if block_rows is None else min(room, max(1, block_rows // rows))
