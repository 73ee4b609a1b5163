"""What dropout, a deadline, going offline and over-selection do to a round's plan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import SECONDS, Charges, Plan, Table
from fedjax_sim.engine.plan.tariff import Tariff


class Stragglers:
    """Revises and times plans on a tariff's hardware."""

    def __init__(self, tariff: Tariff) -> None:
        assert tariff.hardware is not None
        self._tariff, self._hardware = tariff, tariff.hardware

    def check(self) -> None:
        """Refuses an algorithm that cannot run on this hardware."""
        algorithm, hardware = self._tariff.program.algorithm, self._hardware
        if algorithm.pooled:
            raise UsageError(
                f"A fleet, dropout or a deadline cannot be combined with {algorithm.name}: it has "
                "no clients."
            )
        if algorithm.full_participation and (hardware.cutoffs or (hardware.dropout > 0).any()):
            what = (
                "Dropout or a deadline" if hardware.deadline else (*hardware.cutoffs, "Dropout")[0]
            )
            raise UsageError(
                f"{what} cannot be combined with {algorithm.name}: it needs every client in every "
                "round."
            )
        one = [np.ones(1)] * len(algorithm.passes)
        if hardware.speeds and any(np.isnan(own.flops(one, one)) for own in self._tariff.costs):
            raise UsageError(
                f"Time cannot be simulated, because the FLOPs of {algorithm.name} on this model "
                "are unknown: a client runs a loop of unknown length, or code hidden from XLA."
            )

    def revise(self, plan: Plan, generator: np.random.Generator) -> Plan:
        """The plan after dropout and the deadline."""
        hardware, clients = self._hardware, plan.clients
        delivered = plan.delivered & (generator.random(len(clients)) >= hardware.dropout[clients])
        if (deadline := hardware.deadline) is None:
            return plan._replace(delivered=delivered)
        sending = plan._replace(delivered=np.ones_like(delivered))
        steps, punctual = plan.steps, self._seconds(sending) <= deadline
        if hardware.partial:
            steps = self._steps_within(sending, deadline)
            punctual |= steps > 0
        in_vain = self._steps_within(plan._replace(delivered=np.zeros_like(delivered)), deadline)
        return Plan(clients, np.where(punctual, steps, in_vain), delivered & punctual)

    def until(self, plan: Plan, limits: Any) -> Table:
        """What the clients spend if those that are not done after `limits` seconds stop then."""
        table = self._tariff.table(plan)
        seconds: Any = self._tariff.seconds(table)
        if (late := seconds > limits).any():
            cut = plan._replace(delivered=plan.delivered & ~late)
            table = self._tariff.table(cut._replace(steps=self._steps_within(cut, limits)))
        return table | {SECONDS: np.minimum(seconds, limits)}

    def timed(self, plan: Plan, stays: Any, enough: int | None) -> Charges:
        """A synchronous round.

        Args:
            plan: After `revise`.
            stays: The seconds for which each client remains online.
            enough: The round ends once so many updates have arrived.
        """
        table = self.until(plan, stays)
        arrived = np.flatnonzero(table["delivered"])
        if enough is None or len(arrived) < enough:
            seconds, duration = self._hardware.durations(table[SECONDS], table["delivered"])
            return Charges(table | {SECONDS: seconds}, {SECONDS: duration})
        first = arrived[np.argsort(table[SECONDS][arrived], kind="stable")[:enough]]
        end = float(table[SECONDS][first[-1]])
        kept = np.isin(np.arange(len(plan.clients)), first)
        seconds = np.minimum(table[SECONDS], end)
        table = self.until(plan._replace(delivered=kept), np.minimum(stays, end))
        return Charges(table | {SECONDS: seconds}, {SECONDS: end})

    def _seconds(self, plan: Plan) -> Any:
        return self._tariff.seconds(self._tariff.table(plan))

    def _steps_within(self, plan: Plan, limits: Any) -> np.ndarray:
        return _most(plan.steps, lambda steps: self._seconds(plan._replace(steps=steps)) <= limits)


def _most(limits: np.ndarray, fit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each client, the most steps up to its limit that fit, or 0."""
    low, high = np.zeros_like(limits), limits
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = fit(middle)
        low, high = np.where(fits, middle, low), np.where(fits, high, np.maximum(middle - 1, low))
    return low
