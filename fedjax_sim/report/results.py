"""What a report states: which score, at which round, and its figures over seeds."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_number
from fedjax_sim.records.scores import parse_score
from fedjax_sim.records.sweeps import Spread
from fedjax_sim.records.writer import FINETUNED
from fedjax_sim.report.series import COSTS, Run, Series

SPENDING = ("round", *COSTS, "longest_path_flops")

_SPLITS = ("test", "val", "eval_train", "global_test")
_METRICS = ("accuracy", "rmse")


@dataclass(frozen=True)
class Score:
    """The score that a report is about.

    Attributes:
        key: Its column, for labels. A series may have it after fine-tuning instead.
        last: The number of evaluations that a run's figure is the mean of.
        best: Whether a run's figure is taken at its best validation round instead.
    """

    key: str
    higher_is_better: bool
    last: int = 1
    best: bool = False

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def when(self) -> str:
        if self.best:
            return "at the best validation round"
        return f"over the last {self.last} evaluations" if self.last > 1 else "at the final round"


@dataclass(frozen=True, eq=False)
class Result:
    """One series' figures. NaN is unknown."""

    series: Series
    score: Score
    target: float | None = None

    def rows(self, run: Run) -> np.ndarray:
        """The rows of rounds.csv from which a run's figures are taken."""
        rows = run.evaluations(self.series.key)
        if self.score.best and len(rows):
            merit = self.score.sign * run[self.series.validation_key or ""][rows]
            return rows[[np.nanargmax(merit)]] if np.isfinite(merit).any() else rows[:0]
        return rows[-self.score.last :]

    def values(self, key: str) -> list[float]:
        """A column at those rows, for each run that counts."""
        taken = (run[key][self.rows(run)] for run in self.series.counted)
        return [float(values.mean()) for values in taken if len(values)]

    @property
    def seeds(self) -> int:
        return len(self.values(self.series.key))

    @property
    def short(self) -> bool:
        """Whether a run has fewer evaluations than the last K that were asked for."""
        return any(0 < len(self.rows(run)) < self.score.last for run in self.series.counted)

    def spread(self, statistic: str | None = None) -> Spread:
        """The score, or a statistic of it over clients such as "p10", over seeds."""
        return _spread(self.values("_".join(filter(None, (self.series.key, statistic)))))

    def total(self, cost: str) -> float:
        """One of SPENDING over a whole run, as the mean over seeds."""
        return _spread([run[cost][-1] for run in self.series.counted if len(run.rounds)]).mean

    @cached_property
    def arrivals(self) -> list[tuple[Run, int]]:
        """Each run that reaches the target, with the first row in which it does."""
        if self.target is None:
            return []
        sign, key = self.score.sign, self.series.key
        reached = ((run, sign * run[key] >= sign * self.target) for run in self.series.counted)
        return [(run, int(there.argmax())) for run, there in reached if there.any()]

    def to_target(self, cost: str) -> Spread:
        """One of SPENDING up to the target, over the seeds that reach it."""
        return _spread([run[cost][row] for run, row in self.arrivals])

    @cached_property
    def clients(self) -> list[tuple[Run, int, pa.Table]]:
        """Each drawn run that scores its clients, with the round and `Run.scored_clients`."""
        key = self.series.key
        if not self.series.has(f"{key}_p50"):
            return []
        rows = ((run, row) for run in self.series.drawn for row in self.rows(run)[-1:])
        found = ((run, int(run.rounds[row]), run.scored_clients(key, row)) for run, row in rows)
        return [one for one in found if len(one[2])]

    @cached_property
    def grouped(self) -> list[pa.Table]:
        """For each of those runs that has groups, a row for each client in each of its groups."""
        found = []
        for run, round, table in self.clients:
            if table["group"].null_count == len(table):
                row = int(np.searchsorted(run.rounds, round))
                table = run.scored_clients(self.series.key, row, by_group=True)
            found.append(table.drop_null())
        return [table for table in found if len(table)]

    @cached_property
    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """The score and the size of every client of every seed."""
        values, sizes = (
            np.concatenate([table[name].to_numpy() for *_, table in self.clients])
            for name in ("value", "num_examples")
        )
        return values, sizes


def evaluate(
    series: Sequence[Series], metric: str | None, split: str | None, at: str, target: float | None
) -> list[Result]:
    """Checks a report's options against its runs, and applies them."""
    if not (when := re.fullmatch(r"final|best|last:([1-9]\d*)", str(at))):
        raise UsageError(f"at must be final, best or last:K, as in last:5, not {at!r}.")
    runs = [run for one in series for run in one.runs]
    key, as_asked = _choose_key([name for run in runs for name in run.columns], metric, split)
    series = [
        replace(one, key=key if as_asked or not one.has(FINETUNED + key) else FINETUNED + key)
        for one in series
    ]
    if {one.key for one in series if one.has(one.key)} == {FINETUNED + key}:
        key = FINETUNED + key
    else:
        series = [
            replace(one, method=one.method + " (fine-tuned)" * (one.key != key)) for one in series
        ]
    knowing = next((run for run in runs if key in run.columns), runs[0])
    score = Score(
        key, knowing.records.score_names.higher_is_better(key), int(when[1] or 1), at == "best"
    )
    for one in series:
        if score.best and one.has(one.key) and not one.validation_key:
            raise UsageError(
                f"at=best picks a round by validation data, and {one.name} has none for {key}. "
                "Train with a split such as --split=0.8,0.1,0.1, or use final or last:K."
            )
    check_number("target", target, -math.inf)
    if target is not None and is_share(key) and not 0 <= target <= 1:
        raise UsageError(f"{key} runs from 0 to 1, so a target of 75% is 0.75, not {target:g}.")
    return [Result(one, score, target) for one in series]


def is_share(key: str) -> bool:
    """Whether a score runs from 0 to 1 and is shown in percent."""
    return bool(re.fullmatch(r"(.*_)?(accuracy(_.*)?|verification_rate|conflict_share)", key))


def _choose_key(columns: Sequence[str], metric: str | None, split: str | None) -> tuple[str, bool]:
    """The column to report, and whether the user has settled its split."""
    scores = [parse_score(name) for name in dict.fromkeys(columns)]
    scores = [score for score in scores if score.prefix not in (None, "train")]
    if metric in columns and not split:
        return str(metric), True
    if not scores:  # no run has reached an evaluation
        return f"{split or 'test'}_{metric}" if metric else "train_loss", True
    prefixes = list(dict.fromkeys(str(score.prefix) for score in scores))
    if split == "train":
        split = "eval_train"
    if split:
        check_choice("split", split, prefixes)
    prefix = split or _first(_SPLITS, prefixes)
    metrics = [score.metric for score in scores if score.prefix == prefix and not score.statistic]
    metric = metric or _first(_METRICS, sorted(metrics, key=lambda name: name == "loss"))
    if f"{prefix}_{metric}" not in columns:
        check_choice("metric", metric, [name for name in metrics if "_class_" not in name])
    return f"{prefix}_{metric}", bool(split)


def _first(preferred: Iterable[str], present: Sequence[str]) -> str:
    return next((name for name in preferred if name in present), present[0])


def common_target(results: Sequence[Result]) -> float | None:
    """The best value of two significant digits that every counted run reaches."""
    series, score = [result.series for result in results], results[0].score
    curves = [run[one.key][run.measured(one.key)] for one in series for run in one.counted]
    bests = [(score.sign * curve).max() for curve in curves if len(curve)]
    if not bests or not min(bests):
        return None
    digits = 1 - math.floor(math.log10(abs(min(bests))))
    near = round(float(min(bests)), digits)
    return score.sign * (near if near <= min(bests) else round(near - 10.0**-digits, digits))


def _spread(values: Sequence[float]) -> Spread:
    if not values or not np.isfinite(values).all():
        return Spread()
    deviation = np.std(values, ddof=1) if len(values) > 1 else math.nan
    return Spread(float(np.mean(values)), float(deviation))
