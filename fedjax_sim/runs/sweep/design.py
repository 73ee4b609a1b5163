"""The design of a sweep: which trials it has, their settings, and their folders."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.settings import check_count, setting
from fedjax_sim.data.config import DataConfig
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.sweeps import FINAL, SEEDS, TRIALS, TUNE, Trial, spell
from fedjax_sim.runs.hparams import UnknownHyperparameterError, parse_hparams
from fedjax_sim.runs.settings.config import (
    MAY_CHANGE,
    SETTING_NAMES,
    RunConfig,
    all_settings,
    declared,
)
from fedjax_sim.runs.settings.recording import recorded
from fedjax_sim.runs.sweep import grids
from fedjax_sim.runs.sweep.grids import Axes, Grid

T = TypeVar("T")

# The values that a trial's digest leaves out. The two rates are part of the format of its name.
_DEFAULTS = {one.name: one.default for one in all_settings()}
_DEFAULTS |= {"client_lr": 0.1, "server_lr": 1.0, "client_optimizer": "sgd"}
# A folder's name ends in a digest of all settings but the seed, and then the seed.
_ENDING = re.compile(r"(?P<digest>[0-9a-f]{10})_seed-\d+\Z")
_LONGEST_LABEL = 80


@dataclass(frozen=True, eq=False)
class Planned:
    """A trial with all that is needed to run it."""

    trial: Trial
    point: Mapping[str, Any]  # `trial.settings` before objects were replaced by their names
    config: RunConfig


@dataclass(frozen=True, eq=False)
class Contest:
    """One arm in one condition: the settings among which tuning chooses."""

    arm: str | None
    condition: Mapping[str, Any]
    choices: Axes
    tuning: Axes | None  # the seeds of each choice, or None if there is nothing to choose
    final: Axes | None  # the seeds of the winner, or None in a plain grid

    @property
    def reruns(self) -> list[dict[str, Any]]:
        """The winner's seeds that tuning has not run already."""
        if self.tuning is None or self.final is None:
            return []
        tuned = set(self.tuning["seed"])
        return [seeds for seeds in grids.points(self.final) if seeds["seed"] not in tuned]


@dataclass(frozen=True)
class Job:
    """One of the jobs of an array, among which a sweep is divided."""

    job_index: int | None = setting(None, "This job's number in an array, from 0.")
    job_count: int | None = setting(None, "The number of jobs that share the sweep.")

    def __post_init__(self) -> None:
        if (self.job_index is None) != (self.job_count is None):
            raise UsageError("Give job_index and job_count together.")
        check_count("job_count", self.job_count, least=1)
        check_count("job_index", self.job_index)
        if self.job_count and self.job_index and self.job_index >= self.job_count:
            raise UsageError(
                f"job_index counts from 0, so among {self.job_count} jobs it is at most "
                f"{self.job_count - 1}, not {self.job_index}."
            )

    def share(self, work: Sequence[T]) -> Sequence[T]:
        """A stretch of neighbours, since they are the likeliest to share a program."""
        index, count = self.job_index or 0, self.job_count or 1
        return work[len(work) * index // count : len(work) * (index + 1) // count]


class Design:
    """Checks the arguments of `sweep`, and lays out its trials. It loads and writes nothing.

    `own_algorithm` is that of a Simulation which the sweep was given. An arm of its name runs it.

    Attributes:
        first: Each contest's trials that wait for no others: those that tune, or the final ones
            of an arm that has only one setting.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        grid: Grid | None,
        arms: Mapping[str, Grid] | None,
        across: Grid | None,
        seeds: str | Iterable[int] | None,
        vary_partition: bool = False,
        own_algorithm: Any = None,
    ) -> None:
        self._own = own_algorithm
        check_kind("vary_partition", vary_partition, bool, "True or False")
        self.folder, self.vary_partition = folder, vary_partition
        self.settings = {name: value for name, value in settings.items() if value is not None}
        for name in settings:
            check_choice("setting", name, SETTING_NAMES)
        self._across = grids.read_grid(across, "across")
        self._seeds = None if seeds is None else _read_seeds(seeds)
        shared, own = grids.read_grid(grid), grids.read_arms(arms)
        if not (shared or own or self._across or self._seeds):
            raise UsageError("A sweep needs a grid, as in --grid='client_lr=0.01,0.1', or arms.")
        if "seed" in self._across:
            raise UsageError("seed is not a condition. Give it as seeds, or in the grid.")
        axes = {arm: shared | one for arm, one in own.items()}
        for name in (name for one in (shared, *axes.values()) for name in one):
            if name in self._across:
                raise UsageError(f"{name} is in across, so no grid or arm may set it too.")
        if vary_partition:
            _check_varies(
                self.settings, {*self._across, *shared, *(n for a in own.values() for n in a)}
            )
        unconditioned = [self._contest(*pair) for pair in axes.items() or [(None, shared)]]
        grids.check_size(grids.size(self._across) * sum(map(_size, unconditioned)))

        named = [self._with_algorithm(contest) for contest in unconditioned]
        for contest in named:
            self._check_values(contest)
        self.contests = [
            replace(contest, condition=condition)
            for condition in grids.points(self._across)
            for contest in named
        ]
        # A trial keeps its folder when a later grid would have given it another label.
        existing = (folder / TRIALS).iterdir() if (folder / TRIALS).is_dir() else ()
        self._names = {ending(path): path.name for path in existing}
        self._migrated = _migrated_runs(folder / TRIALS / name for name in self._names.values())
        self.first = {contest: self._first(contest) for contest in self.contests}
        _check_distinct(self.trials)

    @property
    def trials(self) -> list[Planned]:
        """All of `first`."""
        return [planned for trials in self.first.values() for planned in trials]

    @property
    def tunes(self) -> bool:
        """Whether any winner is chosen."""
        return any(contest.tuning and contest.final for contest in self.contests)

    def rerun(self, contest: Contest, winner: Planned, seeds: Mapping[str, Any]) -> Planned:
        """The final trial of a winner with these seeds."""
        return self._planned(contest, {**winner.point, **seeds}, FINAL)

    def _contest(self, arm: str | None, axes: Axes) -> Contest:
        default = self.settings.get("seed", self._seeds[0] if self._seeds else 0)
        repeats = {"seed": (default,)} | {name: axes[name] for name in SEEDS if name in axes}
        choices = {name: values for name, values in axes.items() if name not in SEEDS}
        if arm is None and self._seeds is None:
            return Contest(arm, {}, choices, repeats, None)
        final = repeats | {"seed": self._seeds or repeats["seed"]}
        return Contest(arm, {}, choices, repeats if grids.size(choices) > 1 else None, final)

    def _check_values(self, contest: Contest) -> None:
        """Refuses a wrong value in any trial before the first trial's algorithm starts JAX."""
        seeds = contest.tuning or contest.final or {}
        for varied in grids.points(self._across | contest.choices | seeds):
            with blamed(contest.arm, varied):
                RunConfig.from_settings(_flat(self.settings, varied))

    def _with_algorithm(self, contest: Contest) -> Contest:
        """Every arm states its algorithm, so that an arm called scaffold cannot run FedAvg."""
        if contest.arm is None or "algorithm" in contest.choices | self._across:
            return contest
        from fedjax_sim.algos.catalog import ALGORITHMS  # late, since it starts JAX
        from fedjax_sim.algos.stages.stage import Staged

        algorithm: Any = contest.arm.lower()
        if not all(name.strip() in ALGORITHMS for name in algorithm.split("+")):
            meant = difflib.get_close_matches(algorithm, ALGORITHMS, n=1, cutoff=0.75)
            algorithm = self.settings.get("algorithm", _DEFAULTS["algorithm"])
            if meant and meant[0] != algorithm and "algorithm" not in self.settings:
                raise UsageError(
                    f"The arm {contest.arm!r} would run {algorithm}. If you meant {meant[0]}, call "
                    "it that. Otherwise state its algorithm in its grid."
                )
        elif self._own is not None and algorithm == self._own.name:
            algorithm = self._own
        elif isinstance(self._own, Staged):
            raise UsageError(
                f"The arm {contest.arm!r} would run {algorithm} without the stages of the "
                f"simulation's {self._own.name}. State each arm's algorithm in its grid, or give "
                "the stages as settings, such as dp_clip, which apply to all arms."
            )
        return replace(contest, choices={"algorithm": (algorithm,)} | contest.choices)

    def _first(self, contest: Contest) -> list[Planned]:
        stage, seeds = (TUNE, contest.tuning) if contest.tuning else (FINAL, contest.final or {})
        return [self._planned(contest, one, stage) for one in grids.points(contest.choices | seeds)]

    def _defaults_for(self, config: RunConfig) -> Mapping[str, Any]:
        """The defaults that this sweep began with, as the trial with the nearest data had them."""
        own = vars(config.data)

        def agreement(run: RunFolder) -> int:
            wanted = own | {k: v for k, v in run.defaults.items() if own.get(k) is None}
            return sum(run.settings.get(name) == wanted[name] for name in own)

        runs = [run for run in self._migrated if run.settings["dataset"] == config.data.dataset]
        found = max(runs, key=agreement).defaults if runs else {}
        return {k: v for k, v in found.items() if k != "dp_seed"}  # each trial resumes with its own

    def _planned(self, contest: Contest, point: Mapping[str, Any], stage: str) -> Planned:
        paired = {"data_seed": point["seed"]} if self.vary_partition else {}
        point = {**point, **paired}
        varied = {**contest.condition, **point}
        with blamed(contest.arm, varied):
            config = RunConfig.from_settings(_flat({"report": False} | self.settings, varied))
            # Late, since it starts JAX: wrong flags are refused without that wait.
            from fedjax_sim.runs.settings.build import with_training_defaults

            earlier = self._defaults_for(config)
            config = with_training_defaults(config, earlier)
        axes = self._across | contest.choices | (contest.tuning or contest.final or {})
        several = [name for name in varied if name not in ("seed", *paired) and len(axes[name]) > 1]
        ignored = {"seed", "out", *MAY_CHANGE} - set(several)
        # Defaults are left out, so that a release with one more setting still finds its folders.
        stated = {name for name, value in config.settings().items() if value != _DEFAULTS[name]}
        config = config.with_defaults(earlier)
        identity = {k: v for k, v in config.settings().items() if k in stated - ignored}
        identity |= dict.fromkeys(paired, "seed")  # so that all seeds have one digest
        if "training" in several:  # whose fields alone may not tell two schedules apart
            identity["training"] = recorded(varied["training"])
        digest = hashlib.sha256(grids.canonical([contest.arm, identity]).encode()).hexdigest()
        end = f"{digest[:10]}_seed-{config.seed}"
        words = [contest.arm or "", *(f"{n}-{spell(recorded(varied[n]))}" for n in several)]
        # No "=", which Parquet readers take for a partition.
        label = re.sub(r"[^A-Za-z0-9.+_-]+", "-", "_".join(words))[:_LONGEST_LABEL].strip("._-")
        folder = self.folder / TRIALS / self._names.get(end, f"{label}_{end}".lstrip("_"))
        condition, settings = recorded(contest.condition), recorded(point)
        return Planned(
            Trial(folder, contest.arm, stage, condition, settings, config.options.rounds),
            point,
            replace(config, options=replace(config.options, out=folder)),
        )


def _migrated_runs(folders: Iterable[Path]) -> list[RunFolder]:
    """Of the trials that began under other defaults than today's, one for each kind of data."""
    runs = (RunFolder(folder) for folder in sorted(folders) if (folder / files.CONFIG).is_file())
    names = [one.name for one in declared(DataConfig)]
    by_data = {str([run.settings.get(name) for name in names]): run for run in runs if run.defaults}
    return list(by_data.values())


def ending(folder: Path, *, with_seed: bool = True) -> str | None:
    """The part of a trial's folder name that stands for its settings."""
    found = _ENDING.search(folder.name)
    return found and found[0 if with_seed else "digest"]


def describe(arm: str | None, settings: Mapping[str, Any]) -> str:
    """Names a trial in a message."""
    values = "; ".join(f"{name}={spell(recorded(value))}" for name, value in settings.items())
    return values if arm is None else f"{arm}: {values}" if values else arm


@contextmanager
def blamed(arm: str | None, settings: Mapping[str, Any]) -> Iterator[None]:
    """Adds to a UsageError which trial it is about, and what a grid may have meant instead."""
    try:
        yield
    except UsageError as error:
        message = f"In the trial ({describe(arm, settings)}): {error}"
        if isinstance(error, UnknownHyperparameterError) and error.name in settings:
            for nearest in difflib.get_close_matches(error.name, SETTING_NAMES, n=1):
                message += f" Did you mean the flag {nearest!r}?"
        if isinstance(split := settings.get("split"), str) and "," not in split:
            message += ' In a grid, each split is one quoted value: split="0.8,0.2","0.9,0.1".'
        raise UsageError(message) from None


def _flat(shared: Mapping[str, Any], varied: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `train`, with the grid's hyperparameters gathered into `hparams`."""
    flat = {**shared, **{name: value for name, value in varied.items() if name in SETTING_NAMES}}
    check_kind("hparams", flat.get("hparams"), str | Mapping | None, "text or a dict")
    hparams = parse_hparams(flat.get("hparams"))
    hparams |= {name: value for name, value in varied.items() if name not in SETTING_NAMES}
    return {k: v for k, v in (flat | {"hparams": hparams or None}).items() if v is not None}


def _check_distinct(trials: Iterable[Planned]) -> None:
    seen: dict[str | None, Trial] = {}
    for trial in (planned.trial for planned in trials):
        if (twin := seen.setdefault(ending(trial.folder), trial)) is not trial:
            both = (describe(t.arm, t.varied) for t in (twin, trial))
            raise UsageError("The trials ({}) and ({}) are the same run.".format(*both))


def _check_varies(settings: Mapping[str, Any], in_grids: Set[str]) -> None:
    """Refuses vary_partition where another data_seed is given, or none has an effect."""
    given = in_grids | settings.keys()
    if "data_seed" in given:
        raise UsageError("vary_partition makes each seed the data_seed too. Give no data_seed.")
    drawn = {"partition", "split", "split_by", "sample_fraction"}
    if getattr(settings.get("data"), "has_clients", False) and not drawn & given:
        raise UsageError(
            "vary_partition cannot change a FederatedData that has its clients already. Give the "
            "sweep its source, or data without clients, with the partition as a setting."
        )


def _read_seeds(seeds: str | Iterable[int]) -> tuple[Any, ...]:
    if not isinstance(seeds, Iterable):
        raise UsageError(f"seeds must list the seeds, as [0, 1, 2] does, not {seeds!r}.")
    axes = grids.read_grid(f"seed={seeds}" if isinstance(seeds, str) else {"seed": seeds}, "seeds")
    if len(axes) > 1 or not all(type(seed) is int and 0 <= seed < 2**31 for seed in axes["seed"]):
        raise UsageError(f"seeds must be whole numbers from 0 to {2**31 - 1:,}, not {seeds!r}.")
    return axes["seed"]


def _size(contest: Contest) -> int:
    tuning = grids.size(contest.choices | contest.tuning) if contest.tuning else 0
    return tuning + (grids.size(contest.final) if contest.final else 0)
