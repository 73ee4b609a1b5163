"""Advances one run, or the trials of a sweep side by side, by many rounds at a time.

Each trial keeps an ordinary State, so evaluating, saving and resuming know nothing of the others.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedjax_sim.core.errors import DivergedError
from fedjax_sim.engine.blocks import Block, Blocks, Launched, Planned
from fedjax_sim.engine.evaluation.global_model import Statistics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State, check_state

Horizon = Callable[[int], int]
"""The rounds completed -> how many more may run before the host needs the state."""

# A stop waits for at most three blocks: the one that runs, the next, and the first one again.
_BLOCK_SECONDS = 0.15


def most_trials(simulation: Simulation) -> int:
    """The most trials to vmap at once: as many as fit, if that is faster than one after another."""
    engine = simulation.engine
    return engine.sizing.trials(engine.cohort) if _has_one_shape(simulation) else 1


def _has_one_shape(simulation: Simulation) -> bool:
    """Whether both phases of any round can be one compiled function."""
    algorithm, steady = simulation.algorithm, simulation.stepper.planner.steady
    messages_vary = algorithm.needs_each and not (algorithm.pads_each or steady)
    selector = simulation.stepper.planner.selector
    return not (simulation.engine.devices.debug or messages_vary or selector)


class Trials:
    """Runs variants of one simulation at once, and scores their global models at once.

    Args:
        simulations: The variants.
        watched: A user's callback sees each round, and may change what a schedule gives next.
    """

    def __init__(self, simulations: Sequence[Simulation], *, watched: bool = False) -> None:
        self._trials, self._engine = list(simulations), simulations[0].engine
        self._latest: dict[int, State] = {}  # what the last block returned, by trial
        self._scores: dict[tuple[Any, ...], list[Statistics]] = {}
        self._blocks: Blocks | None = None
        several = len(self._trials) > 1
        # A loop cannot use a CPU's streams, and a round that gains by them is long anyway.
        if all(map(_has_one_shape, self._trials)) and (
            several or self._engine.chunking.streams == 1
        ):
            blocks = Blocks(self._trials)
            self._blocks = blocks if several or blocks.most > 1 else None
        self._plans_ahead = all(
            one.stepper.planner.predictable and not (watched and one.stepper.calls_schedules)
            for one in self._trials
        )
        self._length = 1  # of the next block, which follows the time that rounds take
        self._planned: Planned | None = None
        self._launched: Launched | None = None
        for trial in self._trials if several else ():
            trial.joint_scorer = self._score

    def advance(self, states: Sequence[State | None], horizon: Horizon) -> Block:
        """Runs some rounds of the trials that are furthest behind.

        Args:
            states: For each trial its state, or None if it has ended.
            horizon: Limits the rounds.
        """
        rounds = {at: int(state.round) for at, state in enumerate(states) if state is not None}
        first = min(rounds.values())
        due = {at: state for at, state in enumerate(states) if state and rounds[at] == first}

        def limit(round: int) -> int:
            """Trials that are behind stop where they have caught up with others."""
            return min([horizon(round), *(one - round for one in rounds.values() if one > first)])

        block = self._fused(self._blocks, due, first, limit) if self._blocks else self._stepped(due)
        self._latest = {at: one for at, one in block.states.items() if at not in block.diverged}
        self._scores = {}
        return block

    def close(self) -> None:
        """Waits for a block that was launched ahead and is no longer wanted."""
        if self._launched:
            self._launched.wait()

    def _stepped(self, due: Mapping[int, State]) -> Block:
        block = Block()
        for at, state in due.items():
            try:
                block.states[at], metrics = self._trials[at].step(state)
                block.metrics[at] = [metrics]
            except DivergedError as error:
                block.states[at], block.metrics[at], block.diverged[at] = state, [], error
        return block

    def _fused(self, blocks: Blocks, due: Mapping[int, State], first: int, limit: Horizon) -> Block:
        """Plans the next block while this one runs, and launches it before this one is logged."""
        devices, launched, planned = self._engine.devices, self._launched, self._planned
        self._launched = self._planned = None
        self._engine.count_flops()
        started = time.perf_counter() - devices.compile_seconds
        if launched is None or launched.due != due:  # states are compared by identity
            for state in due.values():
                check_state(state)
            if planned is None or planned.first != first or planned.rounds > limit(first):
                planned = self._plan(blocks, first, limit)
            launched = blocks.launch(planned, due)
        rounds = launched.planned.rounds
        if self._plans_ahead and limit(first + rounds):
            self._planned = self._plan(blocks, first + rounds, limit)
        launched.wait()
        seconds = time.perf_counter() - devices.compile_seconds - started
        if self._plans_ahead:
            affordable = int(rounds * _BLOCK_SECONDS / seconds)
            self._length = max(1, min(affordable, max(self._length, 2 * rounds)))
        block = launched.collect()
        # On one stream, what the host wants of a state would wait behind the next block.
        free = rounds < limit(first) or devices.streams > 1
        if self._planned and free and seconds < 2 * _BLOCK_SECONDS and not block.diverged:
            self._launched = blocks.launch(self._planned, dict(block.states))
        return block

    def _plan(self, blocks: Blocks, first: int, limit: Horizon) -> Planned:
        wanted = min(self._length, limit(first))
        planned = blocks.plan(first, wanted)
        if planned.rounds < wanted:  # plans beyond a change of shape are drawn in vain
            self._length = 2 * planned.rounds
        return planned

    def _score(self, state: State, fields: Any, rows: Any) -> Statistics | None:
        """A trial's scores after the last block. The first trial to ask has all of them scored."""
        at = next((at for at, latest in self._latest.items() if latest is state), None)
        if at is None:
            return None
        key = (id(fields), None if rows is None else rows.tobytes())
        if key not in self._scores:
            # An idle trial borrows a state, so that the shapes stay.
            servers = [self._latest.get(i, state).server for i in range(len(self._trials))]
            scalars = [trial.stepper.scalars(state.round) for trial in self._trials]
            self._scores[key] = self._engine.global_scorer.several(servers, fields, scalars, rows)
        return self._scores[key][at]
