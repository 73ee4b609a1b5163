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

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import files
from fedjax_sim.records.reader import read_json
from fedjax_sim.records.scores import ScoreNames
from fedjax_sim.records.sheets import as_text

FORMAT_VERSION = 1

MANIFEST = "sweep.json"
RESULTS = "results.csv"
TRIALS = "trials"

TUNE, FINAL = "tune", "final"
SEEDS = ("seed", "data_seed")  # trials that differ only in these are repeats of one setting

_FINETUNED = "finetuned_"
_LEADING = ("stage", "arm", "rank")
_COUNTS = ("seeds", "diverged", "unfinished")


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
    """

    folder: Path
    arm: str | None
    stage: str
    condition: Mapping[str, Any]
    settings: Mapping[str, Any]
    rounds: int

    @property
    def varied(self) -> dict[str, Any]:
        """The condition and the settings together."""
        return {**self.condition, **self.settings}

    @cached_property
    def summary(self) -> Mapping[str, Any]:
        """The trial's summary.json as it was on first use; empty if there is none yet."""
        try:  # no check beforehand, since a run that resumes may remove the file at any moment
            return read_json(self.folder / files.SUMMARY)
        except UsageError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return {}
            raise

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
            condition. None unless every seed has finished with a score.
        scores: Each number in summary.json, over the seeds that finished.
    """

    stage: str
    arm: str | None
    condition: Mapping[str, Any]
    settings: Mapping[str, Any]
    rank: int | None
    trials: tuple[Trial, ...] = field(repr=False)
    scores: Mapping[str, Spread] = field(repr=False)

    @property
    def seeds(self) -> int:
        return len(self.trials)

    @property
    def diverged(self) -> int:
        return sum(trial.status == "diverged" for trial in self.trials)

    @property
    def unfinished(self) -> int:
        return sum(trial.status not in ("finished", "diverged") for trial in self.trials)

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
        return tuple(rows)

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
        configs = dict.fromkeys(trial.folder / files.CONFIG for trial in self.trials)
        started = (read_json(path) for path in configs if path.exists())
        return ScoreNames.union(map(ScoreNames.from_config, started))

    def _ranked(self, settings: Iterable[Sequence[Trial]]) -> list[Row]:
        """A row for each setting's trials, sorted and ranked against one another."""
        rows = [_row(trials) for trials in settings]
        sign = -1 if self.higher_is_better else 1

        def order(row: Row) -> tuple[bool, int, float]:
            mean = row.score(self.rank_by).mean
            unranked = bool(row.diverged or row.unfinished) or math.isnan(mean)
            return unranked, row.diverged, math.inf if math.isnan(mean) else sign * mean

        return [
            row if order(row)[0] else replace(row, rank=place)
            for place, row in enumerate(sorted(rows, key=order), 1)
        ]


def is_sweep(folder: str | os.PathLike[str]) -> bool:
    """Whether a folder has a sweep.json."""
    return Path(folder, MANIFEST).expanduser().is_file()


def read_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Reads a sweep folder, also while its trials run. It needs no JAX."""
    folder = Path(folder).expanduser()
    if not is_sweep(folder):
        raise UsageError(f"{folder} is not a sweep folder: it has no {MANIFEST}.")
    path = folder / MANIFEST
    stored = read_json(path)
    if (version := stored.pop("format_version", None)) != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this fedjax-sim reads {FORMAT_VERSION}."
        )
    try:
        listed = stored.pop("trials")
        trials = tuple(Trial(**one | {"folder": folder / one["folder"]}) for one in listed)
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
        *(f"hparams.{name}" if name in _LEADING + _COUNTS else name for name in varied),
        *_COUNTS,
        *(f"{name}_{part}" for name in ("score", *scores) for part in Spread._fields),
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


def _without_seeds(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in SEEDS}


def _grouped(trials: Iterable[Trial], key: Callable[[Trial], Any]) -> Iterable[list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(json.dumps(key(trial), sort_keys=True), []).append(trial)
    return groups.values()
