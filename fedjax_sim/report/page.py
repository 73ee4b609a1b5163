"""The HTML page: its tables as text, and the template that joins them with the figures."""

import base64
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from matplotlib.ticker import EngFormatter

import fedjax_sim
from fedjax_sim.records.resolved import shortfalls
from fedjax_sim.records.scores import is_percentage
from fedjax_sim.records.sweeps import SEEDS
from fedjax_sim.report import (
    clients,
    comparison,
    figures,
    metric_table,
    scoring,
    settings,
    style,
    tables,
)
from fedjax_sim.report.results import TOTALS
from fedjax_sim.report.series import DIVERGED, FINISHED, Series
from fedjax_sim.report.view import MOST_SERIES, View

_SETTINGS = "Settings"
_SECTIONS = (
    *(figures.RESULTS, figures.LEARNING, figures.COSTS, figures.CLIENTS, figures.DIAGNOSTICS),
    *(figures.TUNING, _SETTINGS),
)
_COSTS = {
    "round": ("Rounds", None),
    "bytes": ("Bytes", "B"),
    "flops": ("Client FLOPs", ""),
    "simulated_seconds": ("Simulated time", "s"),
    "longest_path_flops": ("Longest path (FLOPs)", ""),
}
_WORST, _MOST_GROUPS, _MOST_NOTES, _OPEN_ROWS = 10, 100, 5, 16


class Table(NamedTuple):
    """A table on the page, with its cells as text."""

    section: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    texts: int = 1  # the number of leading columns that are not numbers
    folded: bool = False
    bold: Collection[tuple[int, int]] = ()  # (row, column) of each cell in bold


def render(
    view: View, title: str, notes: Sequence[str], pictures: Mapping[str, bytes], maker: str
) -> str:
    """The page as HTML.

    Args:
        view: The report's results.
        title: The heading.
        notes: Sentences about the sources, for the list below the heading.
        pictures: Each figure's SVG, by the figure's name.
        maker: The program that the page names as its generator.
    """
    makers = (_results, _chosen_metrics, _every_score, _costs, _clients, _tuning, _settings)
    found = [table for make in makers for table in make(view)]
    sections = [
        (
            section,
            [
                (name, figures.FIGURES[name].caption, base64.b64encode(svg).decode())
                for name, svg in pictures.items()
                if figures.FIGURES[name].section == section
            ],
            [table for table in found if table.section == section and table.rows],
        )
        for section in _SECTIONS
    ]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = style.printable
    template = resources.files(__package__).joinpath("page.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        maker=maker,
        version=fedjax_sim.__version__,
        about=_about(view),
        warnings=_warnings(view),
        notes=[*notes, *_notes(view), *tables.remarks(view)],
        sections=[section for section in sections if section[1] or section[2]],
    )


def amount(value: float, unit: str | None) -> str:
    """A cost in three digits.

    >>> amount(7924452000, "B"), amount(1200, None), amount(2400, "s"), amount(math.nan, "")
    ('7.92 GB', '1,200', '40 min', 'unknown')
    """
    if not math.isfinite(value):
        return "unknown"
    if unit is None:
        return f"{value:,.1f}".removesuffix(".0")
    if unit == "s":
        length, name = style.time_unit(value)
        return f"{float(f'{value / length:.3g}'):,g} {name}"
    return EngFormatter(unit)(float(f"{value:.3g}"))


def _about(view: View) -> str:
    runs = [run for result in view.results for run in result.series.runs]
    parts = [f"{len(runs):,} runs in {len(view.results):,} series"] * (len(runs) > 1)
    for key in ("clients", "examples", "params"):
        values = {run.records.summary.get(f"num_{key}") for run in runs} - {None}
        if len(values) == 1:
            parts.append(f"{values.pop():,} {key.replace('params', 'parameters')}")
    return " · ".join(parts)


def _warnings(view: View) -> list[str]:
    found = []
    for result in view.results:
        for run in result.series.runs:
            done = f"{int(run.rounds.max(initial=0)):,}"
            planned = run.records.settings.get("rounds")
            done += f" of {planned:,}" if isinstance(planned, int) else ""
            what = "diverged" if run.status == DIVERGED else "is unfinished,"
            if run.status != FINISHED:
                found.append(f"The run {run.name} {what} after {done} rounds.")
    if len(found) > _MOST_NOTES:
        found[_MOST_NOTES:] = [f"{len(found) - _MOST_NOTES} more have not finished: see the runs."]
    worse = [
        f"The run {run.name} {how}."
        for result in view.results
        for run in result.series.runs
        for how in shortfalls(run.records.summary)
    ]
    if len(worse) > _MOST_NOTES:
        worse[_MOST_NOTES:] = [f"{len(worse) - _MOST_NOTES} more have such faults: see the runs."]
    return [*found, *worse, *(line for sweep in view.sweeps for line in sweep.edge_warnings)]


def _notes(view: View) -> Iterator[str]:
    series = [result.series for result in view.results]
    if not any(one.has(one.key) for one in series):
        yield f"No run has a value of {view.score.key} yet."
    elif lacking := [one.name for one in series if one.counted_runs and not one.has(one.key)]:
        yield f"{view.score.key} is missing from {'; '.join(lacking[:_MOST_NOTES])}."
    if (
        any(one.diverged or one.unfinished for one in series)
        and len(series[0].runs) + len(series) > 2
    ):
        yield (
            "A mean leaves out diverged runs, and unfinished ones if another seed has finished. "
            "Otherwise an unfinished run counts with its latest evaluation."
        )
    if once := [one.name for one in series if _is_scored_once(one)]:
        more = f" and {len(once) - _MOST_NOTES} more" * (len(once) > _MOST_NOTES)
        yield (
            "A run that was evaluated only once may have reached the target far earlier than its "
            f"cost says: {'; '.join(once[:_MOST_NOTES])}{more}."
        )
    if len(series) > MOST_SERIES:
        by = "on validation data" if view.ranked_on_validation else "by the score in the table"
        yield f"Most figures show the best {MOST_SERIES} of the {len(series)} series, {by}."


def _is_scored_once(series: Series) -> bool:
    scored = (run.rounds[run.measured(series.key)] for run in series.counted_runs)
    return any(len(rounds) == 1 and rounds[0] > 1 for rounds in scored)


def _results(view: View) -> Iterator[Table]:
    key, grid = view.score.parsed, tables.grid(view)
    title = f"{style.describe(key)} {view.score.when}"
    title += ": mean ± standard deviation" * any(r.seeds > 1 for r in view.results)
    crossed = len(grid.columns) > 1 and len(grid.rows) > 1
    if crossed:
        rows = [
            [
                name,
                *(
                    f"{tables.score_text(one)} ({tables.seed_counts(one)})" if one else ""
                    for one in row
                ),
            ]
            for name, row in grid.rows.items()
        ]
        yield Table(figures.RESULTS, f"{title} (seeds)", [grid.corner, *grid.columns], rows)
    statistics = {"Mean of clients": "client_mean", "10th percentile": "p10"}
    statistics |= {"Median": "p50", "90th percentile": "p90"}
    statistics = statistics if view.has("_p50") else {}
    rows = [
        [
            *(one.series.name, tables.score_text(one)),
            *(style.number(one.spread(name).mean, key) for name in statistics.values()),
            tables.seed_counts(one),
        ]
        for one in (view.ranked if len(view.results) > MOST_SERIES else view.results)
    ]
    header = ["Series", "By sample" if statistics else "Score", *statistics, "Seeds"]
    yield Table(figures.RESULTS, title, header, rows, folded=crossed and len(rows) > MOST_SERIES)


def _chosen_metrics(view: View) -> Iterator[Table]:
    """The table of the option `metrics`, as LaTeX has it."""
    if not view.columns:
        return
    blocks = metric_table.blocks(view)
    rows: list[list[str]] = []
    bold: set[tuple[int, int]] = set()
    for row in (row for block in blocks for row in block.rows):
        seeds, notes = tables.row_seed_counts([cell.result for cell in row.cells])
        bold |= {(len(rows), place) for place, cell in enumerate(row.cells, 1) if cell.best}
        cells = zip(row.cells, notes, strict=True)
        rows.append([row.series.name, *(tables.score_text(c.result) + n for c, n in cells), seeds])
    headings = (
        f"{metric_table.heading(column)} {'↑' if column.score.higher_is_better else '↓'}"
        for column in view.columns
    )
    title = f"The chosen scores {view.score.when}, with the best"
    title += " of each setting" * (len(blocks) > 1) + " in bold"
    yield Table(figures.RESULTS, title, ["Series", *headings, "Seeds"], rows, bold=bold)


def _every_score(view: View) -> Iterator[Table]:
    """Each metric on each split and test set, for the series that the figures show."""
    rows = [
        [style.describe(column.score.parsed), *map(tables.score_text, column.results)]
        for column in scoring.every_column(view.shown)
    ]
    header = ["Score", *(result.series.name for result in view.shown)]
    title = f"Every score {view.score.when}"
    yield Table(figures.RESULTS, title, header, rows, folded=len(rows) > _OPEN_ROWS)


def _costs(view: View) -> Iterator[Table]:
    results = [one for one in view.results if one.series.counted_runs or one.series.diverged]
    timed = any(result.series.has("simulated_seconds") for result in results)
    costs = [name for name in TOTALS if timed or name != "simulated_seconds"]
    header, folded = [_COSTS[name][0] for name in costs], len(results) > _OPEN_ROWS
    if view.target is not None:
        key = view.score.parsed
        target = f"{100 * view.target:.6g}%" if is_percentage(key) else f"{view.target:g}"
        rows = [
            [
                one.series.name,
                *(
                    amount(one.to_target(n).mean, _COSTS[n][1]) if one.target_rows else "—"
                    for n in costs
                ),
                f"{len(one.target_rows)} of {len(one.series.counted_runs) + one.series.diverged}",
            ]
            for one in results
        ]
        title = f"{style.describe(key, unit=False)} of {target}: "
        title += "the cost up to the first evaluation that reaches it"
        title += ", over the seeds that do" * any(len(one.series.runs) > 1 for one in results)
        yield Table(figures.COSTS, title, ["Series", *header, "Reached by"], rows, folded=folded)
    rows = [
        [one.series.name, *(amount(one.total(n), _COSTS[n][1]) for n in costs)]
        for one in results
        if one.series.counted_runs
    ]
    yield Table(figures.COSTS, "The cost of a whole run", ["Series", *header], rows, folded=folded)


def _clients(view: View) -> Iterator[Table]:
    key, label = view.score.parsed, style.describe(view.score.parsed)
    for place, (_, result) in enumerate(clients.scored(view)):
        run, round, everyone = result.clients[0]
        whose = f" of {result.series.name}" * (len(view.results) > 1)
        seed = f", in the run {run.name}" * (len(result.series.runs) > 1)
        texts = ["client"] if everyone["group"].null_count == len(everyone) else ["client", "group"]
        rows = [
            [
                *(row[name] or "" for name in texts),
                *(f"{row['num_examples']:,.0f}", style.number(row["value"], key)),
            ]
            for row in clients.worst(result, _WORST).to_pylist()
        ]
        title = f"The worst clients{whose}, among {len(everyone):,} in round {round:,}{seed}"
        header = [*(name.title() for name in texts), "Examples", label]
        yield Table(figures.CLIENTS, title, header, rows, len(texts), folded=place > 0)
        groups = clients.by_group(result)
        rows = [
            [
                *(group.name, amount(group.clients, None), amount(group.examples, None)),
                *(style.number(group.by_sample, key), style.number(group.by_client, key)),
            ]
            for group in groups[:_MOST_GROUPS]
        ]
        title = f"{label}{whose} by group"
        title += f": the worst {len(rows)} of {len(groups):,}" * (len(rows) < len(groups))
        header = ["Group", "Clients", "Examples", "By sample", "Mean of clients"]
        yield Table(figures.CLIENTS, title, header, rows, folded=True)


def _tuning(view: View) -> Iterator[Table]:
    for sweep, title, tried in comparison.grids(view):
        key = view.score_names.parse(sweep.rank_by)
        rows = [
            [
                *(settings.label(row.settings), tables.spread_text(row.score(sweep.rank_by), key)),
                *map(str, (row.rank or "—", row.seeds, row.diverged, row.unfinished)),
                *[row.note] * any(other.note for other in tried),
            ]
            for row in tried
        ]
        header = ["Setting", style.describe(key), "Rank", "Seeds", "Diverged", "Unfinished"]
        header += ["Note"] * any(row.note for row in tried)
        yield Table(
            figures.TUNING, f"The grid of {title or 'the sweep'}", header, rows, folded=True
        )


def _settings(view: View) -> Iterator[Table]:
    series = [result.series for result in view.results]
    known = [one for one in series if one.settings]
    names = settings.differences(one.settings for one in series)

    def cell(name: str, values: Mapping[str, object]) -> str:
        return settings.value_label(values[name]) if name in values else ""

    rows = [[one.name, *(cell(name, one.settings) for name in names)] for one in known if names]
    title, folded = "The settings in which the series differ", len(rows) > _OPEN_ROWS
    yield Table(_SETTINGS, title, ["Series", *names], rows, len(names) + 1, folded)
    shared = {k: v for one in known[:1] for k, v in one.settings.items() if k not in names}
    rows = [[name, cell(name, shared)] for name in shared if shared[name] is not None]
    title = "The settings that they share" if len(known) > 1 else "The settings"
    yield Table(_SETTINGS, title, ["Setting", "Value"], rows, 2, folded=len(known) > 1)
    rows = [
        [
            *(one.name, run.name, run.status),
            *(cell(name, settings.with_client_settings(run.records.config)) for name in SEEDS),
            f"{int(run.rounds.max(initial=0)):,}",
        ]
        for one in series
        for run in one.runs
    ]
    header = ["Series", "Run", "Status", "Seed", "Data seed", "Rounds"]
    yield Table(_SETTINGS, "The runs", header, rows, 3, folded=len(rows) > _OPEN_ROWS)
