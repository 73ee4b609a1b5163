"""From a report's options to the columns of rounds.csv that it is about, and their Results."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_number
from fedjax_sim.records.resolved import GLOBAL
from fedjax_sim.records.scores import GLOBAL_TEST, ScoreKey, ScoreNames, is_percentage, prefix_of
from fedjax_sim.records.writer import FINETUNED
from fedjax_sim.report.results import TOTALS, Column, Result, Score
from fedjax_sim.report.series import COSTS, Series

Metrics = str | Iterable[str] | Mapping[str, str]  # with commas, listed, or by their headings

_DEFAULT_SPLITS = ("test", "val", "eval_train", GLOBAL_TEST)
_DEFAULT_METRICS = ("accuracy", "rmse")
_CUMULATIVE = (*TOTALS, "epsilon")  # a mean over the last rounds would understate these


def parse_metrics(metrics: Metrics | None) -> list[tuple[str | None, str]]:
    """The option `metrics` as pairs of a heading, if the user gave one, and a metric's name.

    >>> parse_metrics("accuracy, loss"), parse_metrics({"Acc.": "accuracy"})
    ([(None, 'accuracy'), (None, 'loss')], [('Acc.', 'accuracy')])
    """
    if metrics is None:
        return []
    pairs: list[tuple[str | None, str]] = []
    if isinstance(metrics, Mapping):
        pairs = [(str(heading), name) for heading, name in metrics.items()]
    elif isinstance(metrics, str):
        pairs = [(None, name.strip()) for name in metrics.split(",")]
    elif isinstance(metrics, Iterable):
        pairs = [(None, name) for name in metrics]
    if not pairs or not all(name and isinstance(name, str) for _, name in pairs):
        raise UsageError(f"metrics takes the names of scores, as accuracy,loss, not {metrics!r}.")
    return pairs


def main_results(
    series: Sequence[Series], metric: str | None, split: str | None, at: str, target: float | None
) -> list[Result]:
    """Checks a report's options against its runs, and gives each series' Result for `metric`.

    The options are those of `Report`.
    """
    if not (when := re.fullmatch(r"final|best|last:([1-9]\d*)", str(at))):
        raise UsageError(f"at must be final, best or last:K, as in last:5, not {at!r}.")
    key, series = _with_keys(series, metric, split)
    series = [
        replace(one, method=one.method + " (fine-tuned)" * (one.key != key)) for one in series
    ]
    if len({model for one in series for model in one.scored_models}) > 1:
        series = [replace(one, mark=_mark(one)) for one in series]
    score = _score(key, series, int(when[1] or 1), at == "best")
    for one in series:
        if score.best and one.has(one.key) and not one.validation_key:
            raise UsageError(
                f"at=best picks a round by validation data, and {one.name} has none for {key}. "
                "Train with a split such as --split=0.8,0.1,0.1, or use final or last:K."
            )
    check_number("target", target, -math.inf)
    if target is not None and is_percentage(score.parsed) and not 0 <= target <= 1:
        raise UsageError(f"{key} runs from 0 to 1, so a target of 75% is 0.75, not {target:g}.")
    return [Result(one, score, target) for one in series]


def metric_column(
    main: Sequence[Result], metric: str, split: str | None, heading: str | None
) -> Column:
    """The column of the table for one entry of the option `metrics`.

    Args:
        main: The results for the report's own metric, which say where scores are taken.
        metric, split: As for `Report`.
        heading: The user's heading, if any.
    """
    key, series = _with_keys([result.series for result in main], metric, split)
    if len(_directions(key, series)) > 1:
        raise UsageError(
            f"Some runs declare that a higher {key} is better, and others that a lower one is, so "
            "the best cannot be marked. Give the two metrics different names."
        )
    return Column(heading, _results_like(main, key, series))


def every_column(main: Sequence[Result]) -> list[Column]:
    """A column for each metric on each split and test set that the runs of `main` have scored."""
    series = [result.series for result in main]
    keys = [key for key, parsed in _evaluation_keys(series).items() if parsed.statistic is None]
    return [
        Column(None, _results_like(main, key, [replace(one, key=key) for one in series]))
        for key in keys
    ]


def _mark(series: Series) -> str:
    """A fine-tuned global model is each client's own, and its series is marked as that already."""
    is_marked = series.method.endswith("(fine-tuned)") and series.scored_models == [GLOBAL]
    return "" if is_marked else " and ".join(series.scored_models)


def _results_like(main: Sequence[Result], key: str, series: Sequence[Series]) -> list[Result]:
    """Results for another key, taken where the main results are."""
    score = _score(key, series, main[0].score.last, main[0].score.best)
    return [
        Result(one, score, own.target if one.key == own.series.key else None, main=own)
        for one, own in zip(series, main, strict=True)
    ]


def _score(key: str, series: Sequence[Series], last: int, best: bool) -> Score:
    names = ScoreNames.union(one.score_names for one in series)
    higher = next(iter(_directions(key, series)), names.higher_is_better(key))
    return Score(key, names.parse(key), higher, last, best, cumulative=key in _CUMULATIVE)


def _directions(key: str, series: Sequence[Series]) -> list[bool]:
    """The different answers of the runs that have the key, to whether higher is better."""
    runs = (run for one in series for run in one.runs if key in run.columns)
    return list(dict.fromkeys(run.records.score_names.higher_is_better(key) for run in runs))


def _with_keys(
    series: Sequence[Series], metric: str | None, split: str | None
) -> tuple[str, list[Series]]:
    """The key for labels, and each series with its own key: after fine-tuning, if it has that."""
    key, exact = _choose_key(series, metric, split)
    finetuned = FINETUNED + key
    series = [
        replace(one, key=key if exact or not one.has(finetuned) else finetuned) for one in series
    ]
    all_finetuned = {one.key for one in series if one.has(one.key)} == {finetuned}
    return finetuned if all_finetuned else key, series


def _choose_key(
    series: Sequence[Series], metric: str | None, split: str | None
) -> tuple[str, bool]:
    """The column to report, and whether the user has settled its split."""
    if not isinstance(metric, str | None):
        raise UsageError(f"metric takes one name, not {metric!r}. Give several as metrics.")
    columns = {name for one in series for run in one.runs for name in run.columns}
    columns |= {cost for cost, parts in COSTS.items() if columns.issuperset(parts)}
    scores = _evaluation_keys(series)
    if not scores:  # no run has reached an evaluation
        key = metric if metric in columns else metric and f"{split or 'test'}_{metric}"
        return key or "train_loss", True
    prefix = _choose_prefix(split, [str(parsed.prefix) for parsed in scores.values()])
    plain = {key: parsed for key, parsed in scores.items() if parsed.statistic is None}
    metrics = [parsed.metric for parsed in plain.values() if parsed.prefix == prefix]
    metric = metric or _first(_DEFAULT_METRICS, sorted(metrics, key=lambda name: name == "loss"))
    if f"{prefix}_{metric}" in columns:
        return f"{prefix}_{metric}", bool(split)
    if metric not in columns:
        if "," in metric:
            raise UsageError(f"metric takes one name, not {metric!r}. Give several as metrics.")
        check_choice("metric", metric, [*metrics, *plain])
    return metric, True


def _choose_prefix(split: str | None, prefixes: Sequence[str]) -> str:
    if not split:
        return _first(_DEFAULT_SPLITS, prefixes)
    prefix = prefix_of(split)
    if prefix not in prefixes and f"{split}_test" in prefixes:  # a further test set, by its name
        return f"{split}_test"
    check_choice("split", prefix, dict.fromkeys(prefixes))
    return prefix


def _evaluation_keys(series: Sequence[Series]) -> dict[str, ScoreKey]:
    """The columns that hold an evaluation's scores, but for the many of single classes."""
    return {
        key: parsed
        for one in series
        for run in one.runs
        for key, parsed in run.parsed_columns.items()
        if parsed.prefix not in (None, "train") and not run.records.score_names.is_of_class(key)
    }


def _first(preferred: Iterable[str], present: Sequence[str]) -> str:
    return next((name for name in preferred if name in present), present[0])
