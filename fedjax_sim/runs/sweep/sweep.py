"""Runs a sweep: a grid of trials, or a comparison of arms that are tuned and rerun over seeds."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.backend import hosts
from fedjax_sim.records import files
from fedjax_sim.records.sweeps import Sweep, Trial
from fedjax_sim.runs import interrupts
from fedjax_sim.runs.folder.saving import write_report
from fedjax_sim.runs.settings.processes import connect
from fedjax_sim.runs.sweep.design import Contest, Design, Job, Planned
from fedjax_sim.runs.sweep.folder import Standings, check_folder, claimed
from fedjax_sim.runs.sweep.grids import Grid
from fedjax_sim.runs.sweep.groups import Callback, Family, Workshop, batches, run_batch
from fedjax_sim.runs.sweep.ranking import choose_ranking
from fedjax_sim.runs.train import take_data

Watcher = Callable[[Sequence[Trial]], AbstractContextManager[Callback | None]]
"""Is given each batch of trials as it starts, and gives the callback for their rounds."""

_TABLE_SECONDS = 30  # between rewrites of the table, each of which reads every trial's summary


def sweep(
    *,
    out: str | os.PathLike[str],
    grid: Grid | None = None,
    arms: Mapping[str, Grid] | None = None,
    across: Grid | None = None,
    seeds: str | Iterable[int] | None = None,
    rank_by: str | None = None,
    job_index: int | None = None,
    job_count: int | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Sweep:
    """Does what `fedjax-sim sweep` does, and returns the table. The same call again resumes.

    Args:
        out: The sweep folder.
        grid: Settings of `train` or hyperparameters, each with a list of values, or the flag's
            text. A value that is not a list, a tuple, a range or an array stands for itself.
        arms: Each arm's name and its own grid, which overrides `grid` and `settings`.
        across: A grid of conditions, in each of which the arms are tuned and ranked anew.
        seeds: Each arm's best setting on validation data is rerun with these.
        rank_by: A metric such as "loss" or "accuracy_p10". By default the task's own.
        job_index, job_count: Run only this share of the trials, counted from 0.
        callback: Is called with a Trial and each of its rows of rounds.csv, in the process that
            writes. An exception from it stops the sweep, which is saved first.
        settings: For all trials, as `train` takes them.

    Raises:
        UsageError: Some trial's settings, or the folder, are wrong. Nothing has been written.
    """
    job, data = Job(job_index, job_count), take_data(settings)
    design = Design(Path(out).expanduser(), settings, grid, arms, across, seeds)
    sweeper = Sweeper(design, rank_by, job, data)
    return sweeper.execute(lambda trials: nullcontext(callback))


class Sweeper:
    """One job's part of a sweep. Making it checks everything, and writes nothing."""

    def __init__(
        self, design: Design, rank_by: str | None, job: Job, data: FederatedData | None = None
    ) -> None:
        connect(design.trials[0].config.hosts)
        if data is not None:
            for planned in design.trials:  # refuses a grid that would arrange the data
                take_data({**planned.trial.varied, "data": data})
        check_folder(design)
        self._design, self._workshop = design, Workshop(data)
        self._families = self._workshop.sort(design.trials, alone=(job.job_count or 1) == 1)
        offers = [family.offer for family in self._families]
        self._standings = Standings(design, choose_ranking(rank_by, offers, tunes=design.tunes))
        self._family_of = {one: family for family in self._families for one in family.members}
        # Shares follow from the design alone, so jobs agree on them whenever each one starts.
        self._first = set(job.share(list(self._family_of)))
        self._reruns: dict[Contest, list[Mapping[str, Any]]] = {}
        for contest, seeds in job.share([(c, s) for c in design.contests for s in c.reruns]):
            self._reruns.setdefault(contest, []).append(seeds)
        self._job_index, self._published = job.job_index or 0, 0.0

    @property
    def notes(self) -> list[str]:
        """What loading the data had to say."""
        return list(self._workshop.notes)

    def execute(self, watch: Watcher = lambda trials: nullcontext()) -> Sweep:
        with interrupts.deferred() as signals, ExitStack() as held:
            with hosts.refusing_together():
                if hosts.is_writer():
                    held.enter_context(claimed(self._design.folder, self._job_index))
                self._publish()
            try:
                for family in self._families:
                    mine = [one for one in family.members if one in self._first]
                    self._train(family, mine, signals, watch)
                    # Now, while the data and perhaps the program are still in memory.
                    self._rerun_winners(set(family.members), signals, watch)
                self._rerun_winners(set(self._family_of), signals, watch)
            finally:
                self._publish()
        return self._conclude()

    def _rerun_winners(
        self, among: set[Planned], signals: interrupts.Interrupts, watch: Watcher
    ) -> None:
        """Reruns the winners of the contests that these trials took part in, if they are known."""
        due: dict[Family, list[Planned]] = {}
        for contest in list(self._reruns):
            tried = self._design.first[contest]
            if among.isdisjoint(tried):
                continue
            winner = self._standings.winner(contest)
            for place in _agreed([tried.index(winner)] if winner else []):
                for seeds in self._reruns.pop(contest):
                    rerun = self._design.rerun(contest, tried[place], seeds)
                    # Its data_seed, and so its program, need not be that of the winner's trial.
                    first_seed = {**rerun.point, "seed": tried[place].point["seed"]}
                    twin = next(one for one in tried if one.point == first_seed)
                    due.setdefault(self._family_of[twin], []).append(rerun)
        if due:
            self._publish()
        for family, trials in due.items():
            self._train(family, trials, signals, watch)

    def _train(
        self,
        family: Family,
        trials: Sequence[Planned],
        signals: interrupts.Interrupts,
        watch: Watcher,
    ) -> None:
        left = [i for i, one in enumerate(trials) if replace(one.trial).status == "unfinished"]
        pending = [trials[place] for place in _agreed(left)]
        if not pending or signals.wants_stop():
            return
        base = self._workshop.base(family)
        planned = batches(pending, base)
        for batch in planned:
            with watch([one.trial for one in batch]) as callback:
                run_batch(batch, base, len(planned[0]), signals, callback)
            if signals.wants_stop():
                return
            if time.monotonic() > self._published + _TABLE_SECONDS:
                self._publish()

    def _publish(self) -> None:
        if hosts.is_writer():
            with self._standings.published():
                self._published = time.monotonic()

    def _conclude(self) -> Sweep:
        """The job that finds every trial ended writes the report."""
        hosts.anyone(False)  # the others wait here until the writer has saved the last trial
        found = self._standings.current()
        wanted = self._design.settings.get("report", True) and hosts.is_writer()
        statuses = {trial.status for trial in found.trials}
        if wanted and "finished" in statuses and "unfinished" not in statuses:
            with self._standings.published():
                (found.folder / files.REPORT).unlink(missing_ok=True)  # of fewer trials, perhaps
                write_report(found.folder)
        return found


def _agreed(places: list[int]) -> list[int]:
    """The writer's reading of the folder, since all processes must run the same trials."""
    return json.loads(hosts.from_writer(json.dumps(places)))
