"""The run loop. One run, the trials of a sweep and LEAF's main.py all go through it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fedjax_sim.core.errors import DivergedError
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.trials import Result

Row = Mapping[str, Any]


class Recorder(Protocol):
    """What the loop needs of a run: where it stands, and a place for each round's results."""

    simulation: Simulation

    @property
    def state(self) -> State: ...

    @property
    def done(self) -> bool:
        """Whether no round is left to run."""

    def record(self, state: State, metrics: Metrics, seconds: float) -> Row:
        """Logs a round that took so long, evaluates and saves if due, and gives its row."""

    def finish(self, status: str) -> Any:
        """Ends the run as "finished", "diverged" or "stopped". Only the first call counts."""


def run_rounds(
    runs: Sequence[Recorder | None],
    step: Callable[[list[State | None]], Sequence[Result]],
    wants_stop: Callable[[], bool] = lambda: False,
    callback: Callable[[int, Row], None] = lambda place, row: None,
) -> dict[int, DivergedError]:
    """Steps runs until all have ended, or until asked to stop. Either way, all are saved.

    Args:
        runs: Variants of one simulation. None keeps a place that has no run.
        step: As `Trials.step`.
        wants_stop: Is asked before each round.
        callback: Is given a run's place and each of its rows. An exception from it saves all runs.

    Returns:
        The error of each run that diverged, by its place.
    """
    present = {place: run for place, run in enumerate(runs) if run is not None}
    simulation, diverged = next(iter(present.values())).simulation, {}

    def running_time() -> float:
        return time.perf_counter() - simulation.compile_seconds

    while not (all(run.done for run in present.values()) or wants_stop()):
        states = [None if run is None or run.done else run.state for run in runs]
        started = running_time()
        results = {place: one for place, one in enumerate(step(states)) if one is not None}
        seconds, rows = (running_time() - started) / len(results), {}
        for place, result in results.items():
            if isinstance(result, DivergedError):
                diverged[place] = result
                present[place].finish("diverged")
            else:
                rows[place] = present[place].record(*result, seconds)
        try:
            for place, row in rows.items():
                callback(place, row)
        except BaseException:
            for run in present.values():  # the round is whole, so it can be saved
                run.finish("stopped")
            raise
    for run in present.values():
        run.finish("finished" if run.done else "stopped")
    return diverged
