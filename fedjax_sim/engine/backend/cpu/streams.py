"""Runs calls of a compiled function at the same time on one CPU device.

The operations of a local step are too short for XLA to spread well over cores, so each core gets
clients of its own. Unlike several CPU devices, streams share one copy of the data and the model.
"""

from collections.abc import Callable
from typing import Any

from jaxlib.xla_client import execution_stream_id

from fedjax_sim.core import resources

_MOST_STREAMS = 16  # the host launches the streams one by one, and adds up their results


def available() -> int:
    """The number of streams: one for each core that this process may use."""
    return min(resources.cores(), _MOST_STREAMS)


def launch(stream: int, compiled: Callable[..., Any], *args: Any) -> Any:
    """Dispatches `compiled(*args)`, which waits only for earlier calls on the same stream.

    Stream 0 is the stream of all other JAX calls.
    """
    with execution_stream_id(stream):
        return compiled(*args)
