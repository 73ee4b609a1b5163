"""Draws each round's plan, and checks the plans that users make."""

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import Plan, Sampler
from fedjax_sim.core.settings import check_count
from fedjax_sim.engine.program import Program

_DEFAULT_COHORT = 10


class Planner:
    """Cohorts are drawn from the clients that have training examples."""

    def __init__(self, program: Program, count: int | None, sampler: Sampler) -> None:
        check_count("clients_per_round", count, least=1)
        algorithm, self._sizes = program.algorithm, program.splits["train"].sizes
        self._eligible = np.flatnonzero(self._sizes)
        self._eligible_sizes = self._sizes[self._eligible]
        self._route, self._sampler = program.routes[program.main], sampler
        self._revise = algorithm.revise_plan
        everyone = len(self._eligible)
        if count is None or algorithm.pooled:
            whole = algorithm.full_participation or algorithm.everyone_by_default
            count = everyone if whole else min(_DEFAULT_COHORT, everyone)
        if count > everyone:
            raise UsageError(
                f"clients_per_round is {count}, but only {everyone} clients have training examples."
            )
        if algorithm.full_participation and count < everyone:
            raise UsageError(
                f"{algorithm.name} needs all {everyone} clients in every round, and "
                f"clients_per_round is {count}."
            )
        self.count = int(count)

    def draw(self, generator: np.random.Generator) -> Plan:
        drawn = np.asarray(self._sampler(generator, self._eligible_sizes, self.count), np.int64)
        _check_distinct("The sampler's positions", drawn, len(self._eligible))
        clients = self._eligible[np.sort(drawn)]
        plan = Plan(clients, self._route.walk(clients).steps, np.ones(len(clients), bool))
        return self.checked(self._revise(plan, generator)) if self._revise else plan

    def checked(self, plan: Plan) -> Plan:
        clients, steps = (np.asarray(column, np.int64) for column in plan[:2])
        delivered = np.asarray(plan.delivered, bool)
        if not clients.shape == steps.shape == delivered.shape:
            raise UsageError("A plan's clients, steps and delivered must have the same length.")
        _check_distinct("A plan's clients", clients, len(self._sizes))
        if not self._sizes[clients].all():
            raise UsageError("A plan names a client that has no training examples.")
        if (steps < 0).any():
            raise UsageError("A plan's steps cannot be negative.")
        return Plan(clients, steps, delivered)


def _check_distinct(what: str, indices: np.ndarray, limit: int) -> None:
    within = indices.ndim == 1 and ((indices >= 0) & (indices < limit)).all()
    if not within or len(set(indices.tolist())) < len(indices):
        raise UsageError(f"{what} must be distinct, and from 0 to {limit - 1}.")
