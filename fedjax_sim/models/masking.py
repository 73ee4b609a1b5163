"""Carries the padding mask to the layers that take statistics over a batch.

A user's model is called with its input alone, so the mask is kept in a context variable.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fedjax_sim.core.errors import UsageError


@dataclass
class Padding:
    """The mask of the forward pass that is being traced."""

    mask: jax.Array | None  # [rows], true for real examples
    was_read: bool = False  # whether any layer took statistics over the batch


_current: ContextVar[Padding] = ContextVar("padding")


@contextmanager
def padding(mask: jax.Array | None) -> Iterator[Padding]:
    """Makes `mask` known to `batch_mask` for the length of a forward pass."""
    token = _current.set(Padding(mask))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def batch_mask(x: jax.Array, given: jax.Array | None = None) -> jax.Array | None:
    """Which entries of `x`, [rows, ...], are real and within `given`. None if all of them are."""
    current = _current.get(Padding(None))
    current.was_read = True
    if current.mask is None:
        return given
    if len(x) % len(current.mask):
        raise UsageError(
            f"A batch normalization got shape {x.shape} for a batch of {len(current.mask)}. "
            "Its input must have the examples on the first axis, so that padding can be left out."
        )
    rows = jnp.repeat(current.mask, len(x) // len(current.mask))
    mask = jnp.broadcast_to(rows.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    return mask if given is None else mask & given
