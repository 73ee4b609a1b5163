"""The processes of a check. Each has the card's memory only while it lives, and fails alone."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

_SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}


class Child(NamedTuple):
    process: subprocess.Popen[str]
    errors: IO[str]


@dataclass
class Session:
    """What the parts of one check share.

    Attributes:
        scratch: A folder for jobs and intermediate results.
        peers_python: A Python with PyTorch.
        deadline: The `time.monotonic()` at which all processes are ended.
        tiny: Clients have two examples, and jobs few rounds.
    """

    scratch: Path
    peers_python: str
    deadline: float
    tiny: bool
    environment: dict[str, str] = field(default_factory=lambda: os.environ | _SHARED_CARD)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @contextmanager
    def start(self, command: Sequence[str], more: Mapping[str, str]) -> Iterator[Child]:
        """A process with more variables in its environment. It ends at the deadline at last."""
        with tempfile.TemporaryFile("w+") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            environment = self.environment | dict(more)
            with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
                timer = threading.Timer(self.seconds_left, process.kill)
                timer.start()
                try:
                    yield Child(process, errors)
                finally:
                    timer.cancel()
                    process.kill()

    def fault(self, child: Child) -> dict[str, str | list[str]]:
        """Why a process has ended without its answer."""
        status = child.process.wait()
        if self.seconds_left <= 0:
            return {"fault": "stopped at the time limit"}
        child.errors.seek(0)
        lines = child.errors.read().splitlines()
        reasons = [line for line in lines if "Error" in line] or lines or [f"status {status}"]
        return {"fault": reasons[-1][:300], "log": lines[-60:]}
