"""Trials that share a compiled program, run side by side on one more `vmap` axis.

Each trial keeps an ordinary State, so evaluating, saving and resuming know nothing of the others.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import DivergedError
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.clients import Outcome, Shared
from fedjax_sim.engine.evaluation.global_model import Statistics
from fedjax_sim.engine.program import Clock
from fedjax_sim.engine.runner import Prepared
from fedjax_sim.engine.simulation import Simulation, current_stores
from fedjax_sim.engine.state.state import Metrics, State
from fedjax_sim.engine.stepper import Served, commit

Result = tuple[State, Metrics] | DivergedError | None
_Ran = tuple[Prepared, Outcome, Served] | None

_FEW = 0.25  # so small a share of the trials is scored faster one by one


class _Cohort(NamedTuple):
    """The inputs that follow from a seed and a plan. Trials that agree in those share them."""

    lanes: Any
    order: Any
    streamed: Any


def width(simulation: Simulation) -> int:
    """How many variants of this simulation pay and fit side by side."""
    if simulation._devices.debug:
        return 1
    return simulation._sizing.trials(simulation.clients_per_round)


class Together:
    """Steps variants of one simulation at once."""

    def __init__(self, simulations: Sequence[Simulation]) -> None:
        self._trials = list(simulations)
        first = self._trials[0]
        self._runner, self._compiled = first._side_by_side(len(self._trials), _round)
        self._alike = len({trial.seed for trial in self._trials}) == 1
        self._latest: dict[State, Simulation] = {}
        self._scores: dict[tuple[Any, ...], dict[State, Statistics]] = {}
        for trial in self._trials:
            trial._scored_together = self._score

    def step(self, states: Sequence[State | None]) -> list[Result]:
        """One round of each trial that has a state. They need not stand at the same round."""
        results: list[Result] = [None] * len(states)
        live = {i: (self._trials[i], one) for i, one in enumerate(states) if one is not None}
        for (i, (trial, state)), ran in zip(live.items(), self._run(live), strict=True):
            try:
                results[i] = commit(state, *ran, trial._ledger) if ran else trial.step(state)
            except DivergedError as error:
                results[i] = error
        ended = zip(results, self._trials, strict=True)
        self._latest = {one[0]: trial for one, trial in ended if isinstance(one, tuple)}
        self._scores = {}
        return results

    def _score(self, state: State, fields: Any, rows: Any) -> Statistics | None:
        """The first trial to be evaluated after a step scores all that stand at its round."""
        peers = [one for one in self._latest if one.round == state.round]
        if state not in peers or len(peers) <= max(1, _FEW * len(self._trials)):
            return None
        key = (state.round, id(fields), None if rows is None else rows.tobytes())
        if key not in self._scores:
            full = peers + peers[:1] * (len(self._trials) - len(peers))
            models = [self._latest[one].model(one) for one in full]
            clocks = [(t := self._latest[one])._program.clock(t.seed, one.round) for one in full]
            found = self._trials[0]._global_scorer.several(models, fields, clocks, rows)
            self._scores[key] = dict(zip(peers, found, strict=False))
        return self._scores[key][state]

    def _run(self, live: dict[int, tuple[Simulation, State]]) -> list[_Ran]:
        """What each live trial has to commit, or None where it had better run alone."""
        if len(self._trials) == 1 or not live:
            return [None] * len(live)
        pairs = list(live.values())
        pairs[0][0]._lower_costs()
        prepared = self._prepare(pairs)
        clocks = [trial._program.clock(trial.seed, state.round) for trial, state in pairs]
        rows = []
        for (_, state), one in zip(pairs, prepared, strict=True):
            stores = current_stores(state)
            examples = stores.examples and stores.examples.read(one.layout)
            rows.append((state.server, stores.clients.read(one.layout.clients), examples))

        def full(entries: list[Any]) -> list[Any]:
            """A copy of the first takes the place of an ended trial, so the shapes stay."""
            return entries + entries[:1] * (len(self._trials) - len(entries))

        streamed = self._runner.streamed
        cohorts = [
            _Cohort(one.layout.lanes, one.layout.order, {s: one.data[s] for s in streamed})
            for one in (prepared[:1] if self._alike else full(prepared))
        ]
        resident = {s: one for s, one in prepared[0].data.items() if s not in streamed}
        stacked = Clock(*map(np.stack, zip(*full(clocks), strict=True)))
        own, small = self._compiled(full(rows), stacked, cohorts, resident)
        by_slot, from_server, finite = jax.device_get(small)

        ran: list[_Ran] = []
        for at, ((trial, state), one) in enumerate(zip(pairs, prepared, strict=True)):
            outcome, new = own[at]
            measured = {name: values[at] for name, values in by_slot.items()}
            outcome = outcome._replace(slots=outcome.slots._replace(metrics=measured))
            if finite is None or not trial._serve.is_due(one):
                served = trial._serve(state.server, one, outcome, clocks[at])
            else:
                served = Served(new, {k: v[at] for k, v in from_server.items()}, finite[at])
            ran.append((one, outcome, served))
        return ran

    def _prepare(self, pairs: list[tuple[Simulation, State]]) -> list[Prepared]:
        plans = [trial.plan(state.round) for trial, state in pairs]
        keys = [
            (trial.seed, state.round, _identity(plan))
            for (trial, state), plan in zip(pairs, plans, strict=True)
        ]
        distinct = dict(zip(keys, plans, strict=True))
        self._alike &= len(distinct) == 1  # never back, which would compile to and fro
        while True:
            made = {key: self._runner.prepare(plan, *key[:2]) for key, plan in distinct.items()}
            # Tables only grow, so if a later plan made them grow, a second try is uniform.
            if len({one.layout.shapes for one in made.values()}) == 1:
                return [
                    made[key]._replace(plan=plan) for key, plan in zip(keys, plans, strict=True)
                ]


def _identity(plan: Plan) -> bytes:
    return plan.clients.tobytes() + plan.steps.tobytes() + plan.delivered.tobytes()


def _round(
    run: Any, serve: Any, rows: list[Tree], clocks: Clock, cohorts: list[_Cohort], resident: Any
) -> tuple[list[tuple[Outcome, Tree]], Tree]:
    """A round of all trials: each one's large results, and their small ones stacked.

    Args:
        run: The compiled cohort.
        serve: The server's half, or None where that takes the uploads one by one.
        rows: Each trial's server state, clients' state and examples' state.
        clocks: Stacked.
        cohorts: One for each trial, or one for all.
        resident: The splits that are whole on the device.
    """

    def trial(own: Tree, clock: Clock, cohort: _Cohort, ceiling: jax.Array) -> tuple[Tree, Tree]:
        server, states, examples = own
        if shared:  # then keys are made once, and the data is gathered and augmented once
            clock = clock._replace(counters=clocks.counters[0])
        inputs = Shared(server, clock, resident | cohort.streamed, cohort.order)
        outcome = run(inputs, cohort.lanes, states, examples, ceiling)
        measured, slots = outcome.slots.metrics, outcome.slots._replace(metrics={})
        if serve is None:
            return (outcome._replace(slots=slots), None), (measured, {}, None)
        served = serve(server, outcome.uploads, None, clock)
        kept = outcome._replace(uploads=None, slots=slots._replace(weight=None))
        return (kept, served.server), (measured, served.metrics, served.finite)

    shared = len(cohorts) == 1
    cohort = cohorts[0] if shared else _stack(cohorts)
    ceiling = cohort.lanes if shared else cohort.lanes.max(axis=0)
    side_by_side = jax.vmap(partial(trial, ceiling=ceiling), (0, 0, None if shared else 0))
    large, small = side_by_side(_stack(rows), clocks, cohort)
    return [jax.tree.map(lambda a, at=at: a[at], large) for at in range(len(rows))], small


def _stack(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
