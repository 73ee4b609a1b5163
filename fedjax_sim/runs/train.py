"""The run loop: trains, evaluates, saves and resumes."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedjax_sim.core import trees
from fedjax_sim.core.errors import DivergedError, UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import Metrics, State
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.writer import TRAINING
from fedjax_sim.runs import interrupts
from fedjax_sim.runs.evaluation import Scoring
from fedjax_sim.runs.folder import resuming
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.description import describe, hparams_after
from fedjax_sim.runs.folder.disk_space import check_space
from fedjax_sim.runs.folder.progress import Progress
from fedjax_sim.runs.folder.saving import Saver, locked, new_folder, write_report
from fedjax_sim.runs.settings.build import make_simulation
from fedjax_sim.runs.settings.config import RunConfig, declared
from fedjax_sim.runs.settings.processes import connect

Callback = Callable[[Mapping[str, Any]], None]


def train(*, callback: Callback | None = None, **settings: Any) -> dict[str, Any]:
    """Does what `fedjax-sim train` does, and returns the content of its summary.json.

    The same call again resumes the run in `out`, and one with more `rounds` extends it.

    Args:
        callback: Is called with each round's row of rounds.csv, in the process that writes. An
            exception from it stops the run, which is saved first.
        settings: The flags, by name. `data` may also be a FederatedData, `model` anything that
            `make_task` takes, and `algorithm` an Algorithm.

    Raises:
        UsageError: A setting or the data is wrong, or `out` holds another run, and nothing has
            been written. Or the disk is full, and the last checkpoint is intact.
        DivergedError: The run folder holds the rounds before the one that diverged.
    """
    data = take_data(settings)
    return Run(RunConfig.from_settings(settings), data).execute(callback)


def take_data(settings: dict[str, Any]) -> FederatedData | None:
    """Takes `data` out of the settings if it is a FederatedData, and not a path."""
    if not isinstance(settings.get("data"), FederatedData):
        return None
    arranging = {one.name for one in declared(DataConfig)} - {"dataset", "task", "data_seed"}
    data = settings.pop("data")
    if idle := sorted(name for name in arranging if settings.get(name) is not None):
        raise UsageError(
            f"{', '.join(idle)} cannot change data that is already a FederatedData. Give such "
            "settings to load_data or rearrange."
        )
    settings.setdefault("dataset", "custom")
    return data


class Run:
    """One run, from checked settings to a finished folder. `execute` shows how to step it.

    Making one writes nothing, and refuses a folder that holds another run. Entering it takes the
    folder. With several processes, all make the same calls.

    Attributes:
        folder: The run folder. Without the setting `out`, it is chosen when the run is entered.
        status: "finished", "diverged" or "stopped" once the run has ended, else None. It is set
            from the start where the folder has the answer already.
    """

    def __init__(
        self,
        config: RunConfig,
        data: FederatedData | None = None,
        simulation: Simulation | None = None,
    ) -> None:
        connect(config.hosts)
        self.status: str | None = None
        earlier = None
        if config.out is not None:
            self.folder = Path(config.out).expanduser()
            with hosts.refusing_together():
                if earlier := resuming.find_run(self.folder):
                    resuming.check_settings(earlier, config)
        self.config = settled = config
        if earlier and not config.chunk_size:
            # Another width would round differently.
            settled = replace(
                config, chunk_size=earlier.config.get("resolved", {}).get("chunk_size", 0)
            )
        with hosts.refusing_together():  # one host may lack the data
            self.simulation = simulation or make_simulation(settled, data)
            self._scoring = Scoring(config, self.simulation)
        self._description = describe(config, self.simulation, settled.chunk_size)
        self._progress, self._resumes = Progress(), False
        self._saver: Saver | None = None  # only the writer has one
        self._held = ExitStack()
        self._owes_report = config.report and hosts.is_writer()
        with hosts.refusing_together():
            resuming.check_processes(self._description)
            self._take_stock(earlier)

    def __enter__(self) -> "Run":
        with ExitStack() as held:
            if self.status is None:
                self._take_folder(held)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._held:
            # An error may have cut a round short, and half a round must not become a checkpoint.
            if error is None:
                self.finish("stopped")
            elif isinstance(error, UsageError) and isinstance(error.__cause__, OSError):
                advice = "Once that is mended, the same command goes on from the last checkpoint."
                raise UsageError(f"{error} {advice}") from error

    @cached_property
    def state(self) -> State:
        """The fresh or resumed state once the run is entered, and then the last one recorded."""
        writes = hosts.is_writer() and self.status is None
        if self._resumes or self.status is not None:
            return self._checkpoints.restore(self.round, self.simulation, writes=writes)
        return self.simulation.init(self._checkpoints.rows if writes else None)

    @property
    def round(self) -> int:
        """The rounds completed."""
        return self._progress.round

    @property
    def done(self) -> bool:
        """Whether no round is left to run."""
        return self.status is not None or self.round >= self.config.rounds

    def execute(self, callback: Callback | None = None) -> dict[str, Any]:
        """Runs the rounds that are left, and returns the summary."""
        simulation = self.simulation
        if self.status == "diverged":
            raise DivergedError(f"Training diverged in round {self.round + 1}.", self.round + 1)
        with interrupts.deferred() as signals, self:
            while not (self.done or signals.wants_stop()):
                started = time.perf_counter() - simulation.compile_seconds
                try:
                    state, metrics = simulation.step(self.state)
                except DivergedError:
                    self.finish("diverged")
                    raise
                seconds = time.perf_counter() - simulation.compile_seconds - started
                row = self.record(state, metrics, seconds)
                try:
                    if callback and self._saver:
                        callback(row)
                except BaseException:
                    self.finish("stopped")
                    raise
            return self.finish("finished" if self.done else "stopped")

    def record(self, state: State, metrics: Metrics, seconds: float) -> dict[str, Any]:
        """Logs a round that took so long, evaluates and saves if that is due, and gives its row."""
        progress, row = self._progress, dict(metrics._overall)
        self.state, progress.round = state, state.round
        progress.seconds["train_seconds"] += seconds
        progress.count(row)
        # A pooled algorithm's one client is none of the data's.
        if self._saver and not self.simulation.algorithm.pooled:
            self._saver.writer.add_clients(state.round, TRAINING, metrics.by_client)
        return self._close_round(row)

    def finish(self, status: str) -> dict[str, Any]:
        """Saves, and returns the summary. A run that has ended already keeps its status."""
        if self.status is None:
            self._summary = self._summarize(status)
            if self._saver:
                self._saver.finish(self.state, self._settled(), self._summary)
            self.status = status
        if self.status == "finished" and self._owes_report:
            self._owes_report = False
            write_report(self.folder)
        return self._summary

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    def _take_stock(self, earlier: RunFolder | None) -> None:
        """Refuses another run, and finds out where this one stands."""
        if earlier is None:
            return
        resuming.check_simulation(earlier, self._description)
        if resuming.has_ended(earlier, self.config.rounds):
            if (last := earlier.summary["rounds"]) in self._checkpoints.rounds():
                resuming.check_schedules(earlier, self._checkpoints.progress(last), self.simulation)
            self.status, self._progress = earlier.status, Progress(last)
            self._summary = earlier.summary | {"out": str(self.folder)}
        elif progress := resuming.last_progress(earlier, self.config.rounds):
            resuming.check_schedules(earlier, progress, self.simulation)
            self._progress, self._resumes = progress, True

    def _take_folder(self, held: ExitStack) -> None:
        config, simulation, writes = self.config, self.simulation, hosts.is_writer()
        self._compiled = simulation.compile_seconds
        if config.out is None:
            with hosts.refusing_together():
                name = new_folder(config) if writes else ""
            self.folder = Path(hosts.from_writer(name))
        with hosts.refusing_together():
            if writes:
                if not self._resumes:  # now, so that a refusal leaves no folder behind
                    check_space(config, simulation, self.state, self.folder)
                held.enter_context(locked(self.folder))
        with hosts.refusing_together():
            # Until the lock was taken, another process could have changed the folder.
            if earlier := resuming.find_run(self.folder):
                resuming.check_settings(earlier, config)
                self._take_stock(earlier)
            if self._resumes or self.status:
                vars(self).pop("state", None)
            if self._resumes and not self.status:
                self._scoring.diagnostics.restore(self._progress.class_accuracy)
                state = self.state
                if writes:
                    check_space(config, simulation, state, self.folder)
        standing = f"{self.status} {self.round}"
        if hosts.anyone(hosts.from_writer(standing) != standing):
            raise UsageError(f"All processes must see the same {self.folder}, and they do not.")
        with hosts.refusing_together():
            if writes and not self.status:
                saver = Saver(self.folder, config, simulation, self._description, self._resumes)
                self._saver = held.enter_context(closing(saver))
                saver.prune(self.state, self._progress)
        if config.rounds == 0 and not (self._resumes or self.status):
            self._close_round({"round": 0})

    def _close_round(self, row: dict[str, Any]) -> dict[str, Any]:
        config, progress, saver = self.config, self._progress, self._saver
        due = config.eval_every and progress.round % config.eval_every == 0
        progress.scores = self._evaluate() if due or progress.round == config.rounds else {}
        row |= progress.scores
        if saver:
            saver.writer.end_round(row)
            if progress.best_round == progress.round or saver.is_due(progress.round):
                saver.checkpoint(self.state, self._settled())
        return row

    def _evaluate(self) -> dict[str, Any]:
        simulation, progress, key = self.simulation, self._progress, self.config.keep_best
        started = time.perf_counter() - simulation.compile_seconds
        scores, by_client = self._scoring(self.state)
        seconds = time.perf_counter() - simulation.compile_seconds - started
        progress.seconds["eval_seconds"] += seconds
        if self._saver:
            for phase, table in by_client.items():
                self._saver.writer.add_clients(progress.round, phase, table)
        if key and self._scoring.beats(scores[key], progress.best_score):
            progress.best_round, progress.best_score = progress.round, scores[key]
        return scores

    def _settled(self) -> Progress:
        """The progress, with what is too costly to bring up to date in every round."""
        progress, compiled = self._progress, self.simulation.compile_seconds
        progress.seconds["compile_seconds"] += compiled - self._compiled
        self._compiled = compiled
        progress.class_accuracy = self._scoring.diagnostics.saved()
        progress.hparams = hparams_after(progress.round, self.simulation)
        return progress

    def _summarize(self, status: str) -> dict[str, Any]:
        simulation, key = self.simulation, self.config.keep_best
        costs = simulation.costs() if status == "finished" else {}
        num_params = trees.size(simulation.model(self.state).params)
        progress = self._settled()
        best = {"best_round": progress.best_round, f"best_{key}": progress.best_score}
        if guarantee := simulation.algorithm.guarantee:
            costs = {
                "epsilon": progress.totals.get("epsilon", 0.0),
                "dp_delta": guarantee.delta,
            } | costs
        return files.strict(
            {
                "status": status,
                "rounds": progress.round,
                "num_clients": simulation.data.num_clients,
                "num_examples": simulation.data.num_examples,
                "num_params": num_params,
                **progress.scores,
                **(best if key else {}),
                **progress.totals,
                **costs,
                **progress.seconds,
                "out": str(self.folder),
            }
        )
