"""Figures and lists of single clients' scores and FLOPs."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedjax_sim.core.statistics import PERCENTILES
from fedjax_sim.records.scores import ScoreKey, is_percentage
from fedjax_sim.records.writer import TRAINING
from fedjax_sim.report import curves, style
from fedjax_sim.report.results import Result
from fedjax_sim.report.series import Run
from fedjax_sim.report.view import Canvas, View

_BINS = 30
_SIZE_BINS = 12
_QUANTILES = 201
_MOST_DOTS = 600
_MOST_GROUPS = 40
_MOST_MAPS = 4
_MAP_CLIENTS, _MAP_WINDOWS = 20, 20
_MOST_CLASSES, _MOST_EVALUATIONS = 100, 100


class Group(NamedTuple):
    """A group's clients, over all seeds."""

    name: str
    clients: float  # in one run
    examples: float  # in one run
    by_sample: float
    by_client: float


def scored(view: View) -> list[tuple[int, Result]]:
    """The shown series that have scores by client, with the number of their colour.

    A series that has diverged would set the scale, so it is drawn only if there is no other.
    """
    found = [(index, one) for index, one in enumerate(view.shown) if one.clients]
    return [(index, one) for index, one in found if one.series.counted_runs] or found


def worst(result: Result, count: int) -> pa.Table:
    """The first run's `count` worst clients. Of equal scores, the larger client comes first."""
    order = "ascending" if result.score.higher_is_better else "descending"
    keys = [("value", order), ("num_examples", "descending"), ("client", "ascending")]
    table = result.clients[0][2]
    return table.take(pc.select_k_unstable(table, count, keys))


def by_group(result: Result) -> list[Group]:
    """Means of the clients' scores in each group, the worst first."""
    tables = result.clients_by_group
    if not tables:
        return []
    table = pa.concat_tables(tables, promote_options="permissive")
    table = table.append_column("mass", pc.multiply(table["value"], table["num_examples"]))
    sums = table.group_by("group").aggregate(
        [("value", "count"), ("num_examples", "sum"), ("mass", "sum"), ("value", "mean")]
    )
    names = ("group", "value_count", "num_examples_sum", "mass_sum", "value_mean")
    groups = [
        Group(name, clients / len(tables), examples / len(tables), mass / max(examples, 1), mean)
        for name, clients, examples, mass, mean in zip(
            *(sums[name].to_pylist() for name in names), strict=True
        )
    ]
    return sorted(groups, key=lambda group: (result.score.sign * group.by_sample, group.name))


def distribution(view: View) -> Figure:
    """The clients' scores as a histogram or as boxes, and their cumulative distribution."""
    figure, (left, right) = style.panels(2)
    canvas = Canvas(view, figure)
    (_draw_histogram if len(scored(view)) == 1 else _draw_boxes)(canvas, left)
    _draw_cumulative(canvas, right)
    return canvas.finish()


def overview(view: View) -> Figure:
    """The score by round beside its distribution over clients."""
    figure, (left, right) = style.panels(2, height=3.2)
    canvas = Canvas(view, figure)
    title, mean, percentile = curves.WEIGHTINGS[1]
    curves.draw_score(canvas, left, [one.series.key for one in view.shown], mean, percentile)
    left.set_title(title)
    style.score_axis(left.yaxis, view.score.parsed)
    (_draw_histogram if len(view.shown) == 1 else _draw_cumulative)(canvas, right)
    right.set_title(f"Clients {view.score.when}" if view.score.last == 1 else "Clients at the end")
    return canvas.finish()


def client_size(view: View) -> Figure:
    """The clients' scores against their numbers of examples."""
    figure, (axes,) = style.panels(1, height=3.2)
    canvas, results = Canvas(view, figure), scored(view)
    low = max(min(one.pooled_clients[1].min() for _, one in results), 1)
    high = max(one.pooled_clients[1].max() for _, one in results)
    edges = np.unique(np.geomspace(low, high + 1, _SIZE_BINS + 1).round())
    for index, one in results:
        values, sizes = one.pooled_clients
        bins = np.searchsorted(edges, sizes, "right")
        members = [bins == number for number in np.unique(bins)]
        x, y = ([column[own].mean() for own in members] for column in (sizes, values))
        canvas.line(axes, index, one.series.name, x, y, marker=style.line_style(index)["marker"])
        axes.lines[-1].set_markevery(None)
        if len(view.results) == 1:
            canvas.legend_entries["Mean of clients of similar size"] = axes.lines[-1]
            some = np.random.default_rng(0).permutation(len(values))[:_MOST_DOTS]
            label = "A client" if len(some) == len(values) else f"{len(some)} clients at random"
            (canvas.legend_entries[label],) = axes.plot(
                sizes[some], values[some], "o", color="#777777", alpha=0.35, mew=0, ms=3.5, zorder=1
            )
    split = view.score.parsed.prefix or ""
    # LEAF's files give only the size of both splits together.
    whole = not any(run.records.settings for _, one in results for run in one.series.runs)
    kind = {"test": "Test", "val": "Validation"}.get(split.split("_")[-1], "Training")
    label = "Examples on the client" if whole else f"{kind} examples on the client"
    style.count_axis(axes.xaxis, label)
    if high > 10 * low:
        style.logarithmic(axes, "x")
        axes.set_xlabel(f"{label}, logarithmic")
    style.score_axis(axes.yaxis, view.score.parsed)
    return canvas.finish()


def groups(view: View) -> Figure:
    """The mean score in each group, under each weighting."""
    found = [(index, one, by_group(one)) for index, one in scored(view) if one.clients_by_group]
    every = list(dict.fromkeys(group.name for *_, own in found for group in own))
    half = _MOST_GROUPS // 2
    names = every if len(every) <= _MOST_GROUPS else [*every[:half], *every[-half:]]
    figure, grid = style.panels(2, height=1.1 + 0.19 * len(names), sharex=True, sharey=True)
    canvas = Canvas(view, figure)
    for axes, mean, (title, *_) in zip(grid, Group._fields[-2:], curves.WEIGHTINGS, strict=True):
        for index, one, own in found:
            means = {group.name: getattr(group, mean) for group in own}
            x = [means.get(name, np.nan) for name in names]
            look = {"linestyle": "", "markevery": None, "marker": style.line_style(index)["marker"]}
            canvas.line(axes, index, one.series.name, x, range(len(names)), **look)
        axes.set_title(title)
        style.score_axis(axes.xaxis, view.score.parsed)
        if len(names) < len(every):
            axes.axhline(half - 0.5, color="#555555", linewidth=0.8)
    grid[0].set_yticks(range(len(names)), [style.plot_text(name, 36) for name in names], fontsize=8)
    grid[0].set_ylim(len(names) - 0.5, -0.5)
    cut = f"The {half} worst and the {half} best of {len(every):,} groups"
    grid[0].set_ylabel(cut if len(names) < len(every) else "Group")
    return canvas.finish()


def with_flops(view: View) -> list[Result]:
    """The series whose first run has FLOPs by client."""

    def has(run: Run) -> bool:
        first = run.rounds[(run.per_round("flops") > 0) & (run.rounds > 0)][:1].tolist()
        return bool(first and len(run.records.clients(["round"], phase=TRAINING, rounds=first)))

    return [one for one in view.shown if any(map(has, one.series.drawn_runs[:1]))][:_MOST_MAPS]


def client_flops(view: View) -> Figure:
    """Heat maps of the busiest clients' FLOPs by round."""
    results = with_flops(view)
    figure, grid = style.panels(len(results), 2, height=4.0)
    for axes, one in zip(grid, results, strict=True):
        _draw_flops(axes, one.series.drawn_runs[0])
        axes.set_title(style.plot_text(one.series.name, 90, wrap=45) * (len(view.results) > 1))
    return figure


def class_columns(result: Result) -> list[str]:
    """The first run's columns of accuracy by class, on the score's split."""
    start = result.series.key_of("accuracy_class_")
    names = (name for run in result.series.drawn_runs[:1] for name in run.columns)
    of_classes = filter(result.series.score_names.is_of_class, names)
    return [name for name in of_classes if name.startswith(start)][:_MOST_CLASSES]


def classes(view: View) -> Figure:
    """Heat maps of the accuracy on each class by round."""
    results = [one for one in view.shown if class_columns(one)][:_MOST_MAPS]
    figure, grid = style.panels(len(results), 2)
    for axes, one in zip(grid, results, strict=True):
        run, names = one.series.drawn_runs[0], class_columns(one)
        rows = run.measured(names[0])
        rows = rows[_spaced(len(rows), _MOST_EVALUATIONS)]
        image = axes.imshow([run[name][rows] for name in names], "cividis", vmin=0, vmax=1)
        _label_cells(axes.xaxis, [f"{number:,}" for number in run.rounds[rows]], 6)
        _label_cells(axes.yaxis, [name.rpartition("_")[2] for name in names], 15)
        title = style.plot_text(one.series.name, 90, wrap=45) * (len(view.results) > 1)
        axes.set(xlabel="Round", ylabel="Class", title=title, aspect="auto")
        image.set_interpolation("none")
        axes.grid(False)
        accuracy = ScoreKey(one.series.parsed_key.prefix, "accuracy", None)
        style.score_axis(figure.colorbar(image, ax=axes).ax.yaxis, accuracy)
    return figure


def _spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced places, up to the last."""
    return sorted(range(count - 1, -1, -math.ceil(count / most) or -1))


def _label_cells(axis: Axis, labels: list[str], most: int) -> None:
    places = _spaced(len(labels), most)
    axis.set_ticks(places, [labels[place] for place in places])


def _draw_histogram(canvas: Canvas, axes: Axes) -> None:
    ((index, one),) = scored(canvas.view)
    low, high = _score_range(canvas.view)
    values = one.pooled_clients[0]
    counts, edges = np.histogram(values.clip(low, high), _BINS, (low, high))
    shares, widths = 100 * counts / len(values), 0.92 * np.diff(edges)
    axes.bar(edges[:-1], shares, widths, align="edge", color=style.COLOURS[index])
    axes.set_ylabel("Clients in the bin (%)")
    axes.set_title("The last bin holds all that lie beyond" * bool(values.max() > high))
    style.score_axis(axes.xaxis, canvas.view.score.parsed)


def _draw_boxes(canvas: Canvas, axes: Axes) -> None:
    results = scored(canvas.view)
    for place, (index, one) in enumerate(results):
        p10, p25, p50, p75, p90 = np.percentile(one.pooled_clients[0], PERCENTILES)
        look = style.line_style(index)
        axes.plot([p10, p90], [place] * 2, "|", ms=8, color=look["color"], ls=look["linestyle"])
        axes.barh(place, p75 - p25, 0.5, p25, color=look["color"], alpha=0.3)
        axes.plot(p50, place, markersize=7, **look)
    axes.use_sticky_edges = False
    axes.set(ylim=(len(results) - 0.4, -0.6), yticks=[], ylabel="Series")
    axes.set_title("Percentiles 10, 25, 50, 75 and 90 over clients")
    style.score_axis(axes.xaxis, canvas.view.score.parsed)


def _draw_cumulative(canvas: Canvas, axes: Axes) -> None:
    for index, one in scored(canvas.view):
        values = one.pooled_clients[0]
        shares = np.linspace(0, 1, min(len(values) + 1, _QUANTILES))
        ranks = np.maximum(np.round(shares * len(values)).astype(int) - 1, 0)
        x = np.sort(values)[ranks]
        canvas.line(axes, index, one.series.name, x, 100 * shares, drawstyle="steps-post")
    low, high = _score_range(canvas.view)
    axes.set_xlim(low - 0.03 * (high - low), high + 0.03 * (high - low))
    axes.set_ylabel("Clients at or below (%)")
    style.score_axis(axes.xaxis, canvas.view.score.parsed)


def _score_range(view: View) -> tuple[float, float]:
    """The range of the clients' scores. Far outliers lie outside the range."""
    low, near, high = np.transpose(
        [np.quantile(one.pooled_clients[0], [0, 0.99, 1]) for _, one in scored(view)]
    )
    far = high.max() - low.min() > 5 * (near.max() - low.min()) > 0
    ends = low.min(), near.max() if far and not is_percentage(view.score.parsed) else high.max()
    pad = 0.05 * (abs(ends[0]) or 1) * (ends[0] == ends[1])
    return ends[0] - pad, ends[1] + pad


def _draw_flops(axes: Axes, run: Run) -> None:
    """The FLOPs of the clients that spent most, summed over windows of rounds."""
    table = run.records.clients(["client", "round", "flops"], phase=TRAINING)
    last = int(run.rounds[-1])
    table = table.filter(pc.field("flops").is_valid() & (pc.field("round") <= last))
    totals = table.group_by("client").aggregate([("flops", "sum")])
    order = [("flops_sum", "descending"), ("client", "ascending")]
    names = totals["client"].take(pc.select_k_unstable(totals, _MAP_CLIENTS, order))
    table = table.filter(pc.is_in(table["client"], names))
    window = -(-last // _MAP_WINDOWS)
    cells = np.zeros((len(names), -(-last // window)))
    places = (
        pc.index_in(table["client"], names).to_numpy(),
        (table["round"].to_numpy() - 1).clip(0) // window,
    )
    np.add.at(cells, places, table["flops"].to_numpy())
    image = axes.imshow(
        np.ma.masked_equal(cells, 0),
        colormaps["cividis_r"].with_extremes(bad="white"),
        vmin=0,
        aspect="auto",
        interpolation="none",
        extent=(0.5, cells.shape[1] * window + 0.5, len(names) - 0.5, -0.5),
    )
    axes.set_yticks(
        range(len(names)), [style.plot_text(n, 24) for n in names.to_pylist()], fontsize=7.5
    )
    few = f"The {len(names)} busiest of {len(totals):,} clients that trained"
    axes.set_ylabel(few if len(names) < len(totals) else "Client")
    axes.set_xlim(0.5, last + 0.5)
    axes.grid(False)
    style.count_axis(axes.xaxis, "Round")
    bar = axes.figure.colorbar(image, ax=axes)
    style.amount_axis(
        bar.ax.yaxis, f"FLOPs in {window:,} rounds" if window > 1 else "FLOPs in a round"
    )
