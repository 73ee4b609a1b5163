"""Signals to stop as a flag, so that a loop can end its round and save before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fedjax_sim.engine.backend import hosts

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class Interrupts:
    """The signals that have arrived while `deferred` was in force."""

    def __init__(self) -> None:
        self.received: int | None = None

    def wants_stop(self) -> bool:
        """Whether to stop now. With several processes, all must ask at the same point."""
        if not hosts.anyone(self.received is not None):
            return False
        self.received = self.received or signal.SIGTERM  # it was sent to another process
        return True

    def _note(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt  # the user will not wait for the round to end
        self.received = self.received or number


@contextmanager
def deferred() -> Iterator[Interrupts]:
    """Holds SIGTERM, SIGHUP and Ctrl-C back until the block has ended, but not a second Ctrl-C.

    Then Ctrl-C raises KeyboardInterrupt, and the others SystemExit(128 + their number). A signal
    that is ignored stays so, and one that has the program's own handler goes to that handler.
    """
    interrupts = Interrupts()
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, interrupts._note))
        yield interrupts
    if received := interrupts.received:
        if signal.getsignal(received) == signal.SIG_DFL:
            raise SystemExit(128 + received)
        signal.raise_signal(received)
