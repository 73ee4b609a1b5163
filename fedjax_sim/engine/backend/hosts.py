"""What the processes of one run tell each other. All of them must make each call, in one order."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedjax_sim.core.errors import UsageError


def several() -> bool:
    """Whether there are other processes."""
    return jax.process_count() > 1


def is_writer() -> bool:
    """Whether this is the one process that writes files."""
    return jax.process_index() == 0


def anyone(flag: bool) -> bool:
    """Whether `flag` is true in any process."""
    if not several():
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def from_writer(text: str) -> str:
    """The writer's `text`, in every process."""
    if not several():
        return text
    sent = np.array(list(map(ord, text)), np.int32)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(sent))))
    received = multihost_utils.broadcast_one_to_all(np.resize(sent, length + 1))
    return "".join(map(chr, received[:length]))


@contextmanager
def refusing_together() -> Iterator[None]:
    """Makes one process's refusal everyone's, or the others would wait for it in the next round."""
    refusal = None
    try:
        yield
    except UsageError as error:
        refusal = error
    if anyone(refusal is not None):
        writers = from_writer(str(refusal or ""))
        raise refusal or UsageError(writers or "Another process cannot run this, and says why.")
