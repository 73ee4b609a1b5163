"""Figures of scores by round and against costs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedjax_sim.records.scores import ScoreKey, is_percentage
from fedjax_sim.report import style
from fedjax_sim.report.series import COSTS, DIVERGED, Curve, Series
from fedjax_sim.report.view import MOST_SERIES, Canvas, View, downsample

# The title, the suffix of the mean, and how the suffixes of the percentiles begin.
WEIGHTINGS = (
    ("Weighted by sample", "", "_weighted_p"),
    ("Each client counts once", "_client_mean", "_p"),
)
_AMOUNTS = {
    "bytes": ("Bytes sent, up and down", "B"),
    "flops": ("Client FLOPs", ""),
    "simulated_seconds": ("Simulated time", None),
    "epsilon": (style.describe(ScoreKey(None, "epsilon", None)), None),
}
_NOT_DIAGNOSTICS = {
    *("round", "clients", "delivered", "local_steps", "examples_trained", "train_loss"),
    *(name for parts in COSTS.values() for name in parts),
}
_MOST_PANELS = 12
_WIDE = 100  # values further apart than this factor get a logarithmic axis


def progress(view: View) -> Figure:
    """The score by round, under each weighting."""
    weightings = WEIGHTINGS if view.has("_p50") else WEIGHTINGS[:1]
    figure, grid = style.panels(len(weightings), sharey=True)
    canvas = Canvas(view, figure)
    for axes, (title, mean, percentile) in zip(grid, weightings, strict=True):
        canvas.uncoloured_series(axes, mean)
        draw_score(canvas, axes, [one.series.key for one in view.shown], mean, percentile)
        axes.set_title(title if len(grid) > 1 else "")
    _finish_rounds(grid, view.score.parsed)
    return canvas.finish()


def loss(view: View) -> Figure:
    """The loss on the score's split under each weighting, and the training loss."""
    keys = [one.series.key_of("loss") for one in view.shown]
    scored = any(one.series.has(f"{key}_p50") for one, key in zip(view.shown, keys, strict=True))
    trained = any(one.series.has("train_loss") for one in view.shown)
    figure, grid = style.panels(2 * scored + trained)
    canvas = Canvas(view, figure)
    if scored:
        grid[1].sharey(grid[0])
        for axes, (title, mean, percentile) in zip(grid, WEIGHTINGS, strict=False):
            draw_score(canvas, axes, keys, mean, percentile)
            axes.set_title(title)
        grid[1].tick_params(labelleft=False)
        _finish_rounds(grid[:2], ScoreKey(view.score.parsed.prefix, "loss", None))
    if trained:
        _draw_column(canvas, grid[-1], "train_loss")
        grid[-1].set_title("On the round's batches")
    return canvas.finish()


def percentiles(view: View) -> Figure:
    """Three percentiles of the score over clients by round, under each weighting."""
    figure, grid = style.panels(6, height=2.5, sharey=True)
    canvas = Canvas(view, figure)
    for row, (title, _, percentile) in zip((grid[:3], grid[3:]), WEIGHTINGS, strict=True):
        for axes, level in zip(row, (10, 50, 90), strict=True):
            for index, one in enumerate(view.shown):
                canvas.by_round(axes, index, one.series, f"{one.series.key}{percentile}{level}")
            axes.set_title(f"{level}th percentile\n{title}")
        _finish_rounds(row, view.score.parsed)
    return canvas.finish()


def methods_and_settings(view: View) -> tuple[list[str], list[str]]:
    """The series' different methods, and their different settings."""
    series = [result.series for result in view.results]
    methods, settings = (
        list(dict.fromkeys(getattr(one, name) for one in series))
        for name in ("marked_method", "setting")
    )
    return methods, settings


def has_settings(view: View) -> bool:
    """Whether there are several methods and settings, and few enough for `by_setting`."""
    methods, settings = methods_and_settings(view)
    return 1 < len(methods) <= MOST_SERIES and 1 < len(settings) <= _MOST_PANELS and view.has()


def by_setting(view: View) -> Figure:
    """The score by round, with a panel for each setting and a line for each method."""
    methods, settings = methods_and_settings(view)
    figure, grid = style.panels(len(settings), height=2.7, sharey=True)
    canvas = Canvas(view, figure)
    for axes, setting in zip(grid, settings, strict=True):
        for one in (result.series for result in view.results):
            if one.setting == setting:
                method = one.marked_method
                canvas.by_round(axes, methods.index(method), one, one.key, method)
        axes.set_title(style.plot_text(setting, 100, wrap=34))
    _finish_rounds(grid, view.score.parsed)
    return canvas.finish()


def costs(view: View) -> Figure:
    """The score against each cumulative cost."""
    series = [one.series for one in view.shown]
    names = [n for n in _AMOUNTS if n in ("bytes", "flops") or any(s.has(n) for s in series)]
    figure, grid = style.panels(len(names), sharey=True)
    canvas = Canvas(view, figure)
    for axes, name in zip(grid, names, strict=True):
        label, unit = _AMOUNTS[name]
        scale = 1.0
        if name == "simulated_seconds":
            scale, word = style.time_unit(
                max(one.curve(name).mean.max(initial=0) for one in series)
            )
            label = f"{label} ({word})"
        missing = _draw_against(canvas, axes, series, name, scale)
        if unit is not None:
            style.amount_axis(axes.xaxis, label, unit)
        axes.set_xlabel(label + ", logarithmic" * (axes.get_xscale() == "log"))
        if len(missing) == len(series):
            style.remark(axes, "Unknown")
            continue
        if missing:
            axes.set_title(style.plot_text(f"Unknown or none: {'; '.join(missing)}", 100, wrap=36))
        if view.target is not None:
            line = axes.axhline(view.target, color="#555555", linewidth=0.8, linestyle="--")
            canvas.legend_entries["Target"] = line
    _finish_scores(grid, view.score.parsed)
    return canvas.finish()


def traffic(view: View) -> Figure:
    """Bytes up and down by round, and the longest path's FLOPs."""
    figure, grid = style.panels(3, height=2.7)
    canvas = Canvas(view, figure)
    for axes, key, title, label, unit in (
        (grid[0], "bytes_up", "Clients to server", "Bytes in a round", "B"),
        (grid[1], "bytes_down", "Server to clients", "Bytes in a round", "B"),
        (grid[2], "longest_path_flops", "The longest path", "Slowest clients' FLOPs so far", ""),
    ):
        for index, one in enumerate(view.shown):
            canvas.by_round(axes, index, one.series, key)
        axes.set_title(title)
        top = max(axes.dataLim.y1, 4)
        axes.set_ylim(-0.03 * top, 1.08 * top)
        style.round_axis(axes)
        style.amount_axis(axes.yaxis, label, unit)
        if not axes.lines:
            style.remark(axes, "Unknown")
            axes.set_yticks([])
    return canvas.finish()


def other_columns(view: View, scores: bool) -> list[str]:
    """The columns that no other figure shows: the task's other scores, or the diagnostics."""
    series = [one.series for one in view.shown]
    runs = [run for one in series for run in one.runs]
    columns = {name: parsed for run in runs for name, parsed in run.parsed_columns.items()}
    # LEAF's files declare no metrics, but only a metric has percentiles.
    metrics = {parsed.metric for parsed in columns.values() if parsed.statistic == "p50"}
    metrics.update(view.score_names.metrics)
    drawn = {one.key for one in series}
    drawn |= {one.key_of("loss") for one in series if one.has(one.key_of("loss_p50"))}
    return [
        name
        for name, parsed in columns.items()
        if name not in _NOT_DIAGNOSTICS | drawn
        and parsed.statistic in (None, "client_max")
        and not view.score_names.is_of_class(name)
        and (parsed.prefix is not None and parsed.metric in metrics) == scores
        and any(one.has(name) for one in series)
    ]


def columns(view: View, scores: bool) -> Figure:
    """A panel for each of `other_columns`. Only the diagnostics are limited in number."""
    keys = other_columns(view, scores)[: None if scores else 2 * _MOST_PANELS]
    figure, grid = style.panels(len(keys), height=2.6)
    canvas = Canvas(view, figure)
    for axes, key in zip(grid, keys, strict=True):
        _draw_column(canvas, axes, key)
    return canvas.finish()


def draw_score(canvas: Canvas, axes: Axes, keys: Sequence[str], mean: str, percentile: str) -> None:
    """Draws each series' mean by round. A series alone gets its clients' percentiles as bands.

    Args:
        canvas, axes: Where to draw.
        keys: The column of each shown series.
        mean, percentile: The suffixes of one of WEIGHTINGS.
    """
    shown = canvas.view.shown
    if len(shown) == 1 and shown[0].series.has(f"{keys[0]}{percentile}50"):
        _draw_bands(canvas, axes, shown[0].series, keys[0], mean, percentile)
    else:
        for index, (one, key) in enumerate(zip(shown, keys, strict=True)):
            canvas.by_round(axes, index, one.series, key + mean)
    style.round_axis(axes)


def _draw_bands(
    canvas: Canvas, axes: Axes, series: Series, key: str, mean: str, percentile: str
) -> None:
    colour = style.COLOURS[0]

    def level(number: int) -> Curve:
        return downsample(series.curve(f"{key}{percentile}50", f"{key}{percentile}{number}"))

    canvas.legend_entries["Mean"] = Line2D([], [], color=colour)
    median = level(50)
    lone = len(median.rounds) == 1
    (canvas.legend_entries["Median"],) = axes.plot(
        median.rounds, median.mean, color="black", linestyle=":", marker="_" * lone, markersize=12
    )
    for low, high, shade in ((10, 90, "#DCEAF4"), (25, 75, "#B0D1E7")):
        band = median.rounds, level(low).mean, level(high).mean
        canvas.legend_entries[f"Percentiles {low} to {high}"] = (
            axes.vlines(*band, color=shade, linewidth=12, zorder=1)
            if lone
            else axes.fill_between(*band, color=shade, linewidth=0)
        )
    canvas.by_round(axes, 0, series, key + mean)


def _draw_column(canvas: Canvas, axes: Axes, key: str) -> None:
    for index, one in enumerate(canvas.view.shown):
        canvas.by_round(axes, index, one.series, key)
    _finish_rounds([axes], canvas.view.score_names.parse(key))


def _draw_against(
    canvas: Canvas, axes: Axes, series: Sequence[Series], cost: str, scale: float
) -> list[str]:
    """Draws the score against a cost, and returns the names of the series that have no line."""
    spent = [downsample(one.curve(one.key, cost)).mean / scale for one in series]
    spent = [np.where(np.isinf(x), np.nan, x) for x in spent]  # as epsilon is without noise
    ends = [np.nanmax(x) for x in spent if np.any(x > 0)]
    wide = bool(ends) and max(ends) > _WIDE / 10 * min(ends)
    missing = []
    for index, (one, x) in enumerate(zip(series, spent, strict=True)):
        curve, known = downsample(one.curve(one.key)), x > 0 if wide else np.isfinite(x)
        if not known.any():
            missing.append(one.name)
            continue
        canvas.line(
            axes,
            index,
            one.name,
            x[known],
            curve.mean[known],
            gid=None if one.counted_runs else DIVERGED,
        )
        if len(curve.values) > 1:
            part = Curve(curve.rounds[known], curve.values[:, known])
            canvas.seed_band(axes, style.line_style(index)["color"], x[known], part)
    if wide:
        style.logarithmic(axes, "x")
    else:
        end = max(ends, default=4)
        axes.set_xlim(-0.02 * end, 1.05 * end)
    return missing


def _finish_rounds(grid: Sequence[Axes], key: ScoreKey) -> None:
    for axes in grid:
        style.round_axis(axes)
    _finish_scores(grid, key)


def _finish_scores(grid: Sequence[Axes], key: ScoreKey) -> None:
    """Scales and labels a shared y axis, so that a diverged loss does not flatten the others."""
    lines = [line for axes in grid for line in axes.lines]
    every, stable = (
        np.concatenate([[], *(line.get_ydata() for line in own)])
        for own in (lines, [line for line in lines if line.get_gid() != DIVERGED])
    )
    if len(every) and 0 < _WIDE * every.min() < every.max() and not is_percentage(key):
        exploded = len(stable) and every.max() > _WIDE * stable.max()
        grid[0].set_ylim(every.min() / 2, 10 * stable.max() if exploded else 2 * every.max())
        style.logarithmic(grid[0], "y")
    for axes in grid:
        spec = axes.get_subplotspec()
        style.score_axis(axes.yaxis, key, axes is grid[0] or bool(spec and spec.is_first_col()))
