"""A run's records as arrays, and the series that the seeds of one setting form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedjax_sim.records import files, resolved
from fedjax_sim.records.leaf_reader import LeafMetrics
from fedjax_sim.records.reader import RunFolder, read_json
from fedjax_sim.records.scores import ScoreKey, ScoreNames, is_percentage
from fedjax_sim.records.writer import BY_GROUP, FINETUNED, TRAINING

FINISHED, DIVERGED = "finished", "diverged"
# Each cumulative cost, and the columns of rounds.csv that add up to it.
COSTS = {
    "bytes": ("bytes_up", "bytes_down"),
    "flops": ("flops",),
    "simulated_seconds": ("simulated_seconds",),
}


class Run:
    """One run's records as arrays, in which NaN is unknown or not measured."""

    def __init__(self, records: RunFolder | LeafMetrics) -> None:
        self.records, self.status = records, records.status
        self.name = records.folder.resolve().name
        table = records.rounds()
        self.columns = {name: table[name].to_numpy() for name in table.column_names}
        self.rounds = self.columns["round"]
        self.parsed_columns = {name: records.score_names.parse(name) for name in self.columns}
        # A user's metric may be in percent already, which must not be multiplied by 100 again.
        unscaled = frozenset(
            key.metric
            for name, key in self.parsed_columns.items()
            if is_percentage(key) and (self.columns[name] > 1 + 1e-6).any()
        )
        self.score_names = replace(records.score_names, unscaled=unscaled)

    def __getitem__(self, name: str) -> np.ndarray:
        """A column of rounds.csv, or a cost of COSTS summed up to each round, or else all NaN."""
        if name in COSTS and set(COSTS[name]) <= set(self.columns):
            each = np.sum([self.columns[part] for part in COSTS[name]], axis=0)
            return np.cumsum(self._free_round_zero(each))
        if name == "longest_path_flops":
            return np.cumsum(self.slowest_flops)
        return self.per_round(name)

    def per_round(self, name: str) -> np.ndarray:
        """A column of rounds.csv without summing costs, or else all NaN."""
        return self.columns.get(name, np.full(len(self.rounds), np.nan))

    def measured(self, key: str) -> np.ndarray:
        """The rows that have a value for `key`."""
        return np.flatnonzero(np.isfinite(self[key]))

    def evaluations(self, key: str) -> np.ndarray:
        """The rows that have a value for `key`, and later evaluations that failed to give one.

        An earlier value must not stand in for a loss that has since become infinite or NaN.
        """
        rows, prefix = self.measured(key), self.records.score_names.parse(key).prefix
        if not len(rows) or prefix in (None, "train"):
            return rows
        others = [
            self.columns[name] for name, p in self.parsed_columns.items() if p.prefix == prefix
        ]
        evaluated = np.flatnonzero(~np.isnan(others).all(axis=0))
        return evaluated[evaluated >= rows[0]]

    @cached_property
    def slowest_flops(self) -> np.ndarray:
        """The most FLOPs that any client spent, in each round."""
        flops = self._free_round_zero(self.per_round("flops"))
        if not np.any(flops > 0):
            return flops
        # An empty cohort and the one client of pooled data have no rows by client.
        slowest = np.where((flops == 0) | (self.per_round("clients") == 1), flops, np.nan)
        table = self.records.clients(["round", "flops"], phase=TRAINING)
        most = table.group_by("round").aggregate([("flops", "max")])
        _, rows, found = np.intersect1d(self.rounds, most["round"].to_numpy(), return_indices=True)
        slowest[rows] = most["flops_max"].to_numpy()[found]
        return np.where(np.isnan(flops), np.nan, slowest)

    def scored_clients(self, key: str, row: int, *, by_group: bool = False) -> pa.Table:
        """The client, group, num_examples and `value` of each client that has the score.

        Args:
            key: The score's column in rounds.csv.
            row: The evaluation's row in rounds.csv.
            by_group: Give a row for each client in each of its groups, where it has several.
        """
        prefix, metric, _ = self.records.score_names.parse(key)
        columns = ["client", "group", "num_examples"]
        table = self.records.clients(
            [*columns, metric],
            phase=str(prefix).removeprefix("eval_") + (BY_GROUP if by_group else ""),
            rounds=[int(self.rounds[row])],
        ).rename_columns([*columns, "value"])
        return table.filter(np.isfinite(table["value"].to_numpy()))

    @cached_property
    def code(self) -> Mapping[str, Any]:
        """The content of code.json, which is empty for a run without code of the user's."""
        path = self.records.folder / files.CODE
        return read_json(path) if self.records.config and path.is_file() else {}

    def may_share_code(self, other: "Run") -> bool:
        """False if their hashes show other code. Initial weights may differ, as seeds' do.

        A hash also depends on the environment and the data, so it says nothing where those differ.
        """
        mine, theirs = (
            (run.code.get("environment"), run.records.config.get("data_fingerprint"))
            for run in (self, other)
        )
        digests = other.code.get("digests", {})
        return mine != theirs or all(
            part == resolved.INITIAL_WEIGHTS or digests.get(part, digest) == digest
            for part, digest in self.code.get("digests", {}).items()
        )

    def _free_round_zero(self, costs: np.ndarray) -> np.ndarray:
        """Sets the costs of round 0 to zero: its row holds only the initial evaluation."""
        return np.where((self.rounds == 0) & np.isnan(costs), 0, costs)


class Curve(NamedTuple):
    """A column over seeds, at the rounds in which every seed has a value."""

    rounds: np.ndarray
    values: np.ndarray  # [seeds, rounds]

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(axis=0)


@dataclass(frozen=True, eq=False)
class Series:
    """Runs that differ only in their seeds.

    Attributes:
        method, setting: The series' row and column in the table. The setting may be empty.
        settings: What the runs share, with the algorithm's hyperparameters.
        key: The column of rounds.csv that the report is about.
        not_started: Trials of a sweep that have not started, and so are not among the runs.
        mark: Follows the method in tables and figures, where series score unlike models.
    """

    method: str
    setting: str
    runs: tuple[Run, ...]
    settings: Mapping[str, Any]
    key: str = ""
    not_started: int = 0
    mark: str = ""

    @property
    def marked_method(self) -> str:
        return self.method + f" ({self.mark})" * bool(self.mark)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.marked_method, self.setting)))

    @property
    def scored_models(self) -> list[str]:
        """Whose score `key` is: "global", "personal", or both for unlike runs under one name."""
        prefix = self.parsed_key.prefix
        if prefix in (None, "train"):
            return []
        on_server = prefix in self.score_names.server_prefixes
        configs = (run.records.config for run in self.runs)
        return sorted({resolved.scored_model(one, on_server=on_server) for one in configs})

    @property
    def is_finetuned(self) -> bool:
        return str(self.parsed_key.prefix).startswith(FINETUNED)

    @property
    def spread_covers(self) -> str:
        """What differs between the counted runs, in words. Empty for one run, or if unknown."""
        return resolved.spread_covers(run.records.config for run in self.counted_runs)

    @cached_property
    def score_names(self) -> ScoreNames:
        """The metrics and further test sets that the runs declare."""
        return ScoreNames.union(run.score_names for run in self.runs)

    @property
    def parsed_key(self) -> ScoreKey:
        return self.score_names.parse(self.key)

    @property
    def diverged(self) -> int:
        return sum(run.status == DIVERGED for run in self.runs)

    @property
    def unfinished(self) -> int:
        return self.not_started + sum(run.status not in (FINISHED, DIVERGED) for run in self.runs)

    @property
    def counted_runs(self) -> list[Run]:
        """The runs that a mean is over: the finished ones, or else those that may yet finish."""
        finished = [run for run in self.runs if run.status == FINISHED]
        return finished or [run for run in self.runs if run.status != DIVERGED and len(run.rounds)]

    @property
    def drawn_runs(self) -> list[Run]:
        """The runs that the figures show. If all have diverged, the run with the most rounds."""
        return self.counted_runs or sorted(self.runs, key=lambda run: len(run.rounds))[-1:]

    def curve(self, key: str, against: str | None = None) -> Curve:
        """The column `key`, or the column `against` in the rounds where `key` has a value."""
        runs = [run for run in self.drawn_runs if len(run.measured(key))]
        if not runs:
            return Curve(np.empty(0, int), np.empty((1, 0)))
        rounds, counts = np.unique(
            np.concatenate([run.rounds[run.measured(key)] for run in runs]), return_counts=True
        )
        rounds = rounds[counts == len(runs)]
        values = [run[against or key][np.searchsorted(run.rounds, rounds)] for run in runs]
        return Curve(rounds, np.array(values))

    def has(self, key: str) -> bool:
        """Whether any run has a value in the column `key`."""
        return any(len(run.measured(key)) for run in self.runs)

    def key_of(self, metric: str) -> str:
        """The key of another metric on the same split."""
        return f"{self.parsed_key.prefix}_{metric}"

    @property
    def validation_key(self) -> str | None:
        """The key of the same score on validation data, if the runs have it."""
        prefix = self.parsed_key.prefix or ""
        if not prefix.endswith(("val", "test")):
            return None
        on_server = prefix in self.score_names.server_prefixes
        key = ("val" if on_server else prefix.replace("test", "val")) + self.key[len(prefix) :]
        return key if self.has(key) else None
