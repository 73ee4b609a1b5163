"""Run: a Simulation with its folder. It evaluates, saves and resumes what the run loop runs."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import jax

from fedjax_sim.core import trees
from fedjax_sim.core.errors import DivergedError, UsageError, check_kind
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.backend.jax_settings import configure_jax
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.trials import Trials
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.writer import TRAINING, check_metric_names
from fedjax_sim.runs import constant_guess, interrupts
from fedjax_sim.runs.evaluation import Scoring
from fedjax_sim.runs.folder import resuming
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.code import check_code, describe_code, without_state
from fedjax_sim.runs.folder.description import describe, hparams_after
from fedjax_sim.runs.folder.disk_space import check_space
from fedjax_sim.runs.folder.dp_secret import use_folders_secret
from fedjax_sim.runs.folder.initial_model import initial_model
from fedjax_sim.runs.folder.progress import Progress
from fedjax_sim.runs.folder.saving import Saver, locked, new_folder, write_report
from fedjax_sim.runs.loop import Row, run_rounds
from fedjax_sim.runs.settings.options import RunOptions

Callback = Callable[[Row], None]


class Run:
    """One run, from a Simulation to a finished folder. `execute` shows how to step it.

    Making one writes nothing, and refuses a folder that holds another run. Entering it takes the
    folder. With several processes, all make the same calls.

    Args:
        simulation: What is run.
        options: For how long, and what is evaluated and saved.
        settings: How the folder describes both, as from `RunConfig.settings`.

    Attributes:
        folder: The run folder. Without the option `out`, it is chosen when the run is entered.
        status: "finished", "diverged" or "stopped" once the run has ended, else None. It is set
            from the start where the folder has the answer already.
        delegate_report: Is given the finished folder, and may write its report. If it does not,
            the run does.
    """

    def __init__(
        self, simulation: Simulation, options: RunOptions, settings: Mapping[str, Any]
    ) -> None:
        configure_jax()
        check_metric_names(simulation.task.metrics)
        self.simulation, self.options, self._settings = simulation, options, settings
        self.status: str | None = None
        self.delegate_report: Callable[[Path], object] = lambda folder: None
        self._progress, self._resumes = Progress(), False
        self._saver: Saver | None = None  # only the writer has one
        self._state: State | None = None
        self._held = ExitStack()
        self._last_scored: dict[str, constant_guess.Scored] = {}
        self._owes_report = options.report and hosts.is_writer()
        out = earlier = None
        with hosts.refusing_together():
            if options.out is not None:
                out = self.folder = Path(options.out).expanduser()
                earlier = resuming.find_run(out)
            self._scoring = Scoring(options, simulation)
            self._initial = initial_model(options.init_from, simulation, out)
        self._description = describe(settings, simulation, self._initial)
        self._code = describe_code(settings, simulation)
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

    @property
    def state(self) -> State:
        """The fresh or resumed state once the run is entered, and then the last one recorded."""
        if self._state is None:
            writes = hosts.is_writer() and self.status is None
            if self._resumes or self.status is not None:
                self._state = self._checkpoints.restore(self.round, self.simulation, writes=writes)
            else:
                rows = self._checkpoints.rows if writes else None
                self._state = self.simulation.init(self._initial, folder=rows)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    @property
    def round(self) -> int:
        """The rounds completed."""
        return self._progress.round

    @property
    def done(self) -> bool:
        """Whether no round is left to run."""
        return self.status is not None or self.round >= self.options.rounds

    def execute(self, callback: Callback | None = None) -> dict[str, Any]:
        """Runs the rounds that are left, and returns the summary."""
        check_kind("callback", callback, Callable | None, "a function of a round's row")
        if self.status == "diverged":
            raise DivergedError(f"Training diverged in round {self.round + 1}.", self.round + 1)

        def report(place: int, row: Row) -> None:
            if callback and self._saver:
                callback(row)

        with (
            interrupts.deferred() as signals,
            self,
            closing(Trials([self.simulation], watched=callback is not None)) as trials,
        ):
            if diverged := run_rounds([self], trials.advance, signals.wants_stop, report):
                raise diverged[0]
            return self._summary

    def horizon(self, round: int) -> int:
        """The rounds from `round` completed ones to the next evaluation, checkpoint or the end."""
        periods = (self.options.eval_every, self.options.checkpoint_every)
        return min([self.options.rounds - round, *(one - round % one for one in periods if one)])

    def record(self, state: State | None, metrics: Metrics, seconds: float) -> dict[str, Any]:
        """Logs a round that took so long, and gives its row. With its state, it may also save."""
        progress, row = self._progress, dict(metrics.items())
        progress.round += 1
        progress.seconds["train_seconds"] += seconds
        progress.count(row)
        # A pooled algorithm's one client is none of the data's.
        if self._saver and not self.simulation.algorithm.pooled:
            self._saver.writer.add_clients(progress.round, TRAINING, metrics.by_client)
        if state is not None:
            self.state = state
        return self._close_round(row, has_state=state is not None)

    def flush(self) -> None:
        """Writes the rows so far, which otherwise wait for some seconds or for a checkpoint."""
        if self._saver:
            self._saver.writer.flush()

    def finish(self, status: str) -> dict[str, Any]:
        """Saves, and returns the summary. A run that has ended already keeps its status."""
        if self.status is None:
            self._summary = self._summarize(status)
            if self._saver:
                self._write_code()
                self._saver.finish(self.state, self._settled(), self._summary)
            self.status = status
        if self.status == "finished" and self._owes_report:
            self._owes_report = False
            self.delegate_report(self.folder)
            write_report(self.folder)
        return self._summary

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    def _take_stock(self, earlier: RunFolder | None) -> None:
        """Refuses another run, and finds out where this one stands."""
        if earlier is None:
            return
        resuming.check_files(earlier.folder)
        self._description["defaults"] = dict(earlier.defaults)
        resuming.check_settings(earlier, self._description["settings"])
        resuming.check_simulation(earlier, self._description)
        if resuming.has_ended(earlier, self.options.rounds):
            if (last := earlier.summary["rounds"]) in self._checkpoints.rounds():
                resuming.check_schedules(earlier, self._checkpoints.progress(last), self.simulation)
            self.status, self._progress = earlier.status, Progress(last)
            self._summary = earlier.summary | {"out": str(self.folder)}
        elif progress := resuming.last_progress(earlier, self.options.rounds):
            resuming.check_schedules(earlier, progress, self.simulation)
            self._progress, self._resumes = progress, True
        check_code(earlier.folder, self._code, "Choose another out, or undo the change.")

    def _take_folder(self, held: ExitStack) -> None:
        options, simulation, writes = self.options, self.simulation, hosts.is_writer()
        self._compiled = simulation.compile_seconds
        if options.out is None:
            with hosts.refusing_together():
                name = new_folder(self._settings["dataset"]) if writes else ""
            self.folder = Path(hosts.from_writer(name))
        with hosts.refusing_together():
            if writes:
                if not self._resumes:  # now, so that a refusal leaves no folder behind
                    check_space(options, simulation, self.state, self.folder)
                held.enter_context(locked(self.folder))
        with hosts.refusing_together():
            # Until the lock was taken, another process could have changed the folder.
            self._take_stock(resuming.find_run(self.folder))
            if self._resumes or self.status:
                self._state = None
            if self._resumes and not self.status:
                self._scoring.diagnostics.restore(self._progress.class_accuracy)
                state = self.state
                if writes:
                    check_space(options, simulation, state, self.folder)
        standing = f"{self.status} {self.round}"
        if hosts.anyone(hosts.from_writer(standing) != standing):
            raise UsageError(f"All processes must see the same {self.folder}, and they do not.")
        use_folders_secret(self.folder, simulation, writes=not self.status)
        self._description["resolved"]["secret_noise"] = simulation.has_secret_noise
        with hosts.refusing_together():
            if writes and not self.status:
                saver = Saver(self.folder, options, simulation, self._description, self._resumes)
                self._saver = held.enter_context(closing(saver))
                self._write_code()
                if self._initial is not None:
                    saver.keep_initial(self._initial)
                saver.prune(self.state, self._progress)
        if options.rounds == 0 and not (self._resumes or self.status):
            self._close_round({"round": 0})

    def _write_code(self) -> None:
        if self._code is not None:
            code = without_state(self._code, self.simulation)
            with files.writing(self.folder):
                files.write_json(self.folder / files.CODE, code)

    def _close_round(self, row: dict[str, Any], *, has_state: bool = True) -> dict[str, Any]:
        options, progress, saver = self.options, self._progress, self._saver
        due = options.eval_every and progress.round % options.eval_every == 0
        progress.scores = self._evaluate() if due or progress.round == options.rounds else {}
        row |= progress.scores
        if saver:
            saver.writer.end_round(row)
            best = progress.best_round == progress.round
            if has_state and (best or saver.is_due(progress.round)):
                saver.checkpoint(self.state, self._settled())
        return row

    def _evaluate(self) -> dict[str, Any]:
        simulation, progress, key = self.simulation, self._progress, self.options.keep_best
        started = time.perf_counter() - simulation.compile_seconds
        scores, by_client, by_example = self._scoring(self.state)
        if progress.round == self.options.rounds:
            self._last_scored = by_example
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

    def _against_constant_guess(self) -> dict[str, Any]:
        # A run that was killed after its last checkpoint ends without another round.
        scored = self._last_scored or self._scoring(self.state).by_example
        return constant_guess.compare(self.simulation, scored)

    def _summarize(self, status: str) -> dict[str, Any]:
        simulation, key = self.simulation, self.options.keep_best
        costs = simulation.costs() if status == "finished" else {}
        guess = self._against_constant_guess() if status == "finished" else {}
        num_params = trees.size(jax.eval_shape(simulation.task.init, jax.random.key(0)).params)
        frozen = trees.size(simulation.task.frozen)
        progress, positive = self._settled(), self._description["resolved"]["positive_label"]
        best = {"best_round": progress.best_round, f"best_{key}": progress.best_score}
        if costs.get("client_bytes_up") and progress.round and not progress.totals["bytes_up"]:
            logging.getLogger(__name__).warning(
                "No update arrived in any round: every client dropped out, went offline, missed "
                "the deadline or had no active neighbour."
            )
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
                **({"num_frozen_params": frozen} if frozen else {}),
                **({"positive_label": positive} if positive is not None else {}),
                **progress.scores,
                **guess,
                **(best if key else {}),
                **progress.totals,
                **costs,
                **progress.seconds,
                "out": str(self.folder),
            }
        )
