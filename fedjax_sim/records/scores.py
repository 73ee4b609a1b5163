"""What the name of a score means: its split, its metric, and which direction is better."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

GLOBAL_TEST = "global_test"  # the prefix of scores on the server's own test set
GLOBAL_MODEL = "global_model_"  # before the split, where clients have their own models too
MAIN_METRICS = ("accuracy", "rmse", "loss")  # the first of these that a task has is its main one

_SPLIT_PREFIXES = tuple(
    f"{variant}{split}"
    for variant in ("finetuned_", "global_", GLOBAL_MODEL, "eval_", "")
    for split in ("train", "val", "test")
)
_STATISTIC = re.compile(r"(.+?)_(client_mean|client_max|(?:weighted_)?p\d\d)")
_SHARE = re.compile(r"(.*_)?(accuracy(_.*)?|verification_rate|conflict_share|attack_success)")
# For scores that no Metric declares: diagnostics, costs, and the results of other programs.
_LOWER_IS_BETTER = re.compile(
    r"(.*_)?(loss|error|rmse|mse|mae|gap|disparity|forgetting|sharpness|divergence|perplexity"
    r"|epsilon|flops|bytes(_up|_down)?|seconds|conflict_share|distance|staleness)"
)


class ScoreKey(NamedTuple):
    """The parts of a key such as `finetuned_test_accuracy_p10`."""

    prefix: str | None  # "finetuned_test"; None for a key of no split, such as "sharpness"
    metric: str  # "accuracy"
    statistic: str | None  # "p10"; None for the value over all examples


class UnscaledKey(ScoreKey):
    """The key of a score that is shown as it is, even if it is named like a share."""


def parse_score(
    key: str, metrics: Collection[str] = (), test_sets: Collection[str] = ()
) -> ScoreKey:
    """Splits a column name of rounds.csv, or a key of summary.json, into its parts.

    Args:
        key: The name to split.
        metrics: The names of the task's metrics, which may themselves end like a statistic.
        test_sets: The names of the further test sets, whose scores begin with `NAME_test_`.

    >>> parse_score("val_accuracy_weighted_p10")
    ScoreKey(prefix='val', metric='accuracy', statistic='weighted_p10')
    >>> parse_score("rural_test_error_p90", ["error_p90"], ["rural"])
    ScoreKey(prefix='rural_test', metric='error_p90', statistic=None)
    """
    prefixes = [*(f"{name}_test" for name in test_sets), *_SPLIT_PREFIXES]
    readings = []  # the likeliest first
    for prefix in sorted((p for p in prefixes if key.startswith(f"{p}_")), key=len, reverse=True):
        rest = key[len(prefix) + 1 :]
        if rest not in metrics and (found := _STATISTIC.fullmatch(rest)):
            readings.append(ScoreKey(prefix, found[1], found[2]))
        elif rest:
            readings.append(ScoreKey(prefix, rest, None))
    declared = [reading for reading in readings if reading.metric in metrics]
    return (declared or readings or [ScoreKey(None, key, None)])[0]


def is_percentage(key: ScoreKey) -> bool:
    """Whether a score runs from 0 to 1 and is shown in percent."""
    return not isinstance(key, UnscaledKey) and bool(_SHARE.fullmatch(key.metric))


def prefix_of(phase: str) -> str:
    """The prefix of an evaluation's keys. "train_loss" is taken by the loss during training."""
    return "eval_train" if phase == "train" else phase


def higher_is_better(
    key: str, declared: Mapping[str, bool] | None = None, test_sets: Collection[str] = ()
) -> bool:
    """The direction of a metric, or of any column of rounds.csv that is made from it.

    Args:
        key: Such as "accuracy" or "val_loss_p90".
        declared: `higher_is_better` of each of the task's Metrics. Other names go by convention.
        test_sets: The names of the further test sets.

    >>> higher_is_better("val_accuracy_p10"), higher_is_better("finetuned_test_rmse")
    (True, False)
    >>> higher_is_better("rural_test_regret", {"regret": False}, ["rural"])
    False
    """
    declared = declared or {}
    metric = parse_score(key, declared, test_sets).metric
    for name in (key, metric):
        if name in declared:
            return declared[name]
    return not _LOWER_IS_BETTER.fullmatch(metric)


@dataclass(frozen=True)
class ScoreNames:
    """The names of metrics and test sets that a run declares, by which its keys are read.

    Attributes:
        metrics: Whether higher is better, for each of the task's metrics.
        test_sets: The names of the further test sets.
        unscaled: The metrics that are named like a share, and have values above 1.
    """

    metrics: Mapping[str, bool] = field(default_factory=dict)
    test_sets: tuple[str, ...] = ()
    unscaled: frozenset[str] = frozenset()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ScoreNames":
        """The names in the content of a config.json."""
        resolved = config.get("resolved", {})
        return cls(resolved.get("higher_is_better") or {}, tuple(resolved.get("test_sets") or ()))

    @classmethod
    def union(cls, several: Iterable["ScoreNames"]) -> "ScoreNames":
        """The names that any of several runs declares."""
        metrics: dict[str, bool] = {}
        test_sets: dict[str, None] = {}
        unscaled: frozenset[str] = frozenset()
        for names in several:
            metrics |= names.metrics
            unscaled |= names.unscaled
            test_sets |= dict.fromkeys(names.test_sets)
        return cls(metrics, tuple(test_sets), unscaled)

    @property
    def server_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the test sets on which the server scores the global model."""
        return (GLOBAL_TEST, *(f"{name}_test" for name in self.test_sets))

    def parse(self, key: str) -> ScoreKey:
        """`parse_score` with these names."""
        parsed = parse_score(key, self.metrics, self.test_sets)
        return UnscaledKey(*parsed) if parsed.metric in self.unscaled else parsed

    def is_of_class(self, key: str) -> bool:
        """Whether a key is the diagnostic accuracy on one class, as `test_accuracy_class_3` is."""
        metric = self.parse(key).metric
        return metric not in self.metrics and bool(re.fullmatch(r"accuracy_class_\d+", metric))

    def higher_is_better(self, key: str) -> bool:
        """`higher_is_better` with these names."""
        return higher_is_better(key, self.metrics, self.test_sets)
