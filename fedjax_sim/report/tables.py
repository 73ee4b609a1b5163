"""The results as a table of numbers and as CSV, and the text of cells on the page and in LaTeX."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from fedjax_sim.core.statistics import PERCENTILES
from fedjax_sim.records.resolved import PERSONAL, WORSE_THAN_CONSTANT
from fedjax_sim.records.scores import ScoreKey
from fedjax_sim.records.sheets import as_text
from fedjax_sim.records.sweeps import Spread
from fedjax_sim.report import clients, curves, style
from fedjax_sim.report.results import TOTALS, Result
from fedjax_sim.report.series import FINISHED, Run, Series
from fedjax_sim.report.view import View

_TEXTS = ("method", "setting", "metric", "at")
_COUNTS = ("seeds", "diverged", "unfinished", "reached_target", "worse_than_constant")
_MOST_COLUMNS, _MOST_NAMES = 6, 12


class Grid(NamedTuple):
    """Method against setting. With many settings and few methods, the settings are the rows."""

    corner: str
    columns: list[str]
    rows: dict[str, list[Result | None]]


def results(view: View) -> pa.Table:
    """A row for each series, or for each series and each of `metrics`. Unknown values are null."""
    score = view.score
    at = "best" if score.best else f"last:{score.last}" if score.last > 1 else "final"
    columns = [column.results for column in view.columns] or [view.results]
    rows = []
    for result in (one for row in zip(*columns, strict=True) for one in row):
        series = result.series
        row: dict[str, Any] = {"method": series.method, "setting": series.setting}
        row |= {"metric": series.key, "at": at, **result.spread()._asdict(), "seeds": result.seeds}
        row |= {"diverged": series.diverged, "unfinished": series.unfinished}
        for name in ("client_mean", *(f"p{level}" for level in PERCENTILES)):
            row[name] = result.spread(name).mean
        row |= {_plural(cost): result.total(cost) for cost in TOTALS}
        row |= {"target": result.target, "reached_target": len(result.target_rows)}
        row |= {f"{_plural(cost)}_to_target": result.to_target(cost).mean for cost in TOTALS}
        row["model"] = " and ".join(series.scored_models) + ", fine-tuned" * series.is_finetuned
        row["spread_covers"] = series.spread_covers
        row["worse_than_constant"] = len(_worse_than_constant(series))
        rows.append(row)
    types = dict.fromkeys((*_TEXTS, "model", "spread_covers"), pa.string()) | dict.fromkeys(
        _COUNTS, pa.int64()
    )
    return pa.table(
        {
            name: pa.array([row[name] for row in rows], types.get(name, "double"), from_pandas=True)
            for name in rows[0]
        }
    )


def results_csv(view: View) -> str:
    """The table of `results` as CSV."""
    table = results(view)
    return _csv(table.column_names, (row.values() for row in table.to_pylist()))


def worst_csv(view: View, count: int = 100) -> str:
    """The `count` worst clients of each shown series' first run, as CSV."""
    rows = (
        (one.series.method, one.series.setting, one.series.key, one.clients[0][1], *row.values())
        for one in view.shown
        if one.clients
        for row in clients.worst(one, count).to_pylist()
    )
    return _csv([*_TEXTS[:3], "round", "client", "group", "num_examples", "value"], rows)


def groups_csv(view: View) -> str:
    """Each shown series' scores by group, as CSV."""
    rows = (
        (one.series.method, one.series.setting, one.series.key, *group)
        for one in view.shown
        for group in clients.by_group(one)
    )
    return _csv([*_TEXTS[:3], "group", *clients.Group._fields[1:]], rows)


def grid(view: View) -> Grid:
    """Lays out the results of the report's own metric by method and setting."""
    methods, settings = curves.methods_and_settings(view)
    cells = {(one.series.marked_method, one.series.setting): one for one in view.results}
    if len(settings) > max(_MOST_COLUMNS, len(methods)):
        return Grid("Setting", methods, {s: [cells.get((m, s)) for m in methods] for s in settings})
    headings = [setting or style.describe(view.score.parsed) for setting in settings]
    return Grid("Method", headings, {m: [cells.get((m, s)) for s in settings] for m in methods})


def remarks(view: View) -> Iterator[str]:
    """Sentences that name the series whose score is not quite what the table's title says."""
    if short := [one.series.name for one in view.results if one.has_too_few_evaluations]:
        yield (
            f"Fewer than {view.score.last} evaluations exist, and all of them count, for: "
            f"{'; '.join(short)}."
        )
    if sampled := [
        one.series.name for one in view.results if one.series.settings.get("eval_clients")
    ]:
        yield f"At most --eval_clients clients were scored for: {'; '.join(sampled)}."
    series = [result.series for result in view.results]
    if personal := [one for one in series if PERSONAL in one.scored_models]:
        yield (
            f"Each client is scored with its personal model{_for(personal, series)}. Such scores "
            "do not compare with those of one global model."
        )
    if worse := [one for one in series if _worse_than_constant(one)]:
        yield f"A run in the mean is clearly worse than a constant guess{_for(worse, series)}."
    coverings = {one: one.spread_covers for one in series}
    for covers in filter(None, dict.fromkeys(coverings.values())):
        alike = [one for one in series if coverings[one] == covers]
        repeated = [one for one in series if coverings[one]]
        yield f"The spread over seeds covers {covers}{_for(alike, repeated)}."


def spread_text(spread: Spread, key: ScoreKey) -> str:
    """Such as "75.0 ± 7.1", or the mean alone for a single seed or a constant cost."""
    is_constant_cost = key.prefix is None and spread.std == 0
    parts = spread if math.isfinite(spread.std) and not is_constant_cost else spread[:1]
    return " ± ".join(style.number(part, key) for part in parts)


def score_text(result: Result) -> str:
    """A result's mean and deviation over seeds, as text."""
    return spread_text(result.spread(), result.score.parsed)


def seed_counts(result: Result) -> str:
    """The number of seeds in a mean, and what became of the others. No run is counted twice."""
    series, seeds = result.series, str(result.seeds)
    others = {"diverged": series.diverged, "unfinished": series.unfinished}
    if result.seeds and series.counted_runs[0].status != FINISHED:
        seeds += " unfinished"
        others["not yet scored"] = others.pop("unfinished") - result.seeds
    return ", ".join([seeds, *(f"{count} {what}" for what, count in others.items() if count)])


def row_seed_counts(results: Sequence[Result]) -> tuple[str, list[str]]:
    """`seed_counts` for a row of one series' scores, and a note for each cell that has fewer."""
    fullest = max(results, key=lambda result: result.seeds)
    notes = [f" ({one.seeds})" if 0 < one.seeds < fullest.seeds else "" for one in results]
    return seed_counts(fullest), notes


def _worse_than_constant(series: Series) -> list[Run]:
    """The counted runs that are clearly worse than a constant guess on the series' split."""
    prefix, parse = series.parsed_key.prefix, series.score_names.parse
    return [
        run
        for run in series.counted_runs
        if any(
            parse(key).prefix == prefix for key in run.records.summary.get(WORSE_THAN_CONSTANT, ())
        )
    ]


def _for(some: Sequence[Series], every: Sequence[Series]) -> str:
    """The end of a remark that names its series, unless it holds for all."""
    names = [one.name for one in some[:_MOST_NAMES]]
    names += [f"and {len(some) - _MOST_NAMES} more"] * (len(some) > _MOST_NAMES)
    return "" if len(some) == len(every) else f", for: {'; '.join(names)}"


def _plural(cost: str) -> str:
    return "rounds" if cost == "round" else cost


def _csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return as_text(value) if isinstance(value, str) else int(value) if whole else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *(map(cell, row) for row in rows)])
    return text.getvalue()
