"""Each client's epsilon under example-level privacy, from the steps that it has taken."""

from functools import cached_property

import numpy as np

from fedjax_sim.accounting.privacy import largest_epsilon, sampled_epsilon
from fedjax_sim.core.guarantee import ForExamples
from fedjax_sim.core.plan import Table
from fedjax_sim.engine.plan.sampling import Planner


class ExampleLedger:
    """Counts steps, whether or not their update arrived.

    Plans follow from the seed, so a resumed run counts its earlier rounds again and saves nothing.
    """

    def __init__(self, guarantee: ForExamples, planner: Planner, seed: int) -> None:
        self._guarantee, self._planner, self._seed = guarantee, planner, seed
        self._rounds, self._steps, self._largest = 0, self.steps_after(0), 0.0

    @cached_property
    def rates(self) -> np.ndarray:
        """By client index, the chance that a batch takes an example."""
        program = self._planner.tariff.program
        plan = program.routes[program.main].plan_batches(np.arange(len(program.roster.sizes)))
        return plan.batch / plan.size

    def steps_after(self, rounds: int) -> np.ndarray:
        """By client index, the steps in so many rounds."""
        steps = np.zeros(len(self._planner.roster.sizes), np.int64)
        for round in range(rounds):
            plan = self._planner.draw(self._seed, round)
            if charges := plan.charges:  # which also has the clients that are not simulated
                steps[charges.by_client["client"]] += charges.by_client["local_steps"]
            else:
                steps[plan.clients] += plan.steps
        return steps

    def record(self, round: int, table: Table) -> tuple[np.ndarray, float]:
        """After a round, counted from 1: its clients' epsilons, and the largest of all clients."""
        guarantee, clients = self._guarantee, table["client"]
        if self._rounds != round - 1:
            self._steps = self.steps_after(round - 1)
            self._largest = largest_epsilon(guarantee, self.rates, self._steps)
        self._steps[clients] += table["local_steps"]
        spent = zip(self.rates[clients].tolist(), self._steps[clients].tolist(), strict=True)
        own = [sampled_epsilon(guarantee, *one) for one in spent]
        self._rounds, self._largest = round, max([self._largest, *own])
        return np.array(own, float), self._largest
