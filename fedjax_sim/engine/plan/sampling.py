"""Draws each round's plan, and checks the plans that users make."""

import inspect
import math
from typing import Any

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.plan import SAMPLERS, Plan, Sampler, poisson
from fedjax_sim.core.settings import check_count
from fedjax_sim.engine.plan.stragglers import Stragglers
from fedjax_sim.engine.program import Program

_DEFAULT_COHORT = 10
_VOID = (
    "{} would void the guarantee of {}: the accounting is for cohorts drawn by Poisson sampling."
)


class Planner:
    """Draws cohorts from the clients that have training examples.

    Attributes:
        count: The size of a cohort, or its mean.
        predictable: Whether a plan follows from the seed and the round alone. A user's sampler may
            look at earlier rounds' results, so it is never asked ahead of time.
        dp_seed: Draws the cohorts and the noise of an algorithm with a privacy guarantee.
        steady: Whether every plan has `count` clients, and all their updates arrive.
        large_cohort: A size that a cohort seldom exceeds.
        rule: Planners of one program that agree in this draw the same plans from the same seed.
    """

    def __init__(
        self,
        program: Program,
        algorithm: Algorithm,
        count: int | None,
        sampler: Sampler | str,
        costs: ClientCosts,
        hardware: Hardware | None,
        dp_seed: keys.PrivacySeed,
    ) -> None:
        check_count("clients_per_round", count, least=1)
        self._algorithm, self.dp_seed = algorithm, dp_seed
        self._route, self._sizes = program.routes[program.main], program.splits["train"].sizes
        self._eligible = np.flatnonzero(self._sizes)
        self._eligible_sizes = self._sizes[self._eligible]
        self._sampler = _resolved(algorithm, sampler)
        self._mean: Any = _mean_cohort(algorithm, count, len(self._eligible))
        self.count = max(1, round(self._mean))
        self._stragglers = hardware and Stragglers(program, costs, hardware)
        self.predictable = self._sampler in SAMPLERS.values()
        drawn_by = self._sampler if self.predictable else self
        random_size = self._sampler is poisson
        revised = self._stragglers or algorithm.revise_plan
        self.steady = self.predictable and not (random_size or revised)
        spare = math.ceil(3 * math.sqrt(self._mean)) if random_size else 0  # three deviations
        self.large_cohort = min(self.count + spare, len(self._eligible))
        self.rule = (drawn_by, self._mean, algorithm.revise_plan, dp_seed)

    def draw(self, seed: int, round: int) -> Plan:
        own = keys.round_seed(self.dp_seed, round, "cohort") if self._algorithm.guarantee else seed
        generator = keys.generator(own, round, "cohort")
        drawn = self._sampler(generator, self._eligible_sizes, self._mean)
        positions = _distinct("The sampler's positions", drawn, len(self._eligible))
        if self._algorithm.full_participation and len(positions) < len(self._eligible):
            raise UsageError(
                f"{self._algorithm.name} needs every client, and the sampler left some."
            )
        clients = self._eligible[np.sort(positions)]
        plan = Plan(clients, self._route.plan_batches(clients).steps, np.ones(len(clients), bool))
        if revise := self._algorithm.revise_plan:
            plan = self._checked(revise(plan, generator))
        if self._stragglers:
            plan = self._stragglers.revise(plan, keys.generator(seed, round, "dropout"))
        return plan

    def given(self, plan: Plan) -> Plan:
        """Checks a plan that the user made."""
        check_kind("plan", plan, Plan, "a Plan, as from sim.plan(round)")
        if self._algorithm.guarantee:
            raise UsageError(_VOID.format("A plan of your own", self._algorithm.name))
        return self._checked(plan)

    def _checked(self, plan: Plan) -> Plan:
        clients = _distinct("A plan's clients", plan.clients, len(self._sizes))
        steps, delivered = np.asarray(plan.steps, np.int64), np.asarray(plan.delivered, bool)
        if not clients.shape == steps.shape == delivered.shape:
            raise UsageError("A plan's clients, steps and delivered must have the same length.")
        if not self._sizes[clients].all():
            raise UsageError("A plan names a client that has no training examples.")
        if (steps < 0).any():
            raise UsageError("A plan's steps cannot be negative.")
        return Plan(clients, steps, delivered)


def _resolved(algorithm: Algorithm, sampler: Sampler | str) -> Sampler:
    if isinstance(sampler, str):
        check_choice("sampler", sampler, SAMPLERS)
        sampler = SAMPLERS[sampler]
    try:
        inspect.signature(sampler).bind(None, None, None)
    except (TypeError, ValueError):
        raise UsageError("A sampler is a function of (generator, sizes, count).") from None
    if algorithm.guarantee and sampler is not poisson:
        raise UsageError(_VOID.format("Another sampler", algorithm.name))
    if algorithm.pooled and sampler is not algorithm.sampler:
        raise UsageError(f"A sampler cannot be combined with {algorithm.name}: it has no clients.")
    return sampler


def _mean_cohort(algorithm: Algorithm, count: int | None, everyone: int) -> float:
    """A whole number, unless a guarantee's rate sets it."""
    if count and count > everyone and not algorithm.pooled:
        raise UsageError(
            f"clients_per_round is {count}, but only {everyone} clients have training examples."
        )
    if algorithm.guarantee:
        mean = algorithm.guarantee.rate * everyone
        if count is not None and count != max(1, round(mean)):
            raise UsageError(
                f"clients_per_round is {count}, but the rate of {algorithm.name} gives cohorts of "
                f"{mean:g} on average. Leave it out."
            )
        return min(mean, everyone)
    if count is None or algorithm.pooled:
        whole = algorithm.full_participation or algorithm.everyone_by_default
        count = everyone if whole else min(_DEFAULT_COHORT, everyone)
    if algorithm.full_participation and count < everyone:
        raise UsageError(
            f"{algorithm.name} needs all {everyone} clients in every round, and "
            f"clients_per_round is {count}."
        )
    return int(count)


def _distinct(what: str, given: Any, limit: int) -> np.ndarray:
    indices = np.asarray(given)
    whole = indices.ndim == 1 and (indices.dtype.kind in "iu" or not len(indices))
    within = whole and ((indices >= 0) & (indices < limit)).all()
    if not within or len(set(indices.tolist())) < len(indices):
        raise UsageError(f"{what} must be distinct, and from 0 to {limit - 1}, as whole numbers.")
    return indices.astype(np.int64)
