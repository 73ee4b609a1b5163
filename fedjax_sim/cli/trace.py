"""`fedjax-sim trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedjax_sim.cli import flags
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import setting
from fedjax_sim.runs.settings.config import declared


@dataclass(frozen=True)
class Trace:
    """Name the client that a suspect model came from, by its predictions alone."""

    run: str | None = setting(None, "The folder of a run of --algorithm=tramark.")
    suspect: str | None = setting(None, "The model: an .npz file like the run's client_params.")
    data: str | None = setting(None, "The run's data, if it has moved.")
    triggers: str | None = setting(None, "The run's copy of MNIST, if it has moved.")


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print("Usage: fedjax-sim trace --run=FOLDER --suspect=FILE [flags]\n")
        print(flags.describe("trace", declared(Trace), about=Trace.__doc__))
        return
    given = Trace(**flags.parse(arguments, declared(Trace)))
    if not (given.run and given.suspect):
        raise UsageError("trace needs --run, a TraMark run's folder, and --suspect, an .npz file.")

    from fedjax_sim.runs.tramark.verification import (
        examine,  # late, so that help does not wait for JAX
    )

    folder, suspect = Path(given.run).expanduser(), Path(given.suspect).expanduser()
    clients, rates = examine(folder, suspect, given.data, given.triggers)
    print("hit rate  client")
    for client, rate in zip(clients, rates, strict=True):
        print(f"{rate:8.1%}  {client}")
    first, *tied = (name for name, rate in zip(clients, rates, strict=True) if rate == rates.max())
    print("\nSome client always comes first, even for a model without a watermark.")
    if tied:
        print(f"This is a tie with {', '.join(tied)}, and so no evidence.")
    print(f"Traced to client {first}")
