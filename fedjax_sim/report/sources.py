"""Reads a report's folders and files, groups their runs into series, and names the series."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.training import Training
from fedjax_sim.records import files, leaf_reader, sweeps
from fedjax_sim.records.reader import UNFINISHED, RunFolder
from fedjax_sim.records.sweeps import Sweep
from fedjax_sim.report.series import DIVERGED, Run, Series
from fedjax_sim.report.settings import (
    HPARAMS,
    comparable,
    differences,
    grouping_key,
    label,
    value_label,
    with_client_settings,
    with_same_names,
)

Source = str | os.PathLike[str]
Named = Mapping[Any, Source | Iterable[Source]]  # by a name, or by (method, setting)

_FINGERPRINT = "data_fingerprint"
# Settings that a method may be tuned in. Any other setting changes the problem that is solved.
_TUNABLE = {one.name for one in fields(Training)} | {"clients_per_round", "rounds", "eval_every"}


@dataclass
class Sources:
    """Everything that a report was given."""

    series: list[Series] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def load(given: Sequence[Source | Named]) -> Sources:
    """Reads paths, and mappings from names to paths, as `Report` takes them."""
    if not given:
        raise UsageError("A report needs a run folder, a sweep folder or LEAF's stat file.")
    found, ungrouped = Sources(), dict[Path, Run]()
    for source in given:
        if isinstance(source, Mapping):
            found.series += [_named_series(name, paths) for name, paths in source.items()]
        elif not isinstance(source, str | os.PathLike):
            raise UsageError(f"A report takes paths, or a mapping of names to them: {source!r}.")
        elif sweeps.is_sweep(source):
            sweep = sweeps.read_sweep(source)
            if not any(sweep.folder.samefile(other.folder) for other in found.sweeps):
                _add_sweep(sweep, found, ungrouped)
        else:
            ungrouped |= _read_runs(source)
    found.series += _group_seeds(list(ungrouped.values()))
    runs = [run for series in found.series for run in series.runs]
    if not runs:
        raise UsageError("There is nothing to report: no run has started.")
    found.notes += dict.fromkeys(n for run in runs for n in getattr(run.records, "notes", ()))
    completed = with_same_names([series.settings for series in found.series])
    found.series = _with_unique_names(
        [replace(one, settings=own) for one, own in zip(found.series, completed, strict=True)]
    )
    return found


def _read_runs(source: Source) -> dict[Path, Run]:
    """The runs at a path, by their real paths, so that a run that is given twice counts once."""
    path = Path(source).expanduser()
    if path.is_file() and (path.parent / files.CONFIG).exists() and path.name == files.ROUNDS:
        path = path.parent
    if path.exists() and not (path / files.CONFIG).exists():
        if stats := leaf_reader.stat_files(path):
            return {stat.resolve(): Run(leaf_reader.LeafMetrics(stat)) for stat in stats}
        if any(path.glob(f"*/{files.CONFIG}")):
            raise UsageError(f"{path} is not a run folder, but holds some. Give them as {path}/*")
    return {path.resolve(): Run(RunFolder(path))}


def _named_series(name: Any, paths: Source | Iterable[Source]) -> Series:
    if isinstance(name, tuple) and len(name) != 2:
        raise UsageError(f"A series is named by a text, or by (method, setting), not by {name!r}.")
    method, setting = name if isinstance(name, tuple) else (name, "")
    alone = isinstance(paths, str) or not isinstance(paths, Iterable)
    listed: list[Any] = [paths] if alone else list(cast(Iterable[Any], paths))
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"The series {name!r} needs its runs' paths, not {path!r}.")
    runs = tuple({key: run for path in listed for key, run in _read_runs(path).items()}.values())
    return Series(
        str(method), str(setting), runs, comparable(runs[0].records.config) if runs else {}
    )


def _add_sweep(sweep: Sweep, found: Sources, ungrouped: dict[Path, Run]) -> None:
    """Adds each arm's winner to `found`, or a plain grid's trials to `ungrouped`."""
    found.sweeps.append(sweep)
    if not any(_has_started(trial) for row in sweep.final for trial in row.trials):
        ungrouped |= _trial_runs(sweep.trials)
        if not_started := sum(not _has_started(trial) for trial in sweep.trials):
            found.notes.append(f"{not_started} of the sweep's trials have not started.")
        return
    # In the order of the arms, so that a colour does not change when a ranking does.
    arms: dict[tuple[str | None, str], list[sweeps.Trial]] = {}
    for trial in sweep.trials:
        arms.setdefault((trial.arm, grouping_key(trial.condition)), []).append(trial)
    finals = {(row.arm, grouping_key(row.condition)): row for row in sweep.final}
    for (arm, condition), trials in arms.items():
        if row := finals.get((arm, condition)):
            runs = tuple(_trial_runs(row.trials).values())
            method, not_started = arm or label(row.settings), row.seeds - len(runs)
        else:  # it keeps its place in the table, where a missing row would hide its failures
            runs = tuple(_trial_runs(t for t in trials if t.status == DIVERGED).values())
            method, not_started = arm or "", sum(t.status == UNFINISHED for t in trials)
        settings = comparable(runs[0].records.config) if runs else {}
        method, setting = value_label(method) or sweep.folder.name, label(trials[0].condition)
        series = Series(method, setting, runs, settings, not_started=not_started)
        found.series.append(series)
        if not row:
            found.notes.append(
                f"{series.name} has no winner: its trials have diverged, or are still running."
            )
    if sweep.tuning:
        found.notes.append(f"A tuned arm is shown by its best setting on {sweep.rank_by}.")


def _has_started(trial: sweeps.Trial) -> bool:
    return (trial.folder / files.CONFIG).exists()


def _trial_runs(trials: Iterable[sweeps.Trial]) -> dict[Path, Run]:
    runs = {}
    for trial in filter(_has_started, trials):
        run = runs[trial.folder.resolve()] = Run(RunFolder(trial.folder))
        if trial.status not in (run.status, DIVERGED) and run.status != "stopped":
            run.status = UNFINISHED  # it has ended, but at other rounds than the sweep now has
    return runs


def _group_seeds(runs: Sequence[Run]) -> list[Series]:
    """Makes one series of the runs that differ only in their seeds."""
    groups: dict[Any, list[Run]] = {}
    seen: Counter[Any] = Counter()
    data: dict[Any, dict[Any, None]] = {}
    paths: dict[Any, Any] = {}
    versions: dict[Any, list[list[Run]]] = {}  # the runs of one setting, by their code
    shared = dict(
        zip(runs, with_same_names([comparable(run.records.config) for run in runs]), strict=True)
    )
    for run, settings in shared.items():
        own = run.records.config.get(_FINGERPRINT)
        if settings.get("data"):  # the same data under another path
            settings["data"] = paths.setdefault(own, settings["data"])
        examples = run.records.config.get("examples")  # their shapes tell data objects apart
        key = grouping_key([settings or str(run.records.folder), examples and examples["shapes"]])
        seed, data_seed = map(with_client_settings(run.records.config).get, sweeps.SEEDS)
        # Settings do not describe objects from Python. So runs are not each other's seeds if
        # their data differs under one data seed, or their code, or if they have the same seeds.
        fingerprints = data.setdefault((key, data_seed), {})
        fingerprints[own] = None
        others = versions.setdefault(key, [])
        version = next((one for one in others if all(map(run.may_share_code, one))), None)
        if version is None:
            others.append(version := [])
        version.append(run)
        place = (key, list(fingerprints).index(own), others.index(version))
        seen[place, seed, data_seed] += 1
        groups.setdefault((place, seen[place, seed, data_seed]), []).append(run)
    return _with_names([Series("", "", tuple(one), shared[one[0]]) for one in groups.values()])


def _with_names(series: list[Series]) -> list[Series]:
    """Names series by the settings in which they differ.

    A tunable setting is named only if it varies for one method on one problem. So a rate that
    was tuned for each method does not split the table's columns.
    """
    differing = differences(one.settings for one in series)
    fixed = [name for name in differing if name not in _TUNABLE and not name.startswith(HPARAMS)]
    by_problem: dict[str, list[Mapping[str, Any]]] = {}
    for one in series:
        problem = grouping_key([one.settings.get(name) for name in fixed])
        by_problem.setdefault(problem, []).append(one.settings)
    chosen = {*fixed, *(name for group in by_problem.values() for name in differences(group))}
    names = [name for name in differing if name in chosen]
    named = []
    for one in series:
        if not one.settings:
            named.append(replace(one, method=one.runs[0].records.folder.stem))
            continue
        algorithm = one.settings["algorithm"]
        varied = differences(s.settings for s in series if s.settings.get("algorithm") == algorithm)
        own = [name for name in names if name.startswith(HPARAMS) and name in varied]
        hparams = {name.removeprefix(HPARAMS): one.settings.get(name) for name in own}
        shared = [name for name in names if name != "algorithm" and not name.startswith(HPARAMS)]
        setting = label({name: one.settings.get(name) for name in shared})
        method = f"{value_label(algorithm)} {label(hparams)}".strip()
        named.append(replace(one, method=method, setting=setting))
    return named


def _with_unique_names(series: list[Series]) -> list[Series]:
    """Where several series have one name, adds the part in which their paths differ."""
    for index, one in enumerate(named := series.copy()):
        namesakes = [other for other in series if other.name == one.name and other.runs]
        if len(namesakes) > 1 and one.runs:
            paths = [namesake.runs[0].records.folder.absolute() for namesake in namesakes]
            common = os.path.commonpath(paths)
            parts = [path.relative_to(common).parts for path in paths]
            own = parts[namesakes.index(one)]
            if len({other[:1] for other in parts}) == len(parts):  # as for the arms of two sweeps
                own = own[:1]
            named[index] = replace(one, method=f"{one.method} ({'/'.join(own)})")
    return named
