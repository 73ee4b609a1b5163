"""Encoders and decoders of one array. An `Encoded` holds exactly the bytes that are sent."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.algos.stages.stage import EncodedArray
from fedjax_sim.core import keys


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Encoded(EncodedArray):
    values: jax.Array  # [kept] numbers, or packed levels as uint8
    span: jax.Array | None  # float32 [2]: the least and the greatest value, if quantized
    positions: jax.Array | None  # packed as uint8, if the server cannot draw them itself
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})


@dataclass(frozen=True)
class Sketch:
    """Rotation, subsampling and quantization, in that order. Client and server share the key."""

    rotate: bool
    keep: float | None
    bits: int | None

    def encode(self, array: jax.Array, key: jax.Array) -> Encoded:
        padded, kept = self._sizes(array.size)
        values, span = array.ravel().astype(jnp.float32), None
        if self.rotate:
            values = hadamard(_signs(key, padded) * jnp.pad(values, (0, padded - array.size)))
        if kept < padded:
            values = values[_sample(key, padded, kept)]
        if self.bits is None:
            return Encoded(values.astype(array.dtype), None, None, array.shape, array.dtype)
        low, high, top = values.min(), values.max(), 2**self.bits - 1
        exact = (values - low) / jnp.where(high > low, high - low, 1) * top
        below = jnp.floor(exact)
        up = jax.random.uniform(keys.derive(key, "rounding"), exact.shape) < exact - below
        levels, span = jnp.minimum(below + up, top), jnp.stack([low, high])
        return Encoded(pack(levels, self.bits), span, None, array.shape, array.dtype)

    def decode(self, code: Encoded, key: jax.Array) -> jax.Array:
        size = math.prod(code.shape)
        padded, kept = self._sizes(size)
        values = code.values.astype(jnp.float32)
        if self.bits is not None and code.span is not None:
            low, high = code.span
            values = low + unpack(code.values, self.bits, kept) * (high - low) / (2**self.bits - 1)
        if kept < padded:
            values = _scatter(values * (padded / kept), _sample(key, padded, kept), padded)
        if self.rotate:
            values = (_signs(key, padded) * hadamard(values))[:size]
        return values.reshape(code.shape).astype(code.dtype)

    def _sizes(self, size: int) -> tuple[int, int]:
        padded = 2 ** (size - 1).bit_length() if self.rotate else size
        return padded, _kept_count(self.keep or 1, padded)


@dataclass(frozen=True)
class TopK:
    """The share of an array's entries that are largest in magnitude, with their positions."""

    share: float

    def encode(self, array: jax.Array, key: jax.Array) -> Encoded:
        values = array.ravel()
        _, at = lax.top_k(jnp.abs(values), _kept_count(self.share, array.size))
        return Encoded(
            values[at], None, pack(at, _position_bits(array.size)), array.shape, array.dtype
        )

    def decode(self, code: Encoded, key: jax.Array) -> jax.Array:
        size = math.prod(code.shape)
        assert code.positions is not None
        at = unpack(code.positions, _position_bits(size), len(code.values))
        return _scatter(code.values, at, size).reshape(code.shape)


def hadamard(values: jax.Array) -> jax.Array:
    """The orthonormal Walsh-Hadamard transform of 2^n values, which is its own inverse.

    >>> hadamard(jnp.array([1.0, 1.0, 1.0, 1.0])).tolist()
    [2.0, 0.0, 0.0, 0.0]
    """

    # Every level has the same shapes in this form, so one compiled body serves them all.
    def level(values: jax.Array, _: None) -> tuple[jax.Array, None]:
        a, b = jnp.split(values, 2)
        return jnp.stack([a + b, a - b], axis=1).ravel(), None

    if len(values) == 1:
        return values
    levels = len(values).bit_length() - 1
    return lax.scan(level, values, length=levels)[0] / math.sqrt(len(values))


def pack(numbers: jax.Array, bits: int) -> jax.Array:
    """Whole numbers below 2^bits, end to end in bytes.

    >>> pack(jnp.array([3, 0, 1, 2, 3]), 2).tolist()
    [147, 3]
    """
    digits = numbers.astype(jnp.uint32)[:, None] >> jnp.arange(bits, dtype=jnp.uint32) & 1
    return jnp.packbits(digits.astype(jnp.uint8), bitorder="little")


def unpack(packed: jax.Array, bits: int, count: int) -> jax.Array:
    """The `count` numbers that were packed."""
    digits = jnp.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return (digits.astype(jnp.int32) << jnp.arange(bits, dtype=jnp.int32)).sum(axis=1)


def _kept_count(share: float, size: int) -> int:
    return max(1, round(share * size))


def _position_bits(size: int) -> int:
    """The bits of a position among `size`."""
    return max(1, (size - 1).bit_length())


def _signs(key: jax.Array, size: int) -> jax.Array:
    return jax.random.rademacher(keys.derive(key, "signs"), (size,), jnp.float32)


def _sample(key: jax.Array, size: int, count: int) -> jax.Array:
    """Distinct positions, of which each has the chance count / size.

    One is drawn from each of `count` stretches, and all are shifted around by a random amount. The
    bias and the squared error depend on that chance alone, and a shuffle would cost a sort.
    """
    (short, longer), stretch = divmod(size, count), jnp.arange(count)
    within = jax.random.randint(keys.derive(key, "mask"), (count,), 0, short + (stretch < longer))
    shift = jax.random.randint(keys.derive(key, "shift"), (), 0, size)
    return (stretch * short + jnp.minimum(stretch, longer) + within + shift) % size


def _scatter(values: jax.Array, at: jax.Array, size: int) -> jax.Array:
    return jnp.zeros(size, values.dtype).at[at].set(values, unique_indices=True)
