"""The default target of a report, and the collapsed runs that have no say in it."""

import math
from collections.abc import Iterator, Sequence

from fedjax_sim.records.resolved import CONSTANT_GUESS, WORSE_THAN_CONSTANT
from fedjax_sim.records.scores import MAIN_METRICS
from fedjax_sim.report.results import Result
from fedjax_sim.report.series import Run, Series
from fedjax_sim.report.settings import grouping_key

_LEAST_GAIN = 0.25  # of the best run's gain over a constant guess
_MOST_ERROR = 2  # times the best run's error, where no constant guess is recorded


def common_target(results: Sequence[Result], collapsed: Sequence[Run]) -> float | None:
    """The best value of two significant digits that every counted run reaches, if not collapsed."""
    series, score = [result.series for result in results], results[0].score
    runs = [(run, one.key) for one in series for run in one.counted_runs if run not in collapsed]
    curves = [run[key][run.measured(key)] for run, key in runs]
    bests = [(score.sign * curve).max() for curve in curves if len(curve)]
    if not bests or not min(bests):
        return None
    digits = 1 - math.floor(math.log10(abs(min(bests))))
    near = round(float(min(bests)), digits)
    return score.sign * (near if near <= min(bests) else round(near - 10.0**-digits, digits))


def collapsed_runs(results: Sequence[Result]) -> list[Run]:
    """The counted runs that end worse than a constant guess, or hardly better beside the best."""
    by_data: dict[str, list[tuple[Run, str]]] = {}
    for series in (result.series for result in results):
        data = grouping_key([series.settings.get(name) for name in ("dataset", "data", "task")])
        if key := _judged_key(series):
            runs = (run for run in series.counted_runs if len(run.measured(key)))
            by_data.setdefault(data, []).extend((run, key) for run in runs)
    return [run for runs in by_data.values() if runs for run in _collapsed(runs)]


def _judged_key(series: Series) -> str | None:
    """The report's own score if the constant guess has it too, and otherwise the main metric."""
    if any(_guess(run, series.key) is not None for run in series.runs):
        return series.key
    keys = [series.key_of(name) for name in MAIN_METRICS]
    keys += [f"{split}_{name}" for split in ("test", "val") for name in MAIN_METRICS]
    return next(filter(series.has, keys), None)


def _collapsed(runs: Sequence[tuple[Run, str]]) -> Iterator[Run]:
    """Those that have collapsed, among runs on one data set with the keys that judge them."""
    finals = [float(run[key][run.evaluations(key)[-1]]) for run, key in runs]
    recorded = [guess for run, key in runs if (guess := _guess(run, key)) is not None]
    for (run, key), final in zip(runs, finals, strict=True):
        names = run.records.score_names
        prefix, metric, _ = names.parse(key)
        sign = 1 if names.higher_is_better(key) else -1
        best = sign * max((sign * one for one in finals if math.isfinite(one)), default=math.nan)
        guess = next((one for one in (_guess(run, key), *recorded) if one is not None), None)
        if guess is None and metric == "accuracy":  # chance, where the classes are known
            guess = 1 / (run.records.config.get("examples", {}).get("num_classes") or math.inf)
        if guess is None:
            is_far_behind = sign < 0 < best and final > _MOST_ERROR * best
        else:
            gain, best_gain = sign * (final - guess), sign * (best - guess)
            is_far_behind = best_gain > 0 and gain < _LEAST_GAIN * best_gain
        worse = {
            names.parse(one).prefix for one in run.records.summary.get(WORSE_THAN_CONSTANT, ())
        }
        if is_far_behind or prefix in worse or not math.isfinite(final):
            yield run


def _guess(run: Run, key: str) -> float | None:
    return run.records.summary.get(CONSTANT_GUESS, {}).get(key)
