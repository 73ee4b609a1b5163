"""The results that every figure and table is made from, and the lines that figures share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fedjax_sim.records.scores import ScoreNames
from fedjax_sim.records.sweeps import Sweep
from fedjax_sim.report import style
from fedjax_sim.report.results import Column, Result, Score
from fedjax_sim.report.series import DIVERGED, Curve, Series

MOST_SERIES = len(style.COLOURS)
_MOST_POINTS = 300
_MOST_MARKERS = 7


@dataclass(frozen=True)
class View:
    """A report's results, and which of them the figures have room for.

    Attributes:
        results: One for each series, of the report's own metric.
        sweeps: The sweeps among the report's sources.
        columns: The scores that the option `metrics` names; empty without that option.
    """

    results: Sequence[Result]
    sweeps: Sequence[Sweep] = ()
    columns: Sequence[Column] = ()

    @cached_property
    def score_names(self) -> ScoreNames:
        """The metrics and further test sets that any of the runs declares."""
        return ScoreNames.union(result.series.score_names for result in self.results)

    @property
    def score(self) -> Score:
        return self.results[0].score

    @property
    def target(self) -> float | None:
        return self.results[0].target

    @property
    def ranked_on_validation(self) -> bool:
        return any(result.series.validation_key for result in self.results)

    @cached_property
    def ranked(self) -> list[Result]:
        """The results, the best first: by validation scores if any series has them."""

        def order(result: Result) -> tuple[bool, float]:
            series = result.series
            key = series.validation_key if self.ranked_on_validation else series.key
            mean = np.mean(result.values(key or "") or np.nan)
            return bool(series.diverged), -self.score.sign * mean if np.isfinite(mean) else np.inf

        return sorted(self.results, key=order)

    @cached_property
    def shown(self) -> list[Result]:
        """The series that get a colour."""
        if len(self.results) > MOST_SERIES:
            return self.ranked[:MOST_SERIES]
        return list(self.results)

    def has(self, suffix: str = "") -> bool:
        """Whether a shown series has the score, or its statistic with a suffix like "_p50"."""
        return any(one.series.has(one.series.key + suffix) for one in self.shown)


@dataclass
class Canvas:
    """Draws series on a figure's axes, and remembers what the legend must explain."""

    view: View
    figure: Figure
    series: dict[str, Artist] = field(default_factory=dict)
    legend_entries: dict[str, Artist] = field(default_factory=dict)

    def line(self, axes: Axes, index: int, name: str, x: Any, y: Any, **options: Any) -> None:
        """Draws the line of the series with colour `index`. A series alone needs no markers."""
        look: dict[str, Any] = (
            style.line_style(index) | {"markevery": _marked(len(x), index)} | options
        )
        if len(self.view.shown) == 1 and len(x) > 1 and "marker" not in options:
            look["marker"] = None
        (line,) = axes.plot(x, y, **look)
        self.series.setdefault(name, line)

    def by_round(
        self, axes: Axes, index: int, series: Series, key: str, name: str | None = None
    ) -> None:
        """Draws a column's mean and range over seeds, and each diverged run up to its end."""
        colour = style.line_style(index)["color"]
        if not series.has(key):
            return
        curve, ending = downsample(series.curve(key)), None if series.counted_runs else DIVERGED
        self.line(axes, index, name or series.name, curve.rounds, curve.mean, gid=ending)
        if len(curve.values) > 1:  # a series alone has percentile bands in its own colour already
            self.seed_band(
                axes, colour if len(self.view.shown) > 1 else "black", curve.rounds, curve
            )
        for run in series.runs:
            if run.status == DIVERGED and len(rows := run.measured(key)):
                own = downsample(Curve(run.rounds[rows], run[key][None, rows]))
                mark: dict[str, Any] = {"marker": "x", "markersize": 7, "linewidth": 0.6}
                axes.plot(own.rounds, own.mean, color=colour, markevery=[-1], gid=DIVERGED, **mark)
                self.legend_entries["Diverged, after its last value"] = Line2D(
                    [], [], color="black", **mark
                )

    def seed_band(self, axes: Axes, colour: str, x: np.ndarray, curve: Curve) -> None:
        """Shades the range over the seeds of `curve`, at the positions `x`."""
        low, high = curve.values.min(axis=0), curve.values.max(axis=0)
        if len(x) == 1:
            axes.vlines(x, low, high, color=colour, alpha=0.25, linewidth=7)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        self.legend_entries["Range over seeds"] = Patch(color="black", alpha=0.18, linewidth=0)

    def uncoloured_series(self, axes: Axes, suffix: str) -> None:
        """Draws the series beyond MOST_SERIES in grey, behind the rest."""
        for result in self.view.ranked[MOST_SERIES:]:
            curve = downsample(result.series.curve(result.series.key + suffix), 60)
            marker = "." if len(curve.rounds) == 1 else None
            look: dict[str, Any] = {"color": style.FAINT, "linewidth": 0.8, "zorder": 1}
            (line,) = axes.plot(curve.rounds, curve.mean, marker=marker, **look)
            self.legend_entries[f"The other {len(self.view.results) - MOST_SERIES}"] = line

    def finish(self) -> Figure:
        """Adds the legend. One series alone needs no name."""
        named = self.series if len(self.view.results) > 1 else {}
        order = {one.series.name: place for place, one in enumerate(self.view.shown)}
        entries = sorted(named.items(), key=lambda entry: order.get(entry[0], 0))
        if entries := [*entries, *self.legend_entries.items()]:
            style.legend(self.figure, [(artist, label) for label, artist in entries])
        return self.figure


def downsample(curve: Curve, most: int = _MOST_POINTS) -> Curve:
    """At most `most` points: the first, the last, and means over equal windows between them."""
    count = len(curve.rounds)
    if count <= most:
        return curve
    starts = np.unique([0, *np.linspace(1, count - 1, most - 1).astype(int)])
    sizes = np.diff([*starts, count])
    rounds, values = (np.add.reduceat(part, starts, axis=-1) / sizes for part in curve)
    return Curve(rounds, values)


def _marked(count: int, index: int) -> list[int]:
    """The few points of a line that get a marker. They differ from one series to the next."""
    step = -(-count // _MOST_MARKERS) or 1
    return list(range(index * step // MOST_SERIES, count, step))
