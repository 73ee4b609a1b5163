"""A round's figures: what its clients measured, and what they spent."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.accounting.privacy import epsilon_after
from fedjax_sim.core.guarantee import ForClients, ForExamples, Guarantee
from fedjax_sim.core.plan import SECONDS, Table
from fedjax_sim.engine.plan.example_ledger import ExampleLedger
from fedjax_sim.engine.plan.layout import Layout
from fedjax_sim.engine.plan.sampling import Planner
from fedjax_sim.engine.plan.tariff import COSTS

_SUMMED = (*COSTS, "delivered")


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

    def __init__(self, planner: Planner, guarantee: Guarantee | None, seed: int) -> None:
        self._tariff, self._guarantee = planner.tariff, guarantee
        self.examples: ExampleLedger | None = None
        if isinstance(guarantee, ForExamples):
            self.examples = ExampleLedger(guarantee, planner, seed)

    def spending(self, layout: Layout, rounds: int) -> Spending:
        """What the clients spend in a layout of so many rounds."""
        plan, tariff = layout.plan, self._tariff
        if charges := [one.charges for one in layout.plans if one.charges is not None]:
            tables = [one.by_client for one in charges]
            table = {name: np.concatenate([own[name] for own in tables]) for name in _SUMMED}
            more = [one.totals for one in charges]
        else:
            table = tariff.table(plan, layout.batch_plans)
            ends = itertools.accumulate(len(one.clients) for one in layout.plans)
            ranges = itertools.pairwise([0, *ends])
            tables = [{name: column[a:b] for name, column in table.items()} for a, b in ranges]
            more = [self._time(own) for own in tables]
        cohorts = [len(own["client"]) for own in tables]
        owners = np.arange(rounds).repeat(cohorts)

        def sums(values: np.ndarray) -> list[Any]:
            found = np.bincount(owners, values, rounds)
            return found.astype(float if values.dtype.kind == "f" else np.int64).tolist()

        by_round = zip(*(sums(table[name]) for name in COSTS), strict=True)
        totals = [
            {**dict(zip(COSTS, row, strict=True)), **own}
            for row, own in zip(by_round, more, strict=True)
        ]
        counts = list(zip(cohorts, sums(table["delivered"]), strict=True))
        weights = layout.batch_plans[tariff.program.main].examples * plan.delivered
        return Spending(layout, weights, counts, totals, tables)

    def _time(self, table: Table) -> dict[str, float]:
        """A round's duration, if time is simulated. It adds each client's to `table`."""
        if (needed := self._tariff.seconds(table)) is None or self._tariff.hardware is None:
            return {}
        table[SECONDS], duration = self._tariff.hardware.durations(needed, table["delivered"])
        return {SECONDS: duration}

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
            simulated = len(layout.plans[at].clients)
            table = {name: values[first : first + simulated] for name, values in found.items()}
            if simulated < clients:  # the others are only charged, and have measured nothing
                blank = np.full(clients - simulated, np.nan, np.float32)
                table = {name: np.append(values, blank) for name, values in table.items()}
            # Last, so that no metric can pose as epsilon.
            if self.examples:
                table["epsilon"], overall["epsilon"] = self.examples.record(
                    round, spending.tables[at]
                )
            elif isinstance(self._guarantee, ForClients):
                overall["epsilon"] = epsilon_after(self._guarantee, round)
            metrics.append(Metrics(overall, spending.tables[at] | table))
            first += simulated
        return metrics
