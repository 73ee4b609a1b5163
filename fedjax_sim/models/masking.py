"""Carries the padding mask and the mode to the layers that take statistics over a batch.

A user's model is called with its input alone, so they are kept in a context variable.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass
class Padding:
    """The mask of the forward pass that is being traced."""

    mask: jax.Array | None  # [rows], true for real examples
    running: bool = False  # whether normalizations must use their running statistics
    was_read: bool = False  # whether any layer took statistics over the batch


_current: ContextVar[Padding] = ContextVar("padding")


@contextmanager
def padding(mask: jax.Array | None, *, running: bool = False) -> Iterator[Padding]:
    """Makes `mask` known to `batch_mask` for the length of a forward pass."""
    token = _current.set(Padding(mask, running))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def uses_running_statistics() -> bool:
    return _current.get(Padding(None)).running


def batch_mask(x: jax.Array, given: jax.Array | None = None) -> jax.Array | None:
    """Which entries of `x`, [rows, ...], are real and within `given`. None if all of them are.

    If the first axis is not that of the examples, the result is of no use. `coupling.probe` then
    finds that the model reads padding, and it gets none.
    """
    current = _current.get(Padding(None))
    current.was_read = True
    if current.mask is None or len(x) % len(current.mask):
        return given
    rows = jnp.repeat(current.mask, len(x) // len(current.mask))
    mask = jnp.broadcast_to(rows.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    return mask if given is None else mask & given
