"""A round's figures: what its clients measured, and what they spent."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.accounting.privacy import epsilon_after
from fedjax_sim.core.algorithm import Guarantee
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


class Spending(NamedTuple):
    """All that is known of some rounds before they run."""

    layout: Layout
    weights: np.ndarray  # for each client of the layout, its examples if its update arrives, or 0
    counts: list[tuple[int, int]]  # for each round, its clients and those whose updates arrive
    totals: list[dict[str, Any]]  # for each round
    tables: list[dict[str, np.ndarray]]  # for each round, by client


class Ledger:
    """Turns what rounds returned into their Metrics."""

    def __init__(
        self,
        program: Program,
        costs: ClientCosts,
        hardware: Hardware | None,
        guarantee: Guarantee | None,
    ) -> None:
        self._program, self._costs = program, costs
        self._hardware, self._guarantee = hardware, guarantee

    def spending(self, layout: Layout, rounds: int) -> Spending:
        """What the clients spend in a layout of so many rounds."""
        costs, main, plan, owners = self._costs, self._program.main, layout.plan, layout.owners
        steps = [batches.steps for batches in layout.batch_plans]
        examples = [batches.examples for batches in layout.batch_plans]
        spent = {
            "local_steps": steps[main],
            "examples_trained": examples[main],
            "flops": costs.flops(steps, examples),
            "bytes_down": np.full(len(plan.clients), costs.bytes_down),
            "bytes_up": costs.bytes_up * plan.delivered,
        }

        def sums(values: np.ndarray) -> list[Any]:
            found = np.bincount(owners, values, rounds)
            return found.astype(float if values.dtype.kind == "f" else np.int64).tolist()

        sizes = self._program.splits["train"].sizes[plan.clients]
        table = {"client": plan.clients, "num_examples": sizes, "delivered": plan.delivered} | spent
        cohorts = np.bincount(owners, minlength=rounds).tolist()
        ranges = itertools.pairwise([0, *itertools.accumulate(cohorts)])
        tables = [{name: column[a:b] for name, column in table.items()} for a, b in ranges]
        by_round = zip(*map(sums, spent.values()), strict=True)
        totals = [dict(zip(spent, row, strict=True)) for row in by_round]
        if (hardware := self._hardware) and hardware.speeds:
            for own, total in zip(tables, totals, strict=True):
                needed = hardware.seconds(own["client"], *(own[name] for name in _TIMED))
                own[_SECONDS], total[_SECONDS] = hardware.durations(needed, own["delivered"])
        counts = list(zip(cohorts, sums(plan.delivered), strict=True))
        return Spending(layout, examples[main] * plan.delivered, counts, totals, tables)

    def account(
        self,
        completed: int,
        spending: Spending,
        by_slot: Mapping[str, np.ndarray],
        from_server: list[Mapping[str, Any]],
    ) -> list[Metrics]:
        """The figures of the rounds that follow so many completed ones.

        Args:
            completed: The rounds before the first of these.
            spending: Of these rounds, and perhaps of later ones.
            by_slot: The clients' metrics, [rounds of `spending` or more, slots].
            from_server: The server's metrics in each round.
        """
        layout, weights, rounds = spending.layout, spending.weights, len(spending.counts)
        found = {
            name: values[layout.owners, layout.slots]
            for name, values in by_slot.items()
            if not name.startswith("_")
        }
        means, examples = {}, np.bincount(layout.owners, weights, rounds)
        with np.errstate(invalid="ignore"):  # a round in which nothing arrives has no mean
            for name, values in found.items():
                terms = np.where(layout.plan.delivered, values, 0) * weights
                means[name] = (np.bincount(layout.owners, terms, rounds) / examples).tolist()
        metrics, first = [], 0
        for at, measured in enumerate(from_server):
            (clients, delivered), round = spending.counts[at], completed + at + 1
            overall: dict[str, Any] = {"round": round, "clients": clients, "delivered": delivered}
            overall |= {name: values[at] for name, values in means.items()}
            overall |= {**spending.totals[at], **measured}
            if self._guarantee:  # last, so that no metric can pose as it
                overall["epsilon"] = epsilon_after(self._guarantee, round)
            table = {name: values[first : first + clients] for name, values in found.items()}
            metrics.append(Metrics(overall, spending.tables[at] | table))
            first += clients
        return metrics
