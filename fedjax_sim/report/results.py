"""A score, the rounds at which it is taken, and each series' statistics of it over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedjax_sim.records.scores import ScoreKey
from fedjax_sim.records.sweeps import Spread
from fedjax_sim.report.series import COSTS, Run, Series

TOTALS = ("round", *COSTS, "longest_path_flops")  # what a run has spent by a round


@dataclass(frozen=True)
class Score:
    """A score of a report, and where in a run it is taken.

    Attributes:
        key: The column of rounds.csv, for labels. A series' own key may be the fine-tuned one.
        parsed: The parts of `key`.
        last: The number of evaluations that a run's value is the mean of.
        best: Whether a run's value is taken at its best validation round instead.
        cumulative: Whether the score is a total so far, of which only the latest value counts.
    """

    key: str
    parsed: ScoreKey
    higher_is_better: bool
    last: int = 1
    best: bool = False
    cumulative: bool = False

    @property
    def sign(self) -> int:
        """The factor that makes a higher product better."""
        return 1 if self.higher_is_better else -1

    @property
    def when(self) -> str:
        """Where the score is taken, in words."""
        if self.best:
            return "at the best validation round"
        return f"over the last {self.last} evaluations" if self.last > 1 else "at the final round"


@dataclass(frozen=True, eq=False)
class Result:
    """One series' statistics of one score. NaN is unknown.

    Attributes:
        target: The value of the score whose cost is stated, if any.
        main: The series' Result for the report's own metric, if this is a further score. That
            metric chooses the best round, so that all of a run's scores belong to one model.
    """

    series: Series
    score: Score
    target: float | None = None
    main: "Result | None" = None

    def rows(self, run: Run) -> np.ndarray:
        """The rows of rounds.csv from which a run's values are taken."""
        rows = run.evaluations(self.series.key)
        if self.score.best and len(rows):
            if self.main:
                return self.main.rows(run)
            merit = self.score.sign * run[self.series.validation_key or ""][rows]
            return rows[[np.nanargmax(merit)]] if np.isfinite(merit).any() else rows[:0]
        return rows[-1:] if self.score.cumulative else rows[-self.score.last :]

    def values(self, key: str) -> list[float]:
        """The mean of the column `key` over `rows`, for each counted run."""
        taken = (run[key][self.rows(run)] for run in self.series.counted_runs)
        return [float(values.mean()) for values in taken if len(values)]

    @property
    def seeds(self) -> int:
        """The number of runs in the mean."""
        return len(self.values(self.series.key))

    @property
    def has_too_few_evaluations(self) -> bool:
        """Whether a run has fewer evaluations than the last K that were asked for."""
        return any(0 < len(self.rows(run)) < self.score.last for run in self.series.counted_runs)

    def spread(self, statistic: str | None = None) -> Spread:
        """The score, or its statistic over clients such as "p10", over seeds."""
        return _spread(self.values("_".join(filter(None, (self.series.key, statistic)))))

    def total(self, cost: str) -> float:
        """One of TOTALS over a whole run, as the mean over seeds."""
        return _spread([run[cost][-1] for run in self.series.counted_runs if len(run.rounds)]).mean

    @cached_property
    def target_rows(self) -> list[tuple[Run, int]]:
        """Each run that reaches the target, with the first row in which it does."""
        if self.target is None:
            return []
        sign, key = self.score.sign, self.series.key
        reached = ((run, sign * run[key] >= sign * self.target) for run in self.series.counted_runs)
        return [(run, int(there.argmax())) for run, there in reached if there.any()]

    def to_target(self, cost: str) -> Spread:
        """One of TOTALS up to the target, over the seeds that reach it."""
        return _spread([run[cost][row] for run, row in self.target_rows])

    @cached_property
    def clients(self) -> list[tuple[Run, int, pa.Table]]:
        """Each drawn run that scores its clients, with the round and `Run.scored_clients`."""
        key = self.series.key
        if not self.series.has(f"{key}_p50"):
            return []
        rows = ((run, row) for run in self.series.drawn_runs for row in self.rows(run)[-1:])
        found = ((run, int(run.rounds[row]), run.scored_clients(key, row)) for run, row in rows)
        return [one for one in found if len(one[2])]

    @cached_property
    def clients_by_group(self) -> list[pa.Table]:
        """For each run in `clients` that has groups, a row for each client in each group."""
        found = []
        for run, round, table in self.clients:
            if table["group"].null_count == len(table):
                row = int(np.searchsorted(run.rounds, round))
                table = run.scored_clients(self.series.key, row, by_group=True)
            found.append(table.drop_null())
        return [table for table in found if len(table)]

    @cached_property
    def pooled_clients(self) -> tuple[np.ndarray, np.ndarray]:
        """The score and the size of every client of every seed."""
        values, sizes = (
            np.concatenate([table[name].to_numpy() for *_, table in self.clients])
            for name in ("value", "num_examples")
        )
        return values, sizes


class Column(NamedTuple):
    """A score's column in a table of several scores."""

    heading: str | None  # the user's, if any
    results: Sequence[Result]  # one for each series, in the report's order

    @property
    def score(self) -> Score:
        return self.results[0].score


def _spread(values: Sequence[float]) -> Spread:
    if not values or not np.isfinite(values).all():
        return Spread()
    deviation = np.std(values, ddof=1) if len(values) > 1 else math.nan
    return Spread(float(np.mean(values)), float(deviation))
