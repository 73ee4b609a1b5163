"""The run loop. One run, the trials of a sweep and LEAF's main.py all go through it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fedjax_sim.core.errors import DivergedError
from fedjax_sim.engine.blocks import Block
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.trials import Horizon

Row = Mapping[str, Any]


class Recorder(Protocol):
    """What the loop needs of a run: where it stands, and a place for each round's results."""

    simulation: Simulation
    state: State

    @property
    def done(self) -> bool:
        """Whether no round is left to run."""

    def horizon(self, round: int) -> int:
        """How many rounds may follow `round` completed ones before the run needs its state."""

    def record(self, state: State | None, metrics: Metrics, seconds: float) -> Row:
        """Logs a round that took so long, and gives its row.

        Only a block's last round comes with its state. Then this evaluates and saves if due.
        """

    def finish(self, status: str) -> Any:
        """Ends the run as "finished", "diverged" or "stopped". Only the first call counts."""


def run_rounds(
    runs: Sequence[Recorder | None],
    advance: Callable[[list[State | None], Horizon], Block],
    wants_stop: Callable[[], bool] = lambda: False,
    callback: Callable[[int, Row], None] = lambda place, row: None,
) -> dict[int, DivergedError]:
    """Advances runs until all have ended, or until asked to stop. Either way, all are saved.

    Args:
        runs: Variants of one simulation. None keeps a place that has no run.
        advance: As `Trials.advance`.
        wants_stop: Is asked before each round is recorded. Once true, it stays so.
        callback: Is given a run's place and each of its rows. An exception from it saves all runs.

    Returns:
        The error of each run that diverged, by its place.
    """
    present = {place: run for place, run in enumerate(runs) if run is not None}
    simulation, diverged = next(iter(present.values())).simulation, {}

    def running_time() -> float:
        return time.perf_counter() - simulation.compile_seconds

    def horizon(round: int) -> int:
        return min(run.horizon(round) for run in present.values() if not run.done)

    while not (all(run.done for run in present.values()) or wants_stop()):
        states = [None if run is None or run.done else run.state for run in runs]
        started = running_time()
        block = advance(states, horizon)
        rounds = block.rounds
        seconds = (running_time() - started) / (rounds * len(block.metrics))
        for count in range(1, rounds + 1):
            rows = {}
            for place, found in block.metrics.items():
                run, state = present[place], block.states[place]
                if count <= len(found):
                    last = count == len(found)
                    rows[place] = run.record(state if last else None, found[count - 1], seconds)
                else:
                    run.state, diverged[place] = state, block.diverged[place]
                    run.finish("diverged")
            try:
                for place, row in rows.items():
                    callback(place, row)
            except BaseException:
                _rewind(present, block, count)
                for run in present.values():  # the round is whole, so it can be saved
                    run.finish("stopped")
                raise
            if count < rounds and wants_stop():
                _rewind(present, block, count)
                break
    for run in present.values():
        run.finish("finished" if run.done else "stopped")
    return diverged


def _rewind(runs: Mapping[int, Recorder], block: Block, recorded: int) -> None:
    """Gives the runs their states after the rounds of a block that they have recorded."""
    if block.rewind and recorded < block.rounds:
        for place, state in block.rewind(recorded).items():
            runs[place].state = state
