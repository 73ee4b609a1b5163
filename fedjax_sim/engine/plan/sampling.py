"""Draws each round's plan, and checks the plans that users make."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.guarantee import Correlated, Sampled
from fedjax_sim.core.plan import SAMPLERS, SECONDS, Charges, Plan, Sampler, Table, poisson
from fedjax_sim.core.selection import Pool, Selector
from fedjax_sim.core.settings import check_count
from fedjax_sim.engine.plan import cohorts
from fedjax_sim.engine.plan.cohorts import distinct
from fedjax_sim.engine.plan.stragglers import Stragglers
from fedjax_sim.engine.plan.tariff import Tariff
from fedjax_sim.engine.plan.timeline import Timeline


class Planner:
    """Draws cohorts from the clients that have training examples. It is a `Federation` too.

    Attributes:
        count: The size of a cohort, or its mean.
        started: The clients that start a round; with over-selection, more than `count`.
        predictable: Whether a plan follows from the seed and the round alone. A user's sampler may
            look at earlier rounds' results, so it is never asked ahead of time.
        selector: Set where a plan depends on the State. `Selecting` then draws it, and not `draw`.
        dp_seed: Draws a private algorithm's noise, and its cohorts if they are to be secret.
        steady: Whether every plan has `count` clients, and all their updates arrive.
        large_cohort: A size that a cohort seldom exceeds.
        rule: Planners of one program that agree in this draw the same plans from the same seed.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        count: int | None,
        sampler: Sampler | Selector | str,
        tariff: Tariff,
        dp_seed: keys.PrivacySeed,
    ) -> None:
        check_count("clients_per_round", count, least=1)
        program, hardware = tariff.program, tariff.hardware
        self._algorithm, self.tariff, self.dp_seed = algorithm, tariff, dp_seed
        self.roster, self.model_bytes, self.seconds = (
            program.roster,
            tariff.model_bytes,
            tariff.seconds,
        )
        self._route, self._sizes = program.routes[program.main], program.splits["train"].sizes
        self._eligible = np.flatnonzero(self._sizes)
        self._eligible_sizes = self._sizes[self._eligible]
        self.dropout = hardware.dropout if hardware else np.broadcast_to(0.0, len(self._sizes))
        self.availability = hardware.availability if hardware else None
        self.cutoffs = hardware.cutoffs if hardware else ()
        self._sampler: Any = cohorts.resolved_sampler(algorithm, sampler, self.cutoffs)
        self._mean: Any = cohorts.mean_cohort(algorithm, count, len(self._eligible))
        self.count = max(1, round(self._mean))
        self._factor = hardware.over_selection if hardware else None
        # Rounded first, since 1.1 * 10 is just above 11.
        self.started = math.ceil(round((self._factor or 1) * self.count, 9))
        if hardware:
            Stragglers(tariff).check()
        self.predictable = self._sampler in SAMPLERS.values()
        self.selector = self._sampler if isinstance(self._sampler, Selector) else None
        limits = algorithm.guarantee if isinstance(algorithm.guarantee, Correlated) else None
        self._timeline = None
        if algorithm.schedule:
            self._timeline = Timeline(partial(algorithm.schedule, self))
        elif limits:
            self._timeline = Timeline(partial(self._within_limits, limits))
        elif self.availability and self.predictable:
            self._timeline = Timeline(self._by_the_clock)
        elif self.availability and not self.selector:  # whose clock cannot be worked out again
            self.selector = Selector(name="the sampler", choose=self._sample_from)
        drawn_by = self._sampler if self.predictable else self
        random_size = self._sampler is poisson
        revised = (hardware and not algorithm.schedule) or algorithm.revise_plan or limits
        self.steady = self.predictable and not (random_size or revised)
        spare = math.ceil(3 * math.sqrt(self._mean)) if random_size else 0  # three deviations
        self.large_cohort = min(self.count + spare, len(self._eligible))
        hooks = (algorithm.revise_plan, algorithm.schedule, algorithm.charge)
        turns = limits and (limits.min_separation, limits.max_participations)
        self.rule = (drawn_by, self._mean, *hooks, turns, dp_seed)
        # So that these hooks can refuse the settings before anything is compiled.
        if algorithm.schedule:
            algorithm.schedule(self, 0)
        if algorithm.charge:
            self._priced(self._whole(self._eligible[:1]), 0)

    def draw(self, seed: int, round: int) -> Plan:
        if self.selector:
            raise UsageError(
                f"The cohorts of {self.selector.name} depend on the results of earlier rounds, so "
                "no plan is known ahead. Use step or train."
            )
        return self._timeline.at(seed, round) if self._timeline else self._round(seed, round, 0.0)

    def given(self, plan: Plan, seed: int, round: int) -> Plan:
        """Checks a plan that the user gave. Unless it is the round's own, it is only timed."""
        check_kind("plan", plan, Plan, "a Plan, as from sim.plan(round)")
        if self._algorithm.guarantee:
            raise cohorts.void("A plan of your own", self._algorithm)
        checked = self._checked(plan)
        if self.predictable and (self._timeline or self._factor):
            own = self.draw(seed, round)
            if all(map(np.array_equal, own, checked)):
                return own
        if self._algorithm.schedule:
            raise UsageError(
                f"{self._algorithm.name} has its own schedule, and takes no other plan."
            )
        return self._priced(checked, round) if self._algorithm.charge else checked

    def generator(self, seed: int, round: int) -> np.random.Generator:
        """The one that draws a round's cohort."""
        is_secret = isinstance(self._algorithm.guarantee, Sampled)  # the others take no credit
        own = keys.round_seed(self.dp_seed, round, "cohort") if is_secret else seed
        return keys.generator(own, round, "cohort")

    def online(self, clock: float) -> tuple[float, np.ndarray]:
        """The seconds until any client that can train is online, and those that are by then."""
        everyone, availability, wait = self._eligible, self.availability, 0.0
        if availability is None:
            return wait, everyone
        while not (stays := availability.stays(everyone, clock + wait)).any():
            wait += availability.waits(everyone, clock + wait).min()
        return wait, everyone[stays > 0]

    def sample(
        self, generator: np.random.Generator, count: float, among: np.ndarray | None = None
    ) -> np.ndarray:
        """As in `Federation`."""
        among = self._eligible if among is None else among
        sizes = self._eligible_sizes if among is self._eligible else self._sizes[among]
        drawn = self._sampler(generator, sizes, min(count, len(among)))
        return among[distinct("The sampler's positions", drawn, len(among))]

    def attempts(self, clients: np.ndarray, arrives: np.ndarray, stays: np.ndarray) -> Table:
        """As in `Federation`."""
        return Stragglers(self.tariff).until(
            self._whole(clients)._replace(delivered=arrives), stays
        )

    @cached_property
    def whole_seconds(self) -> np.ndarray | None:
        """By client index, the time that its work in a round takes if nothing cuts it short."""
        return self.seconds(self.tariff.table(self._whole(np.arange(len(self._sizes)))))

    def charged(
        self,
        clients: np.ndarray,
        seed: int,
        round: int,
        generator: np.random.Generator,
        clock: float,
        wait: float,
        tariff: Tariff,
    ) -> Plan:
        """The plan, with its charges, of clients that start `wait` seconds after `clock`."""
        plan = self._revised(clients, seed, round, generator, tariff)
        online = self.availability
        stays = online.stays(plan.clients, clock + wait) if online else np.inf
        table, totals = self._charges(plan, round, tariff, stays, self._factor and self.count)
        if SECONDS in totals:
            totals = {**totals, SECONDS: totals[SECONDS] + wait}
        if not self._factor:
            return Plan.of(Charges(table, totals), len(plan.clients))
        order = np.argsort(~table["delivered"], kind="stable")  # the others need not be simulated
        table = {name: column[order] for name, column in table.items()}
        return Plan.of(Charges(table, totals), table["delivered"].sum())

    def _by_the_clock(self, seed: int) -> Iterator[Plan]:
        clock = 0.0
        for round in itertools.count():
            plan: Any = self._round(seed, round, clock)
            clock += plan.charges.totals[SECONDS]
            yield plan

    def _within_limits(self, limits: Correlated, seed: int) -> Iterator[Plan]:
        """Draws among the clients that have rested long enough, and have not joined too often."""
        free_from, joined = np.zeros((2, len(self._sizes)), np.int64)
        most = limits.max_participations or math.inf
        for round in itertools.count():
            generator = self.generator(seed, round)
            free = np.flatnonzero((self._sizes > 0) & (free_from <= round) & (joined < most))
            clients = np.sort(self.sample(generator, self.count, free))
            free_from[clients] = round + limits.min_separation
            joined[clients] += 1
            yield self._revised(clients, seed, round, generator, self.tariff)

    def _round(self, seed: int, round: int, clock: float) -> Plan:
        generator, (wait, online) = self.generator(seed, round), self.online(clock)
        clients = np.sort(
            self.sample(generator, self.started if self._factor else self._mean, online)
        )
        if self.availability or self._factor or self._algorithm.charge:
            return self.charged(clients, seed, round, generator, clock, wait, self.tariff)
        return self._revised(clients, seed, round, generator, self.tariff)

    def _sample_from(self, state: None, pool: Pool) -> np.ndarray:
        return self.sample(pool.generator, pool.count, pool.clients)

    def _whole(self, clients: np.ndarray) -> Plan:
        return Plan(clients, self._route.plan_batches(clients).steps, np.ones(len(clients), bool))

    def _revised(
        self,
        clients: np.ndarray,
        seed: int,
        round: int,
        generator: np.random.Generator,
        tariff: Tariff,
    ) -> Plan:
        if self._algorithm.full_participation and len(clients) < len(self._eligible):
            raise UsageError(
                f"{self._algorithm.name} needs every client, and the sampler left some."
            )
        plan = self._whole(clients)
        if revise := self._algorithm.revise_plan:
            plan = self._checked(revise(plan, generator))
        if tariff.hardware:
            plan = Stragglers(tariff).revise(plan, keys.generator(seed, round, "dropout"))
        return plan

    def _priced(self, plan: Plan, round: int) -> Plan:
        return Plan.of(self._charges(plan, round, self.tariff, np.inf, None), len(plan.clients))

    def _charges(self, plan: Plan, round: int, tariff: Tariff, stays: Any, enough: Any) -> Charges:
        if tariff.hardware and tariff.hardware.speeds:
            charges = Stragglers(tariff).timed(plan, stays, enough)
        else:
            charges = Charges(tariff.table(plan), {})
        return self._algorithm.charge(self, round, charges) if self._algorithm.charge else charges

    def _checked(self, plan: Plan) -> Plan:
        clients = distinct("A plan's clients", plan.clients, len(self._sizes))
        steps, delivered = np.asarray(plan.steps, np.int64), np.asarray(plan.delivered, bool)
        if not clients.shape == steps.shape == delivered.shape:
            raise UsageError("A plan's clients, steps and delivered must have the same length.")
        if not self._sizes[clients].all():
            raise UsageError("A plan names a client that has no training examples.")
        if (steps < 0).any():
            raise UsageError("A plan's steps cannot be negative.")
        return Plan(clients, steps, delivered)
