"""A run's checkpoints: one folder for each, named by its round, which is whole or absent."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedjax_sim.core import checksums
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import Correlated
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state import serialization
from fedjax_sim.engine.state.disk_store import delete_other_rows
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import on_disk
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.writer import write_arrays
from fedjax_sim.runs.folder.progress import Progress
from fedjax_sim.runs.model_files import arrays_of, read_model

_PROGRESS = "progress.json"


class Checkpoints:
    """The checkpoints in a run folder."""

    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / files.CHECKPOINTS
        self.rows = run / files.CLIENT_STATE

    def rounds(self) -> list[int]:
        """The rounds that have one, in order."""
        return sorted(int(path.name) for path in self._folder.glob("[0-9]" * 9))

    def path(self, round: int) -> Path:
        return self._folder / f"{round:09}"

    def progress(self, round: int) -> Progress:
        with self._blaming(round):
            checksums.check(self.path(round), [_PROGRESS])
            return Progress.read(self.path(round) / _PROGRESS)

    def restore(self, round: int, simulation: Simulation, *, writes: bool = False) -> State:
        """The state after a round. Unless it `writes`, its later steps leave the folder alone."""
        initial = None
        if RunFolder(self._run).config.get("resolved", {}).get("init_from"):
            initial = read_model(self._run / files.INITIAL_PARAMS, simulation.task)
        fresh = simulation.init(initial, folder=self.rows if writes else None)
        with self._blaming(round):
            checksums.check(self.path(round))
            return serialization.restore(fresh, self.path(round), self.rows, writes=writes)

    def save(self, simulation: Simulation, state: State, progress: Progress) -> None:
        with files.writing(self._run), self._draft() as draft:
            # The buffers of correlated noise would give a secret noise away.
            is_correlated = isinstance(simulation.algorithm.guarantee, Correlated)
            draft.mkdir(0o700 if is_correlated else 0o777, parents=True)
            serialization.save(state, draft)
            if simulation.shared_arrays != "none":
                write_arrays(draft / files.PARAMS, arrays_of(simulation.model(state)))
            progress.write(draft / _PROGRESS)
            checksums.write_for_all(draft)
            files.sync(draft)
            draft.rename(self.path(state.round))
            files.sync(self._folder)

    def prune(self, keep: int, best: int | None, state: State) -> None:
        """Deletes all but the last few and the best, and the rows that only the others needed."""
        with files.writing(self._run):
            for round in self.rounds()[:-keep]:
                if round != best:
                    with self._draft() as draft:  # so that no half of one is left under its name
                        self.path(round).rename(draft)
            if self.rows.exists():
                needed = [serialization.pinned_rows(self.path(round)) for round in self.rounds()]
                if store := on_disk(state.clients):
                    needed.append(store.pin())
                delete_other_rows(self.rows, [rows for rows in needed if rows is not None])

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        """A name in which nothing is left before or after."""
        draft = self._folder / f"{files.DRAFT}checkpoint"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def _blaming(self, round: int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            earlier = [one for one in self.rounds() if one < round]
            advice = (
                f" If it is damaged, remove it to go back to round {earlier[-1]}."
                if earlier
                else ""
            )
            cause = str(error).removesuffix(".")
            raise UsageError(
                f"Cannot use the checkpoint {self.path(round)}. {cause}.{advice}"
            ) from error
