"""A round's figures: what its clients measured, and what they spent."""

import math
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.accounting.privacy import epsilon_after
from fedjax_sim.core.algorithm import Guarantee
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.plan.layout import Layout
from fedjax_sim.engine.program import Program

_TIMED = ("flops", "bytes_down", "bytes_up")
_SECONDS = "simulated_seconds"


@dataclass(frozen=True, eq=False, repr=False)
class Metrics(Mapping[str, Any]):
    """The figures of a round or an evaluation by name, with a table of them by client."""

    _overall: dict[str, Any]
    by_client: dict[str, np.ndarray]  # columns; "client" holds indices into `data.client_ids`
    by_example: dict[str, np.ndarray] = field(default_factory=dict)  # an evaluation's statistics

    def __getitem__(self, name: str) -> Any:
        return self._overall[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._overall)

    def __len__(self) -> int:
        return len(self._overall)

    def items(self) -> ItemsView[str, Any]:
        return self._overall.items()

    def __repr__(self) -> str:
        return f"Metrics({self._overall})"


class Ledger:
    """Turns what a round returned into its Metrics."""

    def __init__(
        self,
        program: Program,
        costs: ClientCosts,
        hardware: Hardware | None,
        guarantee: Guarantee | None,
    ) -> None:
        self._program, self._costs = program, costs
        self._hardware, self._guarantee = hardware, guarantee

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
        steps = [batches.steps for batches in layout.batch_plans]
        examples = [batches.examples for batches in layout.batch_plans]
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
        if self._guarantee:  # last, so that no metric can pose as it
            overall["epsilon"] = epsilon_after(self._guarantee, round)
        sizes = self._program.splits["train"].sizes[plan.clients]
        table = {"client": plan.clients, "num_examples": sizes, "delivered": plan.delivered}
        return Metrics(overall, table | spent | found)
