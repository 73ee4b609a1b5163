"""A round's figures: what its clients measured, and what they spent."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.accounting.privacy import epsilon_after
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.plan.layout import Layout
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.state.state import Metrics

_TIMED = ("flops", "bytes_down", "bytes_up")
_SECONDS = "simulated_seconds"


class Ledger:
    """Turns what a round returned into its Metrics."""

    def __init__(self, program: Program, costs: ClientCosts, hardware: Hardware | None) -> None:
        self._program, self._costs, self._hardware = program, costs, hardware

    def account(
        self,
        round: int,
        plan: Plan,
        layout: Layout,
        by_slot: Mapping[str, Any],
        from_server: Mapping[str, Any],
    ) -> Metrics:
        """The figures of the round with this number, counted from 1."""
        costs, main = self._costs, self._program.main
        steps, examples = [w.steps for w in layout.walks], [w.examples for w in layout.walks]
        spent = {
            "local_steps": steps[main],
            "examples_trained": examples[main],
            "flops": costs.flops(steps, examples),
            "bytes_down": np.full(len(plan.clients), costs.bytes_down),
            "bytes_up": costs.bytes_up * plan.delivered,
        }
        found = {
            name: np.asarray(values)[layout.slots]
            for name, values in by_slot.items()
            if not name.startswith("_")
        }
        weights = examples[main][plan.delivered]
        overall: dict[str, Any] = {"round": round, "clients": len(plan.clients)}
        overall["delivered"] = len(weights)
        for name, values in found.items():
            total = float(values[plan.delivered] @ weights)
            overall[name] = total / int(weights.sum()) if weights.any() else math.nan
        overall |= {name: values.sum().item() for name, values in spent.items()}
        if (hardware := self._hardware) and hardware.speeds:
            needed = hardware.seconds(plan.clients, *(spent[name] for name in _TIMED))
            spent[_SECONDS], overall[_SECONDS] = hardware.durations(needed, plan.delivered)
        overall |= {name: np.asarray(value).item() for name, value in from_server.items()}
        if guarantee := self._program.algorithm.guarantee:  # last, so that no metric can pose as it
            overall["epsilon"] = epsilon_after(guarantee, round)
        sizes = self._program.splits["train"].sizes[plan.clients]
        table = {"client": plan.clients, "num_examples": sizes, "delivered": plan.delivered}
        return Metrics(overall, table | spent | found)

    def losses_diverged(self, metrics: Metrics) -> bool:
        """Whether the losses of a round's delivered clients end the run."""
        table = metrics.by_client
        if self._program.algorithm.contains_divergence or "train_loss" not in table:
            return False
        return not np.isfinite(table["train_loss"][table["delivered"]]).all()
