"""Figures that compare many settings at once: the ranking, and a sweep's tuning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_sim.records.sweeps import Row, Sweep
from fedjax_sim.report import settings, style
from fedjax_sim.report.view import MOST_SERIES, Canvas, View

_MOST_RANKED = 48
_MOST_PANELS = 24


def ranking(view: View) -> Figure:
    """Each series' mean and seeds, the best at the top."""
    results = view.ranked[:_MOST_RANKED]
    figure, (axes,) = style.panels(1, height=1.0 + 0.2 * len(results))
    figure.set_figwidth(style.WIDTH)
    canvas = Canvas(view, figure)
    for place, result in enumerate(results):
        values = result.values(result.series.key)
        if values and np.isfinite(values).all():
            (canvas.legend_entries["Mean"],) = axes.plot(
                np.mean(values), place, "o", color=style.COLOURS[0]
            )
        else:
            why = "diverged" if result.series.diverged else "no score"
            axes.text(0.01, place, why, va="center", transform=axes.get_yaxis_transform())
        if len(values) > 1:
            places = [place] * len(values)
            (canvas.legend_entries["A seed"],) = axes.plot(
                values, places, "|", color="black", markersize=8
            )
    labels = [style.plot_text(result.series.name, 64) for result in results]
    axes.set_yticks(range(len(results)), labels, fontsize=8)
    axes.set_ylim(len(results) - 0.5, -0.5)
    whose = f"The best {len(results)} of {len(view.results)}, in" * (
        len(results) < len(view.results)
    )
    by = "validation scores" if view.ranked_on_validation else "these scores"
    axes.set_title(f"{whose or 'In'} the order of {by}")
    style.score_axis(axes.xaxis, view.score.parsed)
    return canvas.finish()


def grids(view: View) -> list[tuple[Sweep, str, list[Row]]]:
    """Each group of tuning rows that were ranked together, with its sweep and a title."""
    found = []
    for sweep in view.sweeps:
        groups: dict[str, list[Row]] = {}
        for row in sweep.tuning:
            groups.setdefault(settings.grouping_key([row.arm, row.condition]), []).append(row)
        for first, *others in groups.values():
            parts = (settings.value_label(first.arm or ""), settings.label(first.condition))
            if others:
                found.append((sweep, ", ".join(filter(None, parts)), [first, *others]))
    return found


def tuning(view: View) -> Figure:
    """A panel for each of `grids`: the ranking score against the settings that were tried."""
    found = grids(view)[:_MOST_PANELS]
    crowded = any(len(_varied(rows)) > 1 for *_, rows in found)
    figure, grid = style.panels(len(found), 2 if crowded else 3)
    canvas = Canvas(view, figure)
    for axes, (sweep, title, rows) in zip(grid, found, strict=True):
        _draw_grid(canvas, axes, rows, sweep.rank_by)
        axes.set_title(style.plot_text(title, 100, wrap=34))
        style.score_axis(axes.yaxis, view.score_names.parse(sweep.rank_by))
    return canvas.finish()


def _varied(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """The values of each setting that has several."""
    names = dict.fromkeys(name for row in rows for name in row.settings)
    values = {n: {repr(row.settings.get(n)): row.settings.get(n) for row in rows} for n in names}
    return {name: list(own.values()) for name, own in values.items() if len(own) > 1}


def _draw_grid(canvas: Canvas, axes: Axes, rows: Sequence[Row], key: str) -> None:
    """The setting with the most values runs along x, and the others' values each get a line."""
    varied = _varied(rows)
    along = max(varied, key=lambda name: len(varied[name]))
    numeric = all(isinstance(value, int | float) for value in varied[along])
    steps = sorted(varied[along], key=None if numeric else settings.value_label)
    lines: dict[str, np.ndarray] = {}  # the best line first, as the rows are
    for row in rows:
        label = settings.label({name: row.settings.get(name) for name in varied if name != along})
        place, score = steps.index(row.settings.get(along)), row.score(key).mean
        lines.setdefault(label, np.full(len(steps), np.nan))[place] = (
            np.nan if row.diverged else score
        )
        if row.rank == 1:
            (canvas.legend_entries["Best"],) = axes.plot(
                place, score, "o", color="black", fillstyle="none", markersize=12, zorder=3
            )
        if row.diverged:
            (canvas.legend_entries["Diverged"],) = axes.plot(
                place, 0, "kx", markersize=7, transform=axes.get_xaxis_transform(), clip_on=False
            )
    coloured = sorted(list(lines)[:MOST_SERIES])
    for label in lines.keys() - set(coloured):
        axes.plot(lines[label], ".-", color=style.FAINT, linewidth=0.8, zorder=1)
    drawn = [axes.plot(lines[label], **style.line_style(i))[0] for i, label in enumerate(coloured)]
    if len(lines) > 1:
        labels = [style.plot_text(label, 44, wrap=22) for label in coloured]
        axes.legend(drawn, labels, fontsize=7.5, loc="center left", bbox_to_anchor=(1, 0.5))
    places = range(0, len(steps), -(-len(steps) // 12))
    labels = [style.plot_text(settings.value_label(steps[place]), 16) for place in places]
    slanted = len("  ".join(labels)) > 28
    axes.set_xticks(places, labels, rotation=45 * slanted, ha="right" if slanted else "center")
    axes.set(xlabel=style.plot_text(along), xlim=(-0.4, len(steps) - 0.6), ymargin=0.1)
