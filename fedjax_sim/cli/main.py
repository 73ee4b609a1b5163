"""`fedjax-sim COMMAND`: finds the command, and turns a user's mistake into one message."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import fedjax_sim
from fedjax_sim.core.errors import DivergedError, UsageError, check_choice

# Each is a module of this package with a function `run(arguments)`.
COMMANDS = {
    "train": "Train one model and write a run folder.",
    "sweep": "Train a grid of settings, or compare algorithms.",
    "report": "Make a page of figures and tables from runs or a sweep.",
    "algorithms": "List the methods, with their hyperparameters, traffic and state.",
    "data": "Prepare a data set, show its statistics, or export it.",
    "leaf": "Do what LEAF's preprocess.sh and main.py do, by their flags.",
    "cache": "List what the cache folder holds, or clear it.",
    "trace": "Name the client that a suspect model of a TraMark run came from.",
}
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> NoReturn:
    # Imports and traces make objects that live on, so frequent searches for cycles are wasted.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.path.insert(0, os.getcwd())  # so that module:function finds the user's own files
    for number in (signal.SIGTERM, signal.SIGHUP) if sys.argv[1:2] == ["data"] else ():
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit)  # so that a half-written store is removed
    had_terminal = os.isatty(2)
    try:
        status = execute(sys.argv[1:])
        print(end="", flush=True)
    except BrokenPipeError:  # the reader has left, as `head` does
        status = 128 + signal.SIGPIPE
    except OSError:
        if not had_terminal or os.isatty(2):
            raise
        status = 128 + signal.SIGHUP  # printing failed, since the terminal has been closed
    finally:
        _silence_closed_streams()
    gc.freeze()  # or the interpreter would search them all again as it ends
    sys.exit(status)


def execute(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:12}{purpose}" for name, purpose in COMMANDS.items())
        print(f"Usage: fedjax-sim COMMAND [flags]\n\n{listing}\n\nEach command has --help.")
        return 0
    if arguments[0] == "--version":
        print(fedjax_sim.__version__)
        return 0
    try:
        check_choice("command", arguments[0], COMMANDS)
        importlib.import_module(f"fedjax_sim.cli.{arguments[0]}").run(arguments[1:])
    except (UsageError, DivergedError) as error:
        print(f"fedjax-sim: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _exit(number: int, frame: Any) -> NoReturn:
    sys.exit(128 + number)


def _silence_closed_streams() -> None:
    """Python would flush them again as it exits, complain, and change the status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
            continue
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
