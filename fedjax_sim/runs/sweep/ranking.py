"""Settles which score ranks a sweep, before anything has trained."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_sim.core import statistics
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.parts import FINETUNE
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records.scores import MAIN_METRICS, ScoreNames
from fedjax_sim.runs.settings.options import RunOptions

_COSTS = ("flops", "bytes_up", "bytes_down", "local_steps", "examples_trained")
_PREFIXES = ("val", "test", "global_test", "eval_train")  # from the soundest to rank by


class AvailableScores(NamedTuple):
    """What the trials of one program will have in their summaries."""

    prefixes: set[str]  # the splits that are scored
    names: ScoreNames  # of the task's metrics and the further test sets
    of_splits: set[str]  # the scores that follow each prefix
    of_run: set[str]  # the figures that belong to no split
    open_ended: bool  # the algorithm measures more, under names that only training shows
    held_out: str | None  # if any client is: whether it is scored "whole", "adapted" or "in part"

    @classmethod
    def of(cls, options: RunOptions, simulation: Simulation) -> "AvailableScores":
        data, asked, one = simulation.data, options.diagnostic_names, np.ones(1, int)
        prefixes = {split for split in ("val", "test") if len(data.splits.get(split, ()))}
        prefixes = prefixes or {"eval_train"}
        if data.server_test is not None:
            prefixes.add("global_test")
        prefixes |= {f"{name}_test" for name in data.test_sets}
        metrics = {name: m.higher_is_better for name, m in simulation.task.metrics.items()}
        scores = {key for name in metrics for key in (name, *statistics.describe(name, one, one))}
        scores |= {f"{name}_client_max" for name in metrics if name.endswith("_gap")}
        scores |= {"forgetting"}.intersection(asked)
        if {"class_accuracy", "forgetting"}.intersection(asked):
            scores |= {f"accuracy_class_{label}" for label in range(data.num_classes or 0)}
        optional = {
            "sharpness": "sharpness" in asked,
            "epsilon": simulation.algorithm.guarantee,
            "simulated_seconds": simulation.hardware and simulation.hardware.speeds,
        }
        of_run = {*_COSTS, *(name for name, measured in optional.items() if measured)}
        own = simulation.algorithm.diagnose is not Algorithm.diagnose
        held_out = "whole" if not data.splits["train"].sizes.all() else None
        if FINETUNE in data.splits:
            held_out = "adapted" if simulation.algorithm.adaptation else "in part"
        names = ScoreNames(metrics, tuple(data.test_sets))
        return cls(prefixes, names, scores, of_run, own, held_out)


class Ranking(NamedTuple):
    key: str  # of summary.json
    higher_is_better: bool


def choose_ranking(
    rank_by: str | None, available: Sequence[AvailableScores], *, tunes: bool
) -> Ranking:
    """A metric's name means its value on validation data, or else on the next best split."""
    prefixes = set.intersection(*(one.prefixes for one in available))
    of_splits = set.intersection(*(one.of_splits for one in available))
    of_run = set.intersection(*(one.of_run for one in available))
    if {"whole", "adapted"} <= {one.held_out for one in available}:
        raise UsageError(
            "These trials would be scored on different examples: in some, a held-out client sets "
            "half of its own aside to adapt on. Give all of them --finetune_fraction=0.5."
        )
    if tunes and "val" not in prefixes:
        raise UsageError(
            "Tuning needs validation data, since a setting chosen by its test score flatters "
            "itself. Give --split three fractions, as in 0.6,0.2,0.2."
        )
    name = rank_by or next((one for one in MAIN_METRICS if one in of_splits), "loss")
    name = name.removeprefix("finetuned_")  # a trial that fine-tunes is always scored after it
    names = ScoreNames.union(one.names for one in available)
    prefix = names.parse(name).prefix
    bare = name if prefix is None else name.removeprefix(f"{prefix}_")
    if prefix is None and bare not in of_splits:
        if not all(one.open_ended for one in available):
            check_choice("rank_by", name, sorted(of_splits | of_run))
        return Ranking(name, name not in _COSTS and names.higher_is_better(name))
    check_choice("rank_by", bare, sorted(of_splits))
    prefix = prefix or next((one for one in _PREFIXES if one in prefixes), None)
    if prefix not in prefixes:
        raise UsageError(
            f"The trials cannot be ranked by {name}. The splits on which all of them are scored "
            f"are: {', '.join(sorted(prefixes)) or 'none'}."
        )
    if tunes and prefix != "val":
        raise UsageError(
            f"rank_by={rank_by} would choose the winners by test scores. Use rank_by={bare}, which "
            "is taken on validation data. The table shows the test scores too."
        )
    key = f"{prefix}_{bare}"
    return Ranking(key, names.higher_is_better(key))
