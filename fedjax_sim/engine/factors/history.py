"""The factors of a client's steps so far, and the products that are computed from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_BANDS = 16


class Factors(NamedTuple):
    """The matrix [m, n] that is the sum over all rows of weight * outer(left, right)."""

    left: jax.Array  # [..., steps, rows, m]
    right: jax.Array  # [..., steps, rows, n]
    weights: jax.Array  # [..., steps, rows]

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[-1], self.right.shape[-1]

    def transposed(self) -> "Factors":
        return Factors(self.right, self.left, self.weights)

    def scaled(self, scale: Any) -> "Factors":
        return self._replace(weights=scale * self.weights)

    def steps(self, first: Any, count: int) -> "Factors":
        """The factors of `count` consecutive steps."""
        axis = self.weights.ndim - 2
        return Factors(*(_slice(one, first, count, axis) for one in self))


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
        overlaps = lax.dot_general(x, _rows(part.left), (((1,), (1,)), ((), ())), precision)
        return jnp.dot(overlaps * part.weights.ravel(), _rows(part.right), precision=precision)

    room, rows = factors.weights.shape
    if (size := _block_steps(room, rows, filled.block_rows)) == room:
        return product(factors)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        return total + product(factors.steps(block * size, size))

    zeros = jnp.zeros((len(x), factors.shape[1]), x.dtype)
    return lax.fori_loop(0, (filled.steps + size - 1) // size, add_block, zeros)


def add_to(
    total: jax.Array,
    factors: Factors,
    filled: Filled,
    prepare: Callable[[Factors], Factors] = lambda part: part,
) -> jax.Array:
    """`total` plus the matrix, which is summed over any leading axes.

    Args:
        total: [m, n].
        factors: A history, or one for each lane.
        filled: How much of it to read.
        prepare: Is applied to the steps that are read.
    """

    def as_rows(part: Factors) -> tuple[jax.Array, jax.Array]:
        left, right, weights = prepare(part)
        return _rows(left), _rows(right * weights[..., None])

    room, rows = factors.weights.shape[-2:]
    if (size := _block_steps(room, rows, filled.block_rows)) == room:
        return total + _transposed_product(*as_rows(factors))

    def add_block(block: jax.Array, so_far: jax.Array) -> jax.Array:
        return _add_in_bands(so_far, *as_rows(factors.steps(block * size, size)))

    return lax.fori_loop(0, (filled.steps + size - 1) // size, add_block, total)


def _add_in_bands(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """total + left.T @ right, a band of rows at a time, so that no second matrix is needed."""

    def add_band(first: Any, count: int, so_far: jax.Array) -> jax.Array:
        band = _slice(so_far, first, count) + _transposed_product(
            _slice(left, first, count, 1), right
        )
        return lax.dynamic_update_slice_in_dim(so_far, band, first, 0, allow_negative_indices=False)

    height = max(1, len(total) // _BANDS)
    bands, rest = divmod(len(total), height)
    total = lax.fori_loop(0, bands, lambda at, so_far: add_band(at * height, height, so_far), total)
    return add_band(bands * height, rest, total) if rest else total


def _transposed_product(left: jax.Array, right: jax.Array) -> jax.Array:
    return lax.dot_general(left, right, (((0,), (0,)), ((), ())))


def _rows(factor: jax.Array) -> jax.Array:
    return factor.reshape(-1, factor.shape[-1])


def _slice(array: jax.Array, first: Any, count: int, axis: int = 0) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, first, count, axis, allow_negative_indices=False)


def _block_steps(room: int, rows: int, block_rows: int | None) -> int:
    return room if block_rows is None else min(room, max(1, block_rows // rows))
