"""The sweep folder: sweep.json, which lists the trials, and the table that is made from them."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.records import files, grid_marks, resolved
from fedjax_sim.records.reader import read_json
from fedjax_sim.records.scores import ScoreNames
from fedjax_sim.records.sheets import as_text

FORMAT_VERSION = 2  # readers also take version 1, whose trials have no `unread`

MANIFEST = "sweep.json"
RESULTS = "results.csv"
TRIALS = "trials"

TUNE, FINAL = "tune", "final"
SEEDS = ("seed", "data_seed")  # trials that differ only in these are repeats of one setting

_FINETUNED = "finetuned_"
_LEADING = ("stage", "arm", "rank")
_COUNTS = ("seeds", "diverged", "unfinished")
_MARKS = ("model", "spread_covers", "note")


@dataclass(frozen=True)
class Trial:
    """One run of a sweep. A winner's tuning trial is listed twice: once in each stage.

    Attributes:
        folder: The trial's run folder, which does not exist until the trial starts.
        arm: The name of the trial's arm, or None in a sweep without arms.
        stage: "tune" for a point of the grid, and "final" for an arm's result.
        condition: The values of the settings that the sweep runs `across`.
        settings: The values from the grid and the arm, and the seed.
        rounds: The number of rounds that the trial is to train.
        unread: The numbers among `settings` that no hook of the trial's algorithm reads.
    """

    folder: Path
    arm: str | None
    stage: str
    condition: Mapping[str, Any]
    settings: Mapping[str, Any]
    rounds: int
    unread: Sequence[str] = ()

    @property
    def varied(self) -> dict[str, Any]:
        """The condition and the settings together."""
        return {**self.condition, **self.settings}

    @cached_property
    def summary(self) -> Mapping[str, Any]:
        """The trial's summary.json as it was on first use; empty if there is none yet."""
        return _read_if_there(self.folder / files.SUMMARY)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The trial's config.json as it was on first use; empty if the trial has not started."""
        return _read_if_there(self.folder / files.CONFIG)

    @property
    def status(self) -> str:
        """One of "finished", "diverged", "unfinished", or "extended" beyond the sweep's rounds."""
        status, rounds = self.summary.get("status"), self.summary.get("rounds", 0)
        if status == "diverged" and rounds < self.rounds:
            return "diverged"
        if rounds > self.rounds:
            return "extended"
        return "finished" if (status, rounds) == ("finished", self.rounds) else "unfinished"


class Spread(NamedTuple):
    """A mean and a deviation over seeds. An unknown value is NaN, as is one seed's deviation."""

    mean: float = math.nan
    std: float = math.nan  # the sample standard deviation


@dataclass(frozen=True)
class Row:
    """One setting, over its seeds.

    Attributes:
        rank: From 1, among the tuning rows of its arm and condition, or the final rows of its
            condition. Equal scores share a rank. None unless every seed has finished with a score.
        scores: Each number in summary.json, over the seeds that finished.
        tie: Why another row has the same rank, if one has.
        at_edge: For a winner, the settings whose value is the least or greatest of its grid.
    """

    stage: str
    arm: str | None
    condition: Mapping[str, Any]
    settings: Mapping[str, Any]
    rank: int | None
    trials: tuple[Trial, ...] = field(repr=False)
    scores: Mapping[str, Spread] = field(repr=False)
    tie: str | None = None
    at_edge: tuple[str, ...] = ()

    @property
    def seeds(self) -> int:
        return len(self.trials)

    @property
    def diverged(self) -> int:
        return sum(trial.status == "diverged" for trial in self.trials)

    @property
    def unfinished(self) -> int:
        return sum(trial.status not in ("finished", "diverged") for trial in self.trials)

    @property
    def worse_than_constant(self) -> int:
        """The number of seeds that end clearly worse than a constant guess."""
        return sum(bool(trial.summary.get(resolved.WORSE_THAN_CONSTANT)) for trial in self.trials)

    @property
    def infeasible(self) -> int:
        """The number of seeds that found no model within their method's budgets."""
        return sum(resolved.is_infeasible(trial.summary) for trial in self.trials)

    @property
    def model(self) -> str:
        """Whose scores these are, "global" or "personal". Empty until a trial has started."""
        return next((resolved.scored_model(t.config) for t in self.trials if t.config), "")

    @property
    def spread_covers(self) -> str:
        """What differs between the finished seeds, in words. Empty for a single seed."""
        return resolved.spread_covers(t.config for t in self.trials if t.status == "finished")

    @property
    def note(self) -> str:
        """`at_edge`, `tie`, `infeasible` and `worse_than_constant` in words."""
        notes = [f"at the grid's edge in {', '.join(self.at_edge)}"] * bool(self.at_edge)
        notes += [f"tie: {self.tie}"] * bool(self.tie)
        notes += [f"{self.infeasible} of {self.seeds} beyond the budgets"] * bool(self.infeasible)
        worse = f"{self.worse_than_constant} of {self.seeds} worse than a constant guess"
        return "; ".join(notes + [worse] * bool(self.worse_than_constant))

    def score(self, name: str) -> Spread:
        """A score such as "test_accuracy": after fine-tuning, if these trials fine-tune."""
        return self.scores.get(_FINETUNED + name) or self.scores.get(name, Spread())


@dataclass(frozen=True)
class Sweep:
    """A sweep as its folder holds it.

    Attributes:
        rank_by: The score that ranks the rows, such as "val_accuracy".
        settings: The settings that were given for all trials.
    """

    folder: Path
    rank_by: str
    higher_is_better: bool
    settings: Mapping[str, Any] = field(repr=False)
    trials: tuple[Trial, ...] = field(repr=False)

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        """The table: final rows before tuning rows, and the best first in each ranking."""
        rows: list[Row] = []
        trials = sorted(self.trials, key=lambda trial: trial.stage != FINAL)
        for group in _grouped(trials, lambda t: (t.stage, t.condition, t.stage == TUNE and t.arm)):
            rows += self._ranked(_grouped(group, lambda t: (t.arm, _without_seeds(t.settings))))
        edges = {_setting_of(row): row.at_edge for row in rows if row.stage == TUNE}
        return tuple(replace(row, at_edge=edges.get(_setting_of(row), ())) for row in rows)

    @property
    def final(self) -> tuple[Row, ...]:
        """Each arm's result in each condition."""
        return tuple(row for row in self.rows if row.stage == FINAL)

    @property
    def tuning(self) -> tuple[Row, ...]:
        """Each point of the grids."""
        return tuple(row for row in self.rows if row.stage == TUNE)

    @cached_property
    def score_names(self) -> ScoreNames:
        """The metrics and further test sets that the started trials declare."""
        return ScoreNames.union(ScoreNames.from_config(trial.config) for trial in self.trials)

    @property
    def edge_warnings(self) -> list[str]:
        """A sentence for each grid whose best setting lies at its edge."""
        found = {}
        for row in (row for row in self.tuning if row.at_edge):
            condition = (f"{name}={spell(value)}" for name, value in row.condition.items())
            whose = " ".join((row.arm or "the sweep", *condition))
            values = ", ".join(f"{name}={row.settings[name]}" for name in row.at_edge)
            found[whose] = (
                f"The best setting of {whose} is at the edge of its grid, with {values}. A better "
                "one may lie beyond."
            )
        return list(found.values())

    @property
    def warnings(self) -> list[str]:
        """`edge_warnings`, and a sentence on trials that are worse than a constant guess."""
        worse = {t.folder for t in self.trials if t.summary.get(resolved.WORSE_THAN_CONSTANT)}
        sentence = f"Trials that end clearly worse than a constant guess: {len(worse):,}."
        return self.edge_warnings + [sentence] * bool(worse)

    def _ranked(self, settings: Iterable[Sequence[Trial]]) -> list[Row]:
        """A row for each setting's trials, sorted and ranked against one another."""
        rows = [_row(trials) for trials in settings]
        sign = -1 if self.higher_is_better else 1

        def order(row: Row) -> tuple[bool, int, float]:
            mean = row.score(self.rank_by).mean
            unranked = bool(row.diverged or row.unfinished or row.infeasible) or math.isnan(mean)
            return unranked, row.diverged, math.inf if math.isnan(mean) else sign * mean

        rows.sort(key=order)
        ties: list[list[Row]] = []
        for row in (row for row in rows if not order(row)[0]):
            if not ties or not grid_marks.is_equal(order(row)[2], order(ties[-1][0])[2]):
                ties.append([])
            ties[-1].append(row)
        ranked: list[Row] = []
        for tied in ties:
            rank, reason, edges = len(ranked) + 1, _tie_reason(tied), tuple[str, ...]()
            if rank == 1 and not any(row.unfinished for row in rows):
                edges = grid_marks.edges([r.settings for r in tied], [r.settings for r in rows])
            ranked += [replace(row, rank=rank, tie=reason, at_edge=edges) for row in tied]
        return ranked + rows[len(ranked) :]


def is_sweep(folder: str | os.PathLike[str]) -> bool:
    """Whether a folder has a sweep.json."""
    return Path(folder, MANIFEST).expanduser().is_file()


def read_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Reads a sweep folder, also while its trials run. It needs no JAX."""
    check_kind("A sweep folder", folder, str | os.PathLike, "a path")
    folder = Path(folder).expanduser()
    if not is_sweep(folder):
        raise UsageError(f"{folder} is not a sweep folder: it has no {MANIFEST}.")
    path = folder / MANIFEST
    stored = read_json(path)
    if (version := stored.pop("format_version", None)) not in (1, FORMAT_VERSION):
        raise UsageError(
            f"{path} has format version {version}, and this fedjax-sim reads up to "
            f"{FORMAT_VERSION}."
        )
    try:
        listed = stored.pop("trials")
        trials = tuple(
            Trial(
                **one | {"folder": folder / one["folder"], "unread": tuple(one.get("unread", ()))}
            )
            for one in listed
        )
        return Sweep(folder=folder, trials=trials, **stored)
    except (KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def write_sweep(sweep: Sweep) -> None:
    """Writes sweep.json and results.csv, each atomically. The caller keeps other writers out."""
    trials = [
        {
            "folder": trial.folder.relative_to(sweep.folder).as_posix(),
            "arm": trial.arm,
            "stage": trial.stage,
            "condition": dict(trial.condition),
            "settings": dict(trial.settings),
            "rounds": trial.rounds,
            "unread": list(trial.unread),
        }
        for trial in sweep.trials
    ]
    manifest = {
        "format_version": FORMAT_VERSION,
        "rank_by": sweep.rank_by,
        "higher_is_better": sweep.higher_is_better,
        "settings": dict(sweep.settings),
        "trials": trials,
    }
    files.write_json(sweep.folder / MANIFEST, manifest)
    _write_results(sweep)


def _write_results(sweep: Sweep) -> None:
    rows = sweep.rows
    varied = list(dict.fromkeys(name for row in rows for name in (*row.condition, *row.settings)))
    scores = list(dict.fromkeys(name for row in rows for name in row.scores))
    header = [
        *_LEADING,
        *(f"hparams.{name}" if name in _LEADING + _COUNTS + _MARKS else name for name in varied),
        *_COUNTS,
        *(f"{name}_{part}" for name in ("score", *scores) for part in Spread._fields),
        *_MARKS,
    ]
    lines: list[list[Any]] = [header]
    for row in rows:
        values = {**row.condition, **row.settings}
        spreads = [row.score(sweep.rank_by), *(row.scores.get(name, Spread()) for name in scores)]
        lines.append(
            [
                *(getattr(row, name) for name in _LEADING),
                *(spell(values[name]) if name in values else None for name in varied),
                *(getattr(row, name) for name in _COUNTS),
                *(None if math.isnan(part) else part for spread in spreads for part in spread),
                *(getattr(row, name) for name in _MARKS),
            ]
        )
    with (
        files.replacing(sweep.folder / RESULTS) as draft,
        draft.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file).writerows(
            [as_text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
        )


def spell(value: Any) -> Any:
    """A setting's value in the syntax of --grid. Numbers stay numbers."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}={spell(inner)}" for name, inner in value.items())
    if isinstance(value, list | tuple):
        return ",".join(str(spell(inner)) for inner in value)
    return str(value).lower() if value is None or isinstance(value, bool) else value


def _row(trials: Sequence[Trial]) -> Row:
    summaries = [trial.summary for trial in trials if trial.status == "finished"]
    numeric = (name for one in summaries for name in one if type(one[name]) in (int, float))
    scores = {}
    for name in dict.fromkeys(numeric):
        values = np.array([one.get(name) for one in summaries], float)  # null becomes NaN
        deviation = values.std(ddof=1) if len(values) > 1 else math.nan
        scores[name] = Spread(float(values.mean()), float(deviation))
    first = trials[0]
    settings = _without_seeds(first.settings)
    return Row(first.stage, first.arm, first.condition, settings, None, tuple(trials), scores)


def _tie_reason(tied: Sequence[Row]) -> str | None:
    if len(tied) < 2:
        return None
    unread = {name for row in tied for name in row.trials[0].unread}
    losses = [name for name in tied[0].scores if name.endswith("_loss")]
    all_equal = bool(losses) and all(
        grid_marks.is_equal(row.score(name).mean, tied[0].score(name).mean)
        for row in tied
        for name in losses
    )
    return grid_marks.tie_reason([row.settings for row in tied], unread, all_equal=all_equal)


def _setting_of(row: Row) -> str:
    """Equal for a winner's tuning row and its final row."""
    return json.dumps([row.arm, row.condition, row.settings], sort_keys=True)


def _read_if_there(path: Path) -> dict[str, Any]:
    try:  # no check beforehand, since a run that resumes may remove a file at any moment
        return read_json(path)
    except UsageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return {}
        raise


def _without_seeds(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in SEEDS}


def _grouped(trials: Iterable[Trial], key: Callable[[Trial], Any]) -> Iterable[list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(json.dumps(key(trial), sort_keys=True), []).append(trial)
    return groups.values()
