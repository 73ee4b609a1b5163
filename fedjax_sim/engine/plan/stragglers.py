"""What dropout and a deadline do to a round's plan."""

from collections.abc import Callable

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.program import Program


class Stragglers:
    """Revises plans for a program on some hardware."""

    def __init__(self, program: Program, costs: ClientCosts, hardware: Hardware) -> None:
        self._program, self._costs, self._hardware = program, costs, hardware
        algorithm = program.algorithm
        if algorithm.pooled:
            raise UsageError(
                f"A fleet, dropout or a deadline cannot be combined with {algorithm.name}: it has "
                "no clients."
            )
        if algorithm.full_participation and (hardware.deadline or (hardware.dropout > 0).any()):
            raise UsageError(
                f"Dropout or a deadline cannot be combined with {algorithm.name}: it needs every "
                "client in every round."
            )
        one = [np.ones(1)] * len(algorithm.passes)
        if hardware.speeds is not None and np.isnan(costs.flops(one, one)).any():
            raise UsageError(
                f"Time cannot be simulated, because the FLOPs of {algorithm.name} on this model "
                "are unknown: a client runs a loop of unknown length, or code hidden from XLA."
            )

    def revise(self, plan: Plan, generator: np.random.Generator) -> Plan:
        hardware, costs, clients = self._hardware, self._costs, plan.clients
        delivered = plan.delivered & (generator.random(len(clients)) >= hardware.dropout[clients])
        if (deadline := hardware.deadline) is None:
            return plan._replace(delivered=delivered)
        batch_plans, main = (
            [route.plan_batches(clients) for route in self._program.routes],
            self._program.main,
        )

        def in_time(steps: np.ndarray, bytes_up: int) -> np.ndarray:
            batch_plans[main] = batch_plans[main]._replace(steps=steps)
            flops = costs.flops([w.steps for w in batch_plans], [w.examples for w in batch_plans])
            return hardware.seconds(clients, flops, costs.bytes_down, bytes_up) <= deadline

        steps, punctual = plan.steps, in_time(plan.steps, costs.bytes_up)
        if hardware.partial:
            steps = _most(plan.steps, lambda steps: in_time(steps, costs.bytes_up))
            punctual |= steps > 0
        in_vain = _most(plan.steps, lambda steps: in_time(steps, 0))
        return Plan(clients, np.where(punctual, steps, in_vain), delivered & punctual)


def _most(limits: np.ndarray, fit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each client, the most steps up to its limit that fit, or 0."""
    low, high = np.zeros_like(limits), limits
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = fit(middle)
        low, high = np.where(fits, middle, low), np.where(fits, high, np.maximum(middle - 1, low))
    return low
