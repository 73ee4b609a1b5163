"""Sorts trials into groups that one compiled program can run, and runs them side by side."""

import gc
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import hub_name
from fedjax_sim.core.task import Model
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.trials import Trials, most_trials
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.sweeps import Trial
from fedjax_sim.runs.evaluation import Scoring
from fedjax_sim.runs.folder.dp_secret import use_folders_secret
from fedjax_sim.runs.folder.resuming import check_data
from fedjax_sim.runs.interrupts import Interrupts
from fedjax_sim.runs.loop import Row, run_rounds
from fedjax_sim.runs.run import Run
from fedjax_sim.runs.settings.build import load_data_of, make_simulation, make_variant
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.sweep.design import Planned, blamed
from fedjax_sim.runs.sweep.grids import FLAG_TYPES
from fedjax_sim.runs.sweep.ranking import AvailableScores

Callback = Callable[[Trial, Row], None]

# The engine compiles none of these in: the host works out the program's arguments from them.
_ON_HOST = frozenset(("seed", "out", "init_from", "finetune_lr", "dp_epsilon", "lr_decay")).union(
    ("lr_schedule", "warmup_rounds", "server_lr_schedule", "server_warmup_rounds", "dp_seed")
)


@dataclass(eq=False)
class Group:
    """Trials that differ only in numbers which their compiled program takes as arguments."""

    config: RunConfig  # of its first trial, from which the program is built
    scores: AvailableScores
    members: list[Planned]
    digest: str | None = None  # of its program, once a trial has been compared with that
    proven: list[Any] = field(default_factory=list)  # the values of `_doubtful` that it can take
    unread: tuple[str, ...] = ()  # the numbers that its trials vary, and that no hook reads


class Simulations:
    """Builds the groups' simulations. It keeps one data set and one program in memory at a time."""

    def __init__(self) -> None:
        self._loaded: tuple[Any, FederatedData] | None = None
        self._kept: tuple[Group, Simulation] | None = None
        self.notes: dict[str, None] = {}  # the data's, once each

    def of(self, group: Group) -> Simulation:
        """The simulation of which a group's trials are variants."""
        if self._kept is None or self._kept[0] is not group:
            self._kept = None
            gc.collect()  # a simulation's cycles hold its data on the device, and its programs
            self._kept = group, self.build(group.config)
        return self._kept[1]

    def offer(self, group: Group, simulation: Simulation) -> None:
        """Keeps a simulation if none is kept, so that the first to run need not be built again."""
        self._kept = self._kept or (group, simulation)

    def build(self, config: RunConfig) -> Simulation:
        if self._loaded is None or self._loaded[0] != _source(config):
            if self._loaded is not None:
                self._loaded = self._kept = None
                gc.collect()
            self._loaded = _source(config), load_data_of(config)
            self.notes |= dict.fromkeys(self._loaded[1].notes)
        return make_simulation(config, self._loaded[1])


def group_trials(
    trials: Iterable[Planned], simulations: Simulations, *, alone: bool = True
) -> list[Group]:
    """Checks each trial as `train` would, and its folder too. It compiles and writes nothing.

    Groups that use the same data come one after another. Unless this job is `alone`, others may be
    changing the folders, and only their data's fingerprints are checked for now.
    """
    by_data: dict[Any, list[Planned]] = {}
    for planned in trials:
        by_data.setdefault(_source(planned.config), []).append(planned)
    groups: list[Group] = []
    for sharing in by_data.values():
        bases: dict[Group, Simulation] = {}
        for planned in sharing:
            with blamed(planned.trial.arm, planned.trial.varied):
                _check(planned, _place(planned, bases, simulations), alone)
        for group, base in bases.items():
            group.unread = _unread(group.members, base)
        groups += bases
    return groups


def batches(trials: Sequence[Planned], base: Simulation) -> list[list[Planned]]:
    """As few and as even batches as the machine allows, all of one length to share a compilation.

    The last is filled up with repeats of a trial, which stay idle.
    """
    # Trials of one seed draw the same cohorts, which are then laid out and gathered only once.
    ordered = sorted(trials, key=lambda planned: planned.config.seed)
    width = math.ceil(len(ordered) / math.ceil(len(ordered) / most_trials(base)))
    ordered += ordered[-1:] * (-len(ordered) % width)
    return [ordered[first : first + width] for first in range(0, len(ordered), width)]


def run_batch(
    batch: Sequence[Planned],
    pending: Collection[Planned],
    base: Simulation,
    signals: Interrupts,
    callback: Callback | None,
) -> None:
    """Trains a batch's pending trials to their ends, or until a signal comes, and saves them.

    The other trials keep their places, so that a resumed batch rounds as the unbroken one does.
    """
    variants = [make_variant(planned.config, base) for planned in batch]
    runs = [
        _run(planned, variant) if planned in pending and batch.index(planned) == place else None
        for place, (planned, variant) in enumerate(zip(batch, variants, strict=True))
    ]

    def report(place: int, row: Row) -> None:
        if callback and hosts.is_writer():
            callback(batch[place].trial, row)

    with ExitStack() as stack:
        for run in filter(None, runs):
            stack.enter_context(run)
        for place, (planned, variant) in enumerate(zip(batch, variants, strict=True)):
            if runs[place] is None:  # an idle trial's cohorts shape the round too
                use_folders_secret(planned.trial.folder, variant, writes=False)
        trials = stack.enter_context(closing(Trials(variants, watched=callback is not None)))
        run_rounds(runs, trials.advance, signals.wants_stop, report)


def _place(
    planned: Planned, bases: dict[Group, Simulation], simulations: Simulations
) -> Simulation:
    """Adds a trial to one of these groups, or starts a new one, and gives its simulation."""
    config, doubtful, own = planned.config, _doubtful(planned.config), None
    for group, base in reversed(bases.items()):
        fixed = _fixed(group.config, base)
        if _fixed(config, base, hoped=True) != fixed:
            continue
        with suppress(UsageError):  # another program; if it is a mistake, it recurs below
            variant = make_variant(config, base)
            if _fixed(config, variant) != fixed:
                continue
            if doubtful not in group.proven:
                own, group.digest = own or variant.digest(), group.digest or base.digest()
                if own != group.digest:
                    continue
                group.proven.append(doubtful)
            group.members.append(planned)
            return variant
    simulation = simulations.build(config)
    scores = AvailableScores.of(config.options, simulation)
    group = Group(config, scores, [planned], own, [doubtful])
    bases[group] = simulation
    simulations.offer(group, simulation)
    return simulation


def _unread(members: Sequence[Planned], base: Simulation) -> tuple[str, ...]:
    """The traced numbers in which the trials of one program differ to no effect on that program."""
    first, *others = (planned.trial.settings for planned in members)
    varied = [name for name in first if any(one.get(name) != first[name] for one in others)]
    labels = {name: name if name in base.traced else name.rpartition(".")[2] for name in varied}
    traced = {name: label for name, label in labels.items() if label in base.traced}
    return tuple(name for name, label in traced.items() if label not in base.engine.hparams_read)


def _source(config: RunConfig) -> Any:
    """Equal for settings that describe the same data."""
    return config.data, id(config.own_data), hub_name(config.model)  # which brings its tokenizer


def _run(planned: Planned, simulation: Simulation) -> Run:
    return Run(simulation, planned.config.options, planned.config.settings())


def _check(planned: Planned, simulation: Simulation, alone: bool) -> None:
    if alone:
        _run(planned, simulation)
        return
    Scoring(planned.config.options, simulation)
    if (planned.trial.folder / files.CONFIG).is_file():
        check_data(RunFolder(planned.trial.folder), simulation.data.fingerprint)


def _doubtful(config: RunConfig) -> Any:
    """The numbers that the algorithm is given as arguments, and may have built in all the same.

    Tracing tells, and takes a moment for each value. The catalog's methods are spared it for their
    hyperparameters and the two rates, which they read only as arguments. An object's hooks are the
    same for all its hyperparameters.
    """
    if isinstance(config.algorithm, str) and ":" not in config.algorithm:
        return replace(config.training, client_lr=1, server_lr=1)
    return config.training, None if isinstance(config.algorithm, Algorithm) else config.hparams


def _fixed(config: RunConfig, simulation: Simulation, *, hoped: bool = False) -> dict[str, Any]:
    """The settings, but for the numbers that `simulation` takes as arguments.

    A hyperparameter counts as taken if it has arrived unchanged under its own name. With `hoped`,
    the simulation is another trial's, and the name alone counts.
    """
    traced, fixed = simulation.traced, {}
    for name, value in config.values().items():
        taken = FLAG_TYPES[name] is float and name in traced and value is not None
        if not (taken or name in _ON_HOST):
            fixed[name] = value
    if simulation.task.frozen:  # which may come from there
        source = config.options.init_from
        fixed["init_from"] = id(source) if isinstance(source, Model) else source
    for name, value in (fixed.pop("hparams") or {}).items():
        # Its owner may be named where it need not be, as in fedprox.mu.
        label = name if name in traced else name.rpartition(".")[2]
        arrived = simulation.algorithm.hparams.get(label)
        if arrived is None or value is None or not (hoped or arrived == value):
            fixed[f"hparams.{name}"] = value
    return fixed
