"""Runs a sweep: a grid of trials, or a comparison of arms that are tuned and rerun over seeds."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import check_kind
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records import files
from fedjax_sim.records.sweeps import Sweep, Trial
from fedjax_sim.runs import interrupts
from fedjax_sim.runs.folder.saving import write_report
from fedjax_sim.runs.settings.build import settings_of
from fedjax_sim.runs.sweep.design import Contest, Design, Job, Planned
from fedjax_sim.runs.sweep.folder import Standings, check_folder, claimed
from fedjax_sim.runs.sweep.grids import Grid
from fedjax_sim.runs.sweep.groups import (
    Callback,
    Group,
    Simulations,
    batches,
    group_trials,
    run_batch,
)
from fedjax_sim.runs.sweep.ranking import choose_ranking

Watcher = Callable[[Sequence[Trial]], AbstractContextManager[Callback | None]]
"""Is given each batch of trials as it starts, and gives the callback for their rounds."""

_TABLE_SECONDS = 30  # between rewrites of the table, each of which reads every trial's summary


def sweep(
    simulation: Simulation | None = None,
    *,
    out: str | os.PathLike[str],
    grid: Grid | None = None,
    arms: Mapping[str, Grid] | None = None,
    across: Grid | None = None,
    seeds: str | Iterable[int] | None = None,
    vary_partition: bool = False,
    rank_by: str | None = None,
    job_index: int | None = None,
    job_count: int | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Sweep:
    """Does what `fedjax-sim sweep` does, and returns the table. The same call again resumes.

    Args:
        simulation: Gives every setting that `settings` and the grids leave as it is.
        out: The sweep folder.
        grid: Settings of `train` or hyperparameters, each with a list of values, or the flag's
            text. A value that is not a list, a tuple, a range or an array stands for itself.
        arms: Each arm's name and its own grid, which overrides `grid` and `settings`.
        across: A grid of conditions, in each of which the arms are tuned and ranked anew.
        seeds: Each arm's best setting on validation data is rerun with these.
        vary_partition: Each trial's seed is its `data_seed` too, so that the seeds differ in their
            partition and split.
        rank_by: A metric such as "loss" or "accuracy_p10", or one of `metrics`. By default
            the task's own.
        job_index, job_count: Run only this share of the trials, counted from 0.
        callback: Is called with a Trial and each of its rows of rounds.csv, in the process that
            writes. An exception from it stops the sweep, which is saved first.
        settings: For all trials, as `train` takes them.

    Raises:
        UsageError: Some trial's settings, or the folder, are wrong. Nothing has been written.
    """
    check_kind("out", out, str | os.PathLike, "the sweep folder's path")
    check_kind("callback", callback, Callable | None, "a function of a trial and a round's row")
    job = Job(job_index, job_count)
    own = None
    if simulation is not None:
        own = None if settings.get("algorithm") else settings_of(simulation)["algorithm"]
        settings = settings_of(simulation) | {k: v for k, v in settings.items() if v is not None}
    folder = Path(out).expanduser()
    design = Design(folder, settings, grid, arms, across, seeds, vary_partition, own)
    sweeper, known = Sweeper(design, rank_by, job), getattr(settings.get("data"), "notes", ())
    for note in sweeper.notes if hosts.is_writer() else ():
        if note not in known:
            logging.getLogger(__name__).warning(note)
    found = sweeper.execute(lambda trials: nullcontext(callback))
    for warning in found.warnings if hosts.is_writer() else ():
        logging.getLogger(__name__).warning(warning)
    return found


class Sweeper:
    """One job's part of a sweep. Making it checks everything, and writes nothing.

    Which trials share a batch follows from the design alone, and never from how far they have come.
    So a sweep that was killed goes on to the results of an unbroken one, bit for bit.
    """

    def __init__(self, design: Design, rank_by: str | None, job: Job) -> None:
        check_kind("rank_by", rank_by, str | None, "a metric's name")
        check_folder(design)
        self._design, self._simulations = design, Simulations()
        self._alone = (job.job_count or 1) == 1
        self._groups = group_trials(design.trials, self._simulations, alone=self._alone)
        scores = [group.scores for group in self._groups]
        ranking = choose_ranking(rank_by, scores, tunes=design.tunes)
        self._group_of = {one: group for group in self._groups for one in group.members}
        unread = {one.trial.folder: group.unread for one, group in self._group_of.items()}
        self._standings = Standings(design, ranking, unread)
        # Shares follow from the design alone, so jobs agree on them whenever each one starts.
        self._first = set(job.share(list(self._group_of)))
        self._reruns: dict[Contest, list[Mapping[str, Any]]] = {}
        for contest, seeds in job.share([(c, s) for c in design.contests for s in c.reruns]):
            self._reruns.setdefault(contest, []).append(seeds)
        self._job_index, self._published = job.job_index or 0, 0.0

    @property
    def notes(self) -> list[str]:
        """What loading the data had to say."""
        return list(self._simulations.notes)

    def execute(self, watch: Watcher = lambda trials: nullcontext()) -> Sweep:
        with interrupts.deferred() as signals, ExitStack() as held:
            with hosts.refusing_together():
                if hosts.is_writer():
                    held.enter_context(claimed(self._design.folder, self._job_index))
                self._publish()
            try:
                passed: set[Planned] = set()
                for group in self._groups:
                    mine = [one for one in group.members if one in self._first]
                    self._train(group, mine, signals, watch)
                    # Now, while the data and perhaps the program are still in memory.
                    passed.update(group.members)
                    self._rerun_winners(passed, signals, watch)
            finally:
                self._publish()
        return self._conclude()

    def _rerun_winners(
        self, passed: set[Planned], signals: interrupts.Interrupts, watch: Watcher
    ) -> None:
        """Reruns the winners of the contests that have only these trials, if they are known."""
        due: dict[Group, list[Planned]] = {}
        on_other_data: list[Planned] = []
        for contest in list(self._reruns):
            tried = self._design.first[contest]
            if not passed.issuperset(tried):
                continue
            winner = self._standings.winner(contest)
            for place in _agreed([tried.index(winner)] if winner else []):
                for seeds in self._reruns.pop(contest):
                    rerun = self._design.rerun(contest, tried[place], seeds)
                    if self._design.vary_partition:
                        on_other_data.append(rerun)
                        continue
                    # Its data_seed, and so its program, need not be that of the winner's trial.
                    first_seed = {**rerun.point, "seed": tried[place].point["seed"]}
                    twin = next(one for one in tried if one.point == first_seed)
                    due.setdefault(self._group_of[twin], []).append(rerun)
        for group in group_trials(on_other_data, self._simulations, alone=self._alone):
            due[group] = group.members
        if due:
            self._publish()
        for group, trials in due.items():
            self._train(group, trials, signals, watch)

    def _train(
        self,
        group: Group,
        trials: Sequence[Planned],
        signals: interrupts.Interrupts,
        watch: Watcher,
    ) -> None:
        left = [i for i, one in enumerate(trials) if replace(one.trial).status == "unfinished"]
        pending = {trials[place] for place in _agreed(left)}
        if not pending or signals.wants_stop():
            return
        base = self._simulations.of(group)
        for batch in batches(trials, base):
            if pending.isdisjoint(batch):
                continue
            with watch([one.trial for one in dict.fromkeys(batch) if one in pending]) as callback:
                run_batch(batch, pending, base, signals, callback)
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
