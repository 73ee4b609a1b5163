"""The trials of a sweep, as one `vmap` over the round.

Each trial keeps an ordinary State, so evaluating, saving and resuming know nothing of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import DivergedError
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.evaluation.global_model import Statistics
from fedjax_sim.engine.inputs import Cohort, Fixed, Inputs
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.round import Carried, Proposal, Round, read, run_clients
from fedjax_sim.engine.runner import Prepared
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.server import Update
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State, check_state
from fedjax_sim.engine.state.stores import Rows

T = TypeVar("T")
Result = tuple[State, Metrics] | DivergedError | None


def most_trials(simulation: Simulation) -> int:
    """The most trials to vmap at once: as many as fit, if that is faster than one after another."""
    engine = simulation.engine
    return 1 if engine.devices.debug else engine.sizing.trials(engine.cohort)


class Trials:
    """Steps variants of one simulation at once, and scores their global models at once.

    What is compiled for a round, and so how it rounds, depends on these variants and the round's
    number alone. It does not depend on which trials have ended or where they were resumed.
    """

    def __init__(self, simulations: Sequence[Simulation]) -> None:
        self._trials, self._engine = list(simulations), simulations[0].engine
        self._latest: dict[int, State] = {}  # what the last step returned, by trial
        self._scores: dict[tuple[Any, ...], list[Statistics]] = {}
        if len(self._trials) > 1:
            for trial in self._trials:
                trial.joint_scorer = self._score

    def step(self, states: Sequence[State | None]) -> list[Result]:
        """Runs one round of the trials that are furthest behind. The others' results are None.

        Args:
            states: For each trial its state, or None if it has ended.
        """
        round = min(int(state.round) for state in states if state is not None)
        due = {at: one for at, one in enumerate(states) if one is not None and one.round == round}
        proposals = self._propose(due, round) if len(self._trials) > 1 else {}
        results: list[Result] = [None] * len(states)
        self._latest, self._scores = {}, {}
        for at, state in due.items():
            trial = self._trials[at]
            try:
                done = (
                    trial.stepper.finish(state, *proposals[at]) if proposals else trial.step(state)
                )
                results[at], self._latest[at] = done, done[0]
            except DivergedError as error:
                results[at] = error
        return results

    def _propose(self, due: dict[int, State], round: int) -> dict[int, tuple[Prepared, Proposal]]:
        engine, algorithm = self._engine, self._engine.program.algorithm
        runner, pure_round = engine.whole_round(len(self._trials))
        engine.count_flops()
        for state in due.values():
            check_state(state)
        prepared = self._prepare(round)
        carried = {at: read(state, prepared[at].cohort) for at, state in due.items()}
        scalars = [trial.stepper.scalars(round) for trial in self._trials]
        # Trials with one cohort share its keys, and its data is gathered and augmented once.
        shared = all(one.cohort is prepared[0].cohort for one in prepared)
        cohorts = [replace(one.cohort, cases=(0,)) for one in prepared[: 1 if shared else None]]
        # The number of single messages is a shape, and may differ from trial to trial.
        vmapped = engine.compile_once(_Vmapped(pure_round, not algorithm.needs_each))
        stacked = RoundScalars(*map(np.stack, zip(*scalars, strict=True)))
        own, small = vmapped(runner.fixed(), self._filled(carried), stacked, cohorts)
        small = jax.device_get(small)

        found = {}
        for at, state in due.items():
            if algorithm.needs_each:
                inputs = Inputs(scalars[at], prepared[at].cohort)
                proposal = engine.round.conclude(state.server, own[at], inputs)
            else:
                (server, clients, examples), (measured, metrics, diverged) = own[at], small
                update = Update(server, {k: v[at] for k, v in metrics.items()}, diverged[at])
                if prepared[at].cohort.cases == (None,):
                    update = Update(state.server, {}, False)
                measured = {name: values[at] for name, values in measured.items()}
                proposal = Proposal(update, measured, clients, examples)
            found[at] = prepared[at], proposal
        return found

    def _prepare(self, round: int) -> list[Prepared]:
        """Every trial's plan in one capacity. Equal plans of one seed are laid out once."""
        runner, _ = self._engine.whole_round(len(self._trials))
        drawn: dict[Any, tuple[Any, ...]] = {}
        plans: dict[tuple[Any, ...], Plan] = {}
        for trial in self._trials:
            if (rule := (trial.seed, trial.stepper.planner.rule)) not in drawn:
                plan = trial.plan(round)
                seeds = (trial.seed, trial.stepper.planner.dp_seed)
                drawn[rule] = (*seeds, *(column.tobytes() for column in plan))
                plans[drawn[rule]] = plan
        capacity = runner.arranger.capacity(list(plans.values())) if len(plans) > 1 else None
        made = {key: runner.prepare(plan, key[0], round, capacity) for key, plan in plans.items()}
        return [made[drawn[trial.seed, trial.stepper.planner.rule]] for trial in self._trials]

    def _score(self, state: State, fields: Any, rows: Any) -> Statistics | None:
        """A trial's scores after the last step. The first trial to ask has all of them scored."""
        at = next((at for at, latest in self._latest.items() if latest is state), None)
        if at is None:
            return None
        key = (id(fields), None if rows is None else rows.tobytes())
        if key not in self._scores:
            models = {i: self._trials[i].model(one) for i, one in self._latest.items()}
            scalars = [trial.stepper.scalars(state.round) for trial in self._trials]
            scorer = self._engine.global_scorer
            self._scores[key] = scorer.several(self._filled(models), fields, scalars, rows)
        return self._scores[key][at]

    def _filled(self, by_trial: dict[int, T]) -> list[T]:
        """An entry for every trial. An idle trial borrows one, so that the shapes stay."""
        spare = next(iter(by_trial.values()))
        return [by_trial.get(at, spare) for at in range(len(self._trials))]


@dataclass(frozen=True)
class _Vmapped:
    """A round of all trials: with its server's phase if `whole`, else only the clients' phase."""

    round: Round
    whole: bool

    def __call__(
        self, fixed: Fixed, carried: list[Carried], scalars: RoundScalars, cohorts: list[Cohort]
    ) -> tuple[list[Tree], Tree]:
        """Each trial's large results, and all their small ones stacked for one transfer.

        `cohorts` has one for each trial, or one for all.
        """

        def trial(own: Carried, inputs: Inputs) -> tuple[Tree, Tree]:
            if not self.whole:
                return run_clients(self.round.clients_phase, fixed, own, inputs, ceiling), None
            update, measured, clients, examples = self.round.propose(fixed, own, inputs, ceiling)
            return (update.server, clients, examples), (measured, update.metrics, update.diverged)

        if len(cohorts) == 1:
            inputs = Inputs(scalars._replace(counters=scalars.counters[0]), cohorts[0])
            ceiling, axis = inputs.cohort.lanes, None
        else:
            inputs = Inputs(scalars, _stack(cohorts))
            ceiling, axis = inputs.cohort.lanes.max(axis=0), 0
        axes: Any = (0, Inputs(RoundScalars(axis, 0), axis))  # type: ignore[arg-type]
        large, small = jax.vmap(trial, axes)(_stack([_compact(one) for one in carried]), inputs)
        return [jax.tree.map(lambda a, at=at: a[at], large) for at in range(len(carried))], small


def _compact(carried: Carried) -> Carried:
    """With only the cohort's rows, so that stacking trials does not copy their whole tables."""

    def compact(rows: Any) -> Any:
        if rows is None or rows.index is None:
            return rows
        return Rows(rows.gather(), jnp.arange(len(rows.index)))

    return Carried(carried.server, compact(carried.clients), compact(carried.examples))


def _stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
