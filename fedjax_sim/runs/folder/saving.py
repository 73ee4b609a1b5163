"""The writing process's side of a run: its hold on the folder, and what it saves there when."""

import itertools
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import jax

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.records import files
from fedjax_sim.records.writer import RunWriter, write_arrays
from fedjax_sim.runs.adapter import has_adapter, remove_adapter, write_adapter
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.description import preprocessing_of
from fedjax_sim.runs.folder.progress import Progress
from fedjax_sim.runs.model_files import arrays_of
from fedjax_sim.runs.settings.options import RunOptions

# Unless checkpoint_every is set, a checkpoint is due after so many seconds, or after so many times
# the duration of the last one, whichever is longer.
_SECONDS = 60
_TIMES = 20

_RUNS = Path("runs")

_log = logging.getLogger(__name__)


def new_folder(dataset: str) -> str:
    """Makes a folder for a run that has no `out`. Runs that start together get one each."""
    stem = f"{dataset.replace(':', '-')}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    with files.writing(_RUNS):
        _RUNS.mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (folder := _RUNS / next(names)).mkdir()
                return str(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder this process's alone. The system frees it when the process dies."""
    lock = filelock.FileLock(folder / files.LOCK, thread_local=False)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(
                f"Another run is writing to {folder}. Wait for it, or choose another out."
            ) from None
    try:
        yield
    finally:
        lock.release()


class Saver:
    """Writes a run's rows, checkpoints and results into a folder that is `locked`.

    Making one takes the folder back to its last checkpoint if the run `resumes`, else to nothing.
    """

    def __init__(
        self,
        folder: Path,
        options: RunOptions,
        simulation: Simulation,
        description: Mapping[str, Any],
        resumes: bool,
    ) -> None:
        self._options, self._simulation = options, simulation
        self._checkpoints, data = Checkpoints(folder), simulation.data
        self._saved = self._checkpoints.rounds()[-1] if resumes else -1
        self._due = time.monotonic() + _SECONDS
        self.writer = RunWriter(
            folder,
            description,
            data.client_ids,
            data.groups,
            simulation.task.metrics,
            last_kept=self._saved,
            tensorboard=options.tensorboard,
        )
        remove_adapter(folder / files.ADAPTER)  # like params.npz, it is the final model's
        self.writer.write_preprocessing(preprocessing_of(simulation).to_dict())
        if resumes:
            self.writer.flush()  # so that the rows which were kept have checksums again

    def keep_initial(self, model: Model) -> None:
        """Saves the model that the run started from, which clients hold until they first train."""
        path = self.writer.folder / files.INITIAL_PARAMS
        if self._saved < 0 or not path.exists():
            with files.writing(self.writer.folder):
                write_arrays(path, arrays_of(model))

    def is_due(self, round: int) -> bool:
        every = self._options.checkpoint_every
        if every is None:
            return time.monotonic() >= self._due
        return every > 0 and round % every == 0

    def checkpoint(self, state: State, progress: Progress) -> None:
        if state.round == self._saved:
            return
        started = time.monotonic()
        self.writer.flush()  # first, so that no checkpoint is ahead of the rows
        self._checkpoints.save(self._simulation, state, progress)
        self._saved = state.round
        self.prune(state, progress)
        now = time.monotonic()
        self._due = now + max(_SECONDS, _TIMES * (now - started))

    def prune(self, state: State, progress: Progress) -> None:
        self._checkpoints.prune(self._options.keep_checkpoints, progress.best_round, state)

    def finish(self, state: State, progress: Progress, summary: dict[str, Any]) -> None:
        """Saves the state and the models that the server holds, and last of all the summary."""
        simulation = self._simulation
        self.checkpoint(state, progress)
        if simulation.shared_arrays != "none":
            model = simulation.model(state)
            self.writer.write_params(arrays_of(model))
            if simulation.shared_arrays == "all" and has_adapter(simulation.task):
                write_adapter(self.writer.folder / files.ADAPTER, simulation.task, model)
        # A model that is made from a client's own state never reaches the server.
        personal = simulation.algorithm.client_model is not None
        if personal and not jax.tree.leaves(simulation.client_state(state, 0)):
            clients = range(simulation.data.num_clients)
            self.writer.write_client_params(arrays_of(simulation.model(state, i)) for i in clients)
        self.writer.write_summary(summary)

    def close(self) -> None:
        self.writer.close()


def write_report(folder: Path) -> None:
    """Writes report.html unless it is there. The run's results are safe whatever happens here."""
    if (folder / files.REPORT).exists():
        return
    try:
        from fedjax_sim.report.report import Report  # brings matplotlib

        Report(folder).write(folder / files.REPORT)
    except Exception as error:
        _log.warning(f"The run is saved, but its {files.REPORT} could not be written: {error}")
