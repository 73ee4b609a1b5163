"""A block is the rounds of one dispatch. This plans it, launches it and collects its results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core.alignment import aligned
from fedjax_sim.core.errors import DivergedError
from fedjax_sim.engine.fused import Figures, FusedRounds
from fedjax_sim.engine.inputs import Cohort
from fedjax_sim.engine.metrics import Metrics, Spending
from fedjax_sim.engine.plan.layout import Capacity
from fedjax_sim.engine.runner import Prepared
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state import stores
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.stepper import divergence


@dataclass
class Block:
    """The results of some rounds in a row, by each trial's place.

    Attributes:
        metrics: Of each round. A trial that diverged has those of the rounds before.
        states: After the last of a trial's `metrics`.
        diverged: The trials that diverged, which they did in the block's last round.
        rewind: Gives the states after only so many of the rounds, and uses `states` up. A block of
            one round has no need of it.
    """

    metrics: dict[int, list[Metrics]] = field(default_factory=dict)
    states: dict[int, State] = field(default_factory=dict)
    diverged: dict[int, DivergedError] = field(default_factory=dict)
    rewind: Callable[[int], dict[int, State]] | None = None

    @property
    def rounds(self) -> int:
        """The rounds that ran, a diverged one included."""
        return max(len(found) + (at in self.diverged) for at, found in self.metrics.items())


class _Series(NamedTuple):
    """A block's plans for the trials that share them."""

    cohort: Cohort  # padded to the room for rounds; it numbers rows as the next two fields do
    clients: np.ndarray | None  # the rows of the clients' store that the block uses
    examples: np.ndarray | None  # the same for the examples' store
    spending: Spending


class Planned(NamedTuple):
    """A block that is ready to launch."""

    first: int  # the rounds completed before it
    rounds: int
    series: list[_Series]
    scalars: RoundScalars


class Blocks:
    """Plans and launches the blocks of variants of one simulation.

    What is compiled for a round, and so how it rounds, depends on these variants and the round's
    number alone. It does not depend on which trials have ended, or where a block begins.

    Attributes:
        most: The most rounds of a block with the usual plans.
    """

    def __init__(self, trials: Sequence[Simulation]) -> None:
        self._trials, engine = trials, trials[0].engine
        self._engine, planners = engine, [trial.stepper.planner for trial in trials]
        rules = [(trial.seed, trial.stepper.planner.rule) for trial in trials]
        distinct = list(dict.fromkeys(rules))
        self._leaders = [trials[rules.index(rule)] for rule in distinct]  # who draws for a series
        self._runner, round = engine.whole_round(len(trials))
        self._skips_empty = not (
            engine.program.algorithm.updates_when_empty or all(one.steady for one in planners)
        )
        self._series = tuple(map(distinct.index, rules))
        fused = FusedRounds(round, self._series, self._skips_empty)
        self._run = engine.compile_once(fused, tiny=self._runner.tiny)
        self._cohort = max(planner.large_cohort for planner in planners)
        # Processes would have to agree on each block's length, which follows the clock.
        self._one_by_one = bool(self._runner.streamed) or engine.devices.spans_processes
        self._one_by_one |= not all(planner.predictable for planner in planners)
        self.most = self._room(self._runner.arranger.usual_capacity(self._cohort))

    def plan(self, first: int, most: int) -> Planned:
        """The next rounds after `first` completed ones: `most`, or as many as have equal shapes."""
        numbers = range(first, first + min(most, self.most))
        plans = [
            [leader.stepper.planner.draw(leader.seed, round) for round in numbers]
            for leader in self._leaders
        ]
        capacity, count = self._runner.arranger.shared_capacity(plans, self._cohort)
        room = self._room(capacity)
        numbers = numbers[: min(count, room)]
        series = []
        for leader, own in zip(self._leaders, plans, strict=True):
            prepared = self._runner.prepare_rounds(
                own[: len(numbers)], leader.seed, numbers, capacity
            )
            series.append(self._as_series(leader, prepared, room))
        each = [trial.stepper.stacked_scalars(numbers) for trial in self._trials]
        scalars = jax.tree.map(lambda *own: _padded(np.stack(own, axis=1), room), *each)
        return Planned(first, len(numbers), series, scalars)

    def launch(self, planned: Planned, due: Mapping[int, State]) -> "Launched":
        """Starts a block from these states, which it leaves as they are."""
        series = {at: planned.series[self._series[at]] for at in due}
        parts = {
            at: State(
                np.int32(0),
                state.server,
                stores.part(state.clients, series[at].clients),
                stores.part(state.examples, series[at].examples),
            )
            for at, state in due.items()
        }
        # An idle trial borrows a state and its numbers, so that the shapes stay and it is harmless.
        places = range(len(self._trials))
        lenders = [at if at in due else next(iter(due)) for at in places]
        run = partial(
            self._engine.devices.launch_aside,
            self._run,
            self._runner.fixed(),
            [parts[at] for at in lenders],
            planned.scalars._replace(hparams=planned.scalars.hparams[:, lenders]),
            [one.cohort for one in planned.series],
            np.array([at in due for at in places]),
        )
        return Launched(self._trials, planned, due, series, run, self._skips_empty)

    def _room(self, capacity: Capacity) -> int:
        if self._one_by_one:
            return 1
        slots = self._runner.arranger.slots(capacity)
        return self._engine.sizing.rounds(capacity, slots, len(self._leaders), len(self._trials))

    def _as_series(self, leader: Simulation, prepared: Prepared, room: int) -> _Series:
        (layout, cohort), program = prepared, self._engine.program
        initial, algorithm, slots = (
            self._engine.shapes.initial,
            program.algorithm,
            layout.lanes.shape[1],
        )
        messages = (slots if algorithm.pads_each else self._cohort) if algorithm.needs_each else 0
        cohort = replace(cohort, cases=(messages,), case=None, streamed={})
        clients = examples = None
        if jax.tree.leaves(initial.client):
            clients, places = _renumbered(cohort.clients, room, program.population.num_clients)
            cohort = replace(cohort, places=places)
        if (rows := cohort.example_rows) and jax.tree.leaves(initial.example):
            examples, places = _renumbered(rows.index, room, len(program.example_split or ()))
            cohort = replace(cohort, example_rows=rows._replace(index=places))
        cohort = jax.tree.map(partial(_padded, room=room), cohort)
        spending = leader.stepper.ledger.spending(layout, len(layout.lanes))
        return _Series(
            replace(cohort, streamed=prepared.cohort.streamed), clients, examples, spending
        )


class Launched:
    """A block that the devices are running. No store changes before `collect`."""

    def __init__(
        self,
        trials: Sequence[Simulation],
        planned: Planned,
        due: Mapping[int, State],
        series: Mapping[int, _Series],
        run: Callable[[np.int32], tuple[list[State], Figures, Any]],
        skips_empty: bool,
    ) -> None:
        self.planned, self.due, self._trials, self._series = planned, due, trials, series
        self._run, self._skips_empty = run, skips_empty
        self._ends, self._figures, self._ran = run(np.int32(planned.rounds))

    def wait(self) -> None:
        """Returns once the devices have run the block."""
        jax.block_until_ready(self._ran)

    def collect(self) -> Block:
        """The block's results. It writes to the stores, and so uses the states in `due` up."""
        figures, ran = jax.device_get((self._figures, self._ran))
        ran, block = int(ran), Block()
        failed = [at for at in self.due if figures.diverged[ran - 1, at]]
        before = self._run(np.int32(ran - 1))[0] if failed else []
        for at, state in self.due.items():
            count, ends = (ran - 1, before) if at in failed else (ran, self._ends)
            block.states[at] = self._written(at, state, ends[at], count)
            block.metrics[at] = self._metrics(at, figures, count)
        block.diverged = {at: divergence(self.planned.first + ran) for at in failed}
        block.rewind = partial(self._rewind, block.states)
        return block

    def _rewind(self, states: Mapping[int, State], count: int) -> dict[int, State]:
        ends = self._run(np.int32(count))[0]
        return {at: self._written(at, state, ends[at], count) for at, state in states.items()}

    def _written(self, at: int, state: State, end: State, count: int) -> State:
        """`state`, with `end` in every row that the whole block changes."""
        series, whole = self._series[at], self._ends[at]

        def write(store: stores.Store, index: Any, rows: Any, changed: Any) -> stores.Store:
            return (
                store
                if index is None
                else store.write(index, rows.rows, np.asarray(changed.written))
            )

        clients = write(state.clients, series.clients, end.clients, whole.clients)
        examples = write(state.examples, series.examples, end.examples, whole.examples)
        return State(self.planned.first + count, end.server, clients, examples)

    def _metrics(self, at: int, figures: Figures, count: int) -> list[Metrics]:
        spending = self._series[at].spending
        columns = {
            name: values[:count, at].tolist() for name, values in figures.from_server.items()
        }
        from_server: list[Mapping[str, Any]] = [
            {name: values[number] for name, values in columns.items()}
            if delivered or not self._skips_empty
            else {}
            for number, (_, delivered) in enumerate(spending.counts[:count])
        ]
        by_slot = {name: values[:, at] for name, values in figures.by_slot.items()}
        ledger = self._trials[at].stepper.ledger
        return ledger.account(self.planned.first, spending, by_slot, from_server)


def _renumbered(rows: np.ndarray, room: int, total: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of [rounds, width], repeated to a fixed length, and each one's place."""
    distinct, places = np.unique(rows, return_inverse=True)
    length = min(total, room * math.prod(rows.shape[1:]))
    return np.resize(distinct, length), places.reshape(rows.shape).astype(np.int32)


def _padded(rounds: np.ndarray, room: int) -> np.ndarray:
    """An array with room for so many rounds. The loop never reads those that are left unset."""
    if len(rounds) == room:
        return rounds
    padded = aligned((room, *rounds.shape[1:]), rounds.dtype)
    padded[: len(rounds)] = rounds
    return padded
