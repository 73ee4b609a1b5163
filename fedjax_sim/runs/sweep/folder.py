"""Keeps a sweep folder's sweep.json and table true, while several jobs may work in it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import files, sweeps
from fedjax_sim.records.sweeps import TUNE, Sweep, Trial
from fedjax_sim.runs.settings.config import MAY_CHANGE
from fedjax_sim.runs.settings.recording import recorded
from fedjax_sim.runs.sweep import grids
from fedjax_sim.runs.sweep.design import Contest, Design, Planned, describe, ending
from fedjax_sim.runs.sweep.ranking import Ranking


def check_folder(design: Design) -> None:
    """Refuses a folder unless it is new, or the design has every trial that it holds."""
    folder = design.folder
    if not folder.exists():
        return
    # One listing, since another job may be making the folder right now. Its drafts are hidden.
    names = os.listdir(folder) if folder.is_dir() else [folder.name]
    if sweeps.MANIFEST not in names:
        if any(not name.startswith(".") for name in names) or not folder.is_dir():
            raise UsageError(f"{folder} already exists and holds no sweep. Choose another out.")
        return
    stored, trials = sweeps.read_sweep(folder), design.trials
    # A final trial's seeds may change: only its setting has to be among the design's.
    wanted = {
        ending(one.trial.folder, with_seed=seeded): one.trial.rounds
        for one in trials
        for seeded in (True, False)
    }
    for old in stored.trials:
        rounds = wanted.get(ending(old.folder, with_seed=old.stage == TUNE))
        if rounds is None:
            had = _given(stored.settings, old)
            nearest = min(
                (_differences(had, _given(recorded(design.settings), new.trial)) for new in trials),
                key=len,
            )
            if any("data_seed" in difference for difference in nearest):
                nearest.append("With vary_partition, each trial's data_seed is its seed.")
            raise UsageError(
                f"{folder} holds another sweep: its trial "
                f"({describe(old.arm, old.varied)}) is not among these. "
                f"{' '.join(nearest)} A sweep can gain rounds, values and arms, and keeps all "
                "that it has. Choose another out."
            )
        if (done := old.summary.get("rounds", 0)) > rounds:
            raise UsageError(
                f"{old.folder} has completed {done} rounds, so the sweep cannot end at {rounds}. "
                "Give it as many rounds, or choose another out."
            )


@contextmanager
def claimed(folder: Path, job_index: int) -> Iterator[None]:
    """Refuses a job that is running already, before it can rewrite sweep.json under that one."""
    lock = FileLock(folder / f"{files.LOCK}-job-{job_index}")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another sweep is writing to {folder}. Wait for it, or choose another out. Jobs "
                "that share a sweep each need their own job_index."
            ) from None
    try:
        yield
    finally:
        lock.release()


class Standings:
    """The state of a sweep, worked out anew from its trials' folders each time it is asked.

    No job adds to what another has written, so any of them may write the whole at any time.
    """

    def __init__(
        self, design: Design, ranking: Ranking, unread: Mapping[Path, Sequence[str]]
    ) -> None:
        self._design, self._ranking, self._unread = design, ranking, unread

    def winner(self, contest: Contest) -> Planned | None:
        """A tuning trial of the best setting, once all have ended and if one is sound."""
        tried = self._design.first[contest]
        rows = self._sweep([planned.trial for planned in tried]).tuning
        if any(row.unfinished for row in rows) or rows[0].rank is None:
            return None
        return next(one for one in tried if one.trial.folder == rows[0].trials[0].folder)

    def current(self) -> Sweep:
        design, trials = self._design, []
        for contest, first in design.first.items():
            trials += [planned.trial for planned in first]
            if contest.tuning and contest.final and (winner := self.winner(contest)):
                for seeds in grids.points(contest.final):
                    trials.append(design.rerun(contest, winner, seeds).trial)
        return self._sweep(trials)

    @contextmanager
    def published(self) -> Iterator[None]:
        """Writes sweep.json and results.csv, and keeps other jobs from them within the block."""
        folder = self._design.folder
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / files.LOCK):
                check_folder(self._design)  # again: another sweep may have started meanwhile
                sweeps.write_sweep(self.current())
                yield

    def _sweep(self, trials: list[Trial]) -> Sweep:
        # Copies, since a Trial reads its summary only once.
        fresh = tuple(replace(one, unread=self._unread.get(one.folder, ())) for one in trials)
        return Sweep(self._design.folder, *self._ranking, recorded(self._design.settings), fresh)


def _given(shared: Mapping[str, Any], trial: Trial) -> dict[str, Any]:
    settings = {"arm": trial.arm, **shared, **trial.varied}
    return {name: value for name, value in settings.items() if name not in MAY_CHANGE}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> Any:
        return "not given" if value is None else sweeps.spell(value)

    return [
        f"There {name} is {shown(old.get(name))}, and here {shown(new.get(name))}."
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
