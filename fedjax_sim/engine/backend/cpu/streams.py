"""Runs calls of a compiled function at the same time on one CPU device.

The operations of a local step are too short for XLA to spread well over cores, so each core gets
clients of its own. Unlike several CPU devices, streams share one copy of the data and the model.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from jaxlib.xla_client import execution_stream_id

_MOST = 16  # the host launches them one by one, and adds up their results


def available() -> int:
    """One for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST)


def launch(stream: int, compiled: Callable[..., Any], *args: Any) -> Any:
    """Dispatches a call that waits for earlier calls on its own stream only. 0 is the usual one."""
    with execution_stream_id(stream):
        return compiled(*args)
