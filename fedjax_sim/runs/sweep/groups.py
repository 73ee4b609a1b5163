"""Sorts trials into those that one compiled program can run, and runs them side by side."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedjax_sim.core.errors import DivergedError, UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load, with_defaults
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.outline import outline
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.sweeps import Trial
from fedjax_sim.runs.evaluation import Scoring
from fedjax_sim.runs.folder.resuming import check_data
from fedjax_sim.runs.interrupts import Interrupts
from fedjax_sim.runs.settings.build import make_simulation, make_variant
from fedjax_sim.runs.settings.config import RunConfig, declared
from fedjax_sim.runs.sweep.design import Planned, blamed
from fedjax_sim.runs.sweep.grids import FLAG_TYPES
from fedjax_sim.runs.sweep.ranking import Offer
from fedjax_sim.runs.train import Run

Callback = Callable[[Trial, Mapping[str, Any]], None]

# The engine compiles none of these in: the host works out the program's arguments from them.
_ON_HOST = ("seed", "out", "lr_decay", "finetune_lr", "dp_epsilon")


@dataclass(eq=False)
class Family:
    """Trials that differ only in numbers which their compiled program takes as arguments."""

    config: RunConfig  # of its first trial, from which the program is built
    offer: Offer
    members: list[Planned]
    outline: str | None = None  # of its program, once a trial has been held against that
    proven: list[Any] = field(default_factory=list)  # the values of `_doubtful` that it can take


class Workshop:
    """Builds families' simulations. It holds one data set and one program at a time.

    Args:
        data: The user's own data for every trial, in place of what the settings describe.
    """

    def __init__(self, data: FederatedData | None) -> None:
        self._given = data
        self._loaded: tuple[DataConfig, FederatedData] | None = None
        self._built: tuple[Family, Simulation] | None = None
        self.notes: dict[str, None] = {}  # the data's, once each

    def sort(self, trials: Iterable[Planned], *, alone: bool = True) -> list[Family]:
        """Checks each trial as `train` would, and its folder too. It compiles and writes nothing.

        Families that use the same data come one after another. Unless this job is `alone`, others
        may be changing the folders, and only their data's fingerprints are checked for now.
        """
        by_data: dict[DataConfig, list[Planned]] = {}
        for planned in trials:
            by_data.setdefault(planned.config.data, []).append(planned)
        families: list[Family] = []
        for sharing in by_data.values():
            bases: dict[Family, Simulation] = {}
            for planned in sharing:
                with blamed(planned.trial.arm, planned.trial.varied):
                    _check(planned, self._place(planned, bases), alone)
            families += bases
        return families

    def base(self, family: Family) -> Simulation:
        if self._built is None or self._built[0] is not family:
            self._built = None
            gc.collect()  # a simulation's cycles hold its data on the device, and its programs
            self._built = family, self._simulation(family.config)
        return self._built[1]

    def _place(self, planned: Planned, bases: dict[Family, Simulation]) -> Simulation:
        """Adds a trial to one of these families, or founds one, and gives its simulation."""
        config, doubtful, own = planned.config, _doubtful(planned.config), None
        for family, base in reversed(bases.items()):
            fixed = _fixed(family.config, base)
            if _fixed(config, base, hoped=True) != fixed:
                continue
            with suppress(UsageError):  # another program; if it is a mistake, it recurs below
                variant = make_variant(config, base)
                if _fixed(config, variant) != fixed:
                    continue
                if doubtful not in family.proven:
                    own, family.outline = own or _outline(variant), family.outline or _outline(base)
                    if own != family.outline:
                        continue
                    family.proven.append(doubtful)
                family.members.append(planned)
                return variant
        simulation = self._simulation(config)
        family = Family(config, Offer.of(config, simulation), [planned], own, [doubtful])
        bases[family] = simulation
        self._built = self._built or (family, simulation)  # the first to run need not be rebuilt
        return simulation

    def _simulation(self, config: RunConfig) -> Simulation:
        if self._given is not None:
            return make_simulation(config, self._given)
        if self._loaded is None or self._loaded[0] != config.data:
            if self._loaded is not None:
                self._loaded = self._built = None
                gc.collect()
            self._loaded = config.data, load(config.data)
            self.notes |= dict.fromkeys(self._loaded[1].notes)
        # Data that is handed in counts as a user's own, which has no data set's kind of task.
        described = replace(config.data, task=with_defaults(config.data).task)
        return make_simulation(replace(config, data=described), self._loaded[1])


def batches(trials: Sequence[Planned], base: Simulation) -> list[Sequence[Planned]]:
    """As few and as even batches as the machine's width allows. The first is the widest."""
    # Trials of one seed draw the same cohorts, which are then laid out and gathered only once.
    trials = sorted(trials, key=lambda planned: planned.config.seed)
    count = math.ceil(len(trials) / trials.width(base))
    width = math.ceil(len(trials) / count)
    return [trials[first : first + width] for first in range(0, len(trials), width)]


def run_batch(
    trials: Sequence[Planned],
    base: Simulation,
    width: int,
    signals: Interrupts,
    callback: Callback | None,
) -> None:
    """Trains the trials to their ends, or until a signal comes. Either way, all are saved.

    Idle lanes fill the batch up to `width`, so that a family's last batch compiles nothing new.
    """
    runs = [Run(one.config, simulation=make_variant(one.config, base)) for one in trials]
    idle, writes = width - len(runs), hosts.is_writer()
    stepper = trials.Together([run.simulation for run in runs + runs[:1] * idle])
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(run)
        while True:
            for run in runs:
                if run.done:
                    run.finish("finished")
            active = sum(not run.done for run in runs)
            if not active or signals.wants_stop():
                return
            started = time.perf_counter() - base.compile_seconds
            outcomes = stepper.step([None if r.done else r.state for r in runs] + [None] * idle)
            share = (time.perf_counter() - base.compile_seconds - started) / active
            rows = []
            for planned, run, outcome in zip(trials, runs, outcomes, strict=False):
                if isinstance(outcome, DivergedError):
                    run.finish("diverged")
                elif outcome is not None:
                    rows.append((planned.trial, run.record(*outcome, share)))
            try:
                if callback and writes:
                    for trial, row in rows:
                        callback(trial, row)
            except BaseException:
                for run in runs:  # the round is whole, so it can be saved
                    run.finish("finished" if run.done else "stopped")
                raise


def _check(planned: Planned, simulation: Simulation, alone: bool) -> None:
    if alone:
        Run(planned.config, simulation=simulation)
        return
    Scoring(planned.config, simulation)
    if (planned.trial.folder / files.CONFIG).is_file():
        check_data(RunFolder(planned.trial.folder), simulation.data.fingerprint)


def _doubtful(config: RunConfig) -> Any:
    """The numbers that the algorithm is given as arguments, and may have built in all the same.

    Tracing tells, and takes a moment for each value. The catalog's methods are spared it for their
    hyperparameters and the two rates, which they read only as arguments.
    """
    if isinstance(config.algorithm, str) and ":" not in config.algorithm:
        return replace(config.training, client_lr=1, server_lr=1)
    return config.training, config.hparams


def _outline(simulation: Simulation) -> str:
    return outline(simulation._program, simulation.clients_per_round)


def _fixed(config: RunConfig, simulation: Simulation, *, hoped: bool = False) -> dict[str, Any]:
    """The settings, but for the numbers that `simulation` takes as arguments.

    A hyperparameter counts as taken if it has arrived unchanged under its own name. With `hoped`,
    the simulation is another trial's, and the name alone counts.
    """
    traced, fixed = simulation.traced, {}
    groups = [getattr(config, one.name) for one in fields(config) if not one.metadata]
    for group in (config, *groups):
        for name in (one.name for one in declared(type(group))):
            value = getattr(group, name)
            taken = FLAG_TYPES[name] is float and name in traced and value is not None
            if not (taken or name in _ON_HOST):
                fixed[name] = value
    for name, value in (fixed.pop("hparams") or {}).items():
        # Its owner may be named where it need not be, as in fedprox.mu.
        label = name if name in traced else name.rpartition(".")[2]
        arrived = simulation.algorithm.hparams.get(label)
        if arrived is None or value is None or not (hoped or arrived == value):
            fixed[f"hparams.{name}"] = value
    return fixed
