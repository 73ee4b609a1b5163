"""Randomness as a function of (seed, round, client, purpose).

Nothing random is carried from round to round. So algorithms that share a seed share their initial
model, cohorts and batches, and no result depends on how clients are laid out in chunks.
"""

import hashlib
import os
import zlib

import jax
import numpy as np

SECRET_BYTES = 32
PrivacySeed = int | bytes  # a number that anyone may know, or a secret


def derive(key: jax.Array, *labels: str | int | jax.Array) -> jax.Array:
    """An independent key for each sequence of labels, such as ("noise", round)."""
    for label in labels:
        key = jax.random.fold_in(key, _number(label) if isinstance(label, str) else label)
    return key


def generator(seed: int, round: int, purpose: str) -> np.random.Generator:
    """The host's generator for one purpose in one round."""
    return np.random.default_rng([seed, round, int(_number(purpose))])


def new_secret() -> bytes:
    """A PrivacySeed from the system's entropy."""
    return os.urandom(SECRET_BYTES)


def round_seed(seed: PrivacySeed, round: int, purpose: str) -> int:
    """A number's own value, or 64 bits of a secret for one purpose in one round.

    Neither NumPy's generator nor JAX's is made to hide its seed. A keyed hash is, so one round's
    cohort or noise tells nothing of any other.
    """
    if not isinstance(seed, bytes):
        return int(seed)
    digest = hashlib.blake2b(f"{purpose} {round}".encode(), digest_size=8, key=seed).digest()
    return int.from_bytes(digest)


def shuffles(
    seed: int,
    rounds: int | np.ndarray,
    purpose: str,
    clients: np.ndarray,
    epochs: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """For each (round, client, epoch, size), a permutation of range(size); all of them end to end.

    One sort of hashed positions does this for whole cohorts; a generator for each client would
    cost more than a small model's training.
    """
    distinct = sorted(set(np.ravel(rounds).tolist()))
    drawn = [generator(seed, round, purpose).bit_generator.random_raw() for round in distinct]
    stream = np.array(drawn, np.uint64)[np.searchsorted(distinct, rounds)]
    salts = _mix(_mix(stream + clients.astype(np.uint64)) + epochs.astype(np.uint64))
    segment = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    position = np.arange(len(segment)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    salt = np.repeat(salts, sizes)
    # Each mix is a bijection of 32-bit words, so positions never tie and any sort agrees.
    rank = position.astype(np.uint32)
    for word in (salt.astype(np.uint32), (salt >> np.uint64(32)).astype(np.uint32)):
        rank = _mix32(rank + word)
    order = segment << np.uint64(32) | rank
    bits = int(sizes.max(initial=0)).bit_length()
    if len(sizes).bit_length() + bits > 32:
        return position[np.argsort(order)]
    # Positions fit in the spare bits, and sorting values is several times as fast.
    packed = np.sort(order << np.uint64(bits) | position.astype(np.uint64))
    return packed.astype(np.int64) & (2**bits - 1)


def _number(purpose: str) -> np.uint32:
    return np.uint32(zlib.crc32(purpose.encode()))


def _mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(31)


def _mix32(words: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> np.uint32(shift)) * np.uint32(factor)
    return words ^ words >> np.uint32(16)
