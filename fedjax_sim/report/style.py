"""How a report looks: colours, labels with units, numbers, and users' text made safe to draw."""

import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, style, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedjax_sim.records.scores import GLOBAL_MODEL, ScoreKey, is_percentage

# Okabe and Ito's colours, which colour-blind readers tell apart, with grey for their pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#777777")
FAINT = "#CCCCCC"
WIDTH = 9.0  # inches

_DASHES = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_MARKERS = "os^DvPh*"
_SPLITS = {
    "test": "test {}",
    "val": "validation {}",
    "train": "training {}",
    "eval_train": "{} on training data",
    "global_test": "{} on the server's set",
}
_WORDS = {"auroc": "AUROC", "rmse": "RMSE", "mae": "MAE", "f1": "F1", "flops": "FLOPs"}
_PHRASES = {"epsilon": "privacy spent, ε"}
_UNITS = {"rmse": "target's units", "mae": "target's units", "divergence": "squared distance"}
_UNITS |= {"sharpness": "top eigenvalue", "forgetting": "accuracy, 0 to 1"}
# Matplotlib's own font has no Chinese, Japanese or Korean.
_MORE_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),
)


@contextmanager
def styled() -> Iterator[None]:
    """Matplotlib's settings for making or saving a figure. The user's own come back afterwards."""
    settings = {
        "font.size": 9,
        "font.family": _fonts(),
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        "axes.titlesize": 9.5,
        "axes.titley": 1.0,  # else every drawing measures the axes to place it
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "figure.constrained_layout.wspace": 0.05,
        "figure.constrained_layout.hspace": 0.05,
        "grid.color": "#EBEBEB",
        "legend.frameon": False,
        "legend.handlelength": 3,
        "lines.linewidth": 1.6,
        "lines.markersize": 4.5,
        "pdf.fonttype": 42,  # journals refuse Type 3 fonts
        "svg.fonttype": "none",  # the browser sets the text, in any script
        "svg.hashsalt": "fedjax-sim",
    }
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def line_style(index: int) -> dict[str, Any]:
    """The colour, dashes and marker of a series. No two differ by colour alone."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def panels(
    count: int, columns: int = 3, height: float = 3.0, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes, in at most `columns` columns, each row `height` inches high."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH if count > 1 else 6.5, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, math.ceil(count / rows), squeeze=False, **options).flat)
    for axes in grid:  # ticks are most of a figure's drawing time
        axes.locator_params(nbins=5)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """A legend below the axes. The figure grows to make room for it."""
    width, height = figure.get_size_inches()
    labels = [plot_text(label, 160, wrap=int(12 * width)) for _, label in entries]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = int(np.clip(width // (0.75 + 0.07 * longest), 1, len(labels)))
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    columns = math.ceil(len(labels) / math.ceil(len(labels) / columns))
    figure.set_size_inches(width, height + 0.15 + 0.19 * lines)
    figure.legend([one for one, _ in entries], labels, loc="outside lower center", ncols=columns)


def printable(text: str) -> str:
    r"""Text with its control characters spelt out, since neither SVG nor LaTeX can hold them.

    >>> printable("a\tb")
    'a\\tb'
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]", lambda one: repr(one[0])[1:-1], text)


def plot_text(text: str, most: int = 40, wrap: int | None = None) -> str:
    r"""A user's text for a plot, which matplotlib will not take for a formula.

    Args:
        text: Any text.
        most: The most characters to keep. Longer text is cut in the middle.
        wrap: The most characters on a line.

    >>> print(plot_text("$5 to $10"))
    \$5 to \$10
    """
    text = printable(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    return (textwrap.fill(text, wrap) if wrap else text).replace("$", r"\$")


def describe(key: ScoreKey, unit: bool = True) -> str:
    """A score's name in words, and with `unit` its unit.

    >>> describe(ScoreKey("finetuned_val", "accuracy", "p10"))
    'Fine-tuned validation accuracy, p10 (%)'
    >>> describe(ScoreKey("rural_test", "macro_f1", None))
    'Macro F1 on rural'
    >>> describe(ScoreKey("global_model_test", "loss", None))
    "Global model's test loss"
    """
    prefix, metric, statistic = key
    words = _PHRASES.get(metric) or " ".join(_WORDS.get(w, w) for w in metric.split("_") if w)
    if prefix:
        split = prefix.removeprefix("finetuned_").removeprefix(GLOBAL_MODEL)
        if split in _SPLITS:
            whose = "global model's " if prefix.startswith(GLOBAL_MODEL) else "fine-tuned "
            words = whose * (split != prefix) + _SPLITS[split].format(words)
        else:
            words = f"{words} on {prefix.removesuffix('_test')}"
    words += f", {statistic.replace('_', ' ')}" if statistic else ""
    if words.partition(" ")[0].islower():  # a user's "mAP" stays as it is
        words = words[:1].upper() + words[1:]
    units = "%" if is_percentage(key) else _UNITS.get(metric)
    return words + (f" ({units})" if unit and units else "")


def number(value: float, key: ScoreKey) -> str:
    """A value of a score, rounded for a table. Accuracies are in percent.

    >>> [number(0.75812, ScoreKey("test", metric, None)) for metric in ("accuracy", "loss")]
    ['75.8', '0.758']
    """
    if not math.isfinite(value):
        return "—"
    if is_percentage(key):
        return f"{100 * value:.1f}"
    if 0.01 <= abs(value) < 100 or not value:
        return f"{value:.3f}"
    return f"{value:.3g}" if abs(value) < 1 else f"{value:.4g}"


def score_axis(axis: Axis, key: ScoreKey, label: bool = True) -> None:
    """Gives an axis the ticks of a score, and with `label` its name."""
    if label:
        scale = ", logarithmic" * (axis.get_scale() == "log")
        axis.set_label_text(plot_text(describe(key) + scale, 80, wrap=36))
    if is_percentage(key):
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: f"{100 * share:.6g}"))


def count_axis(axis: Axis, label: str) -> None:
    """Gives an axis a label and ticks at whole numbers."""
    axis.set_label_text(label)
    axis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")


def round_axis(axes: Axes) -> None:
    """Makes x an axis of rounds. The axes must hold their data already."""
    last = max(axes.dataLim.x1, 1)
    axes.set_xlim(-0.02 * last, 1.04 * last)
    count_axis(axes.xaxis, "Round")


def time_unit(seconds: float) -> tuple[float, str]:
    """The unit that suits a duration: its length in seconds, and its name."""
    units = ((86400.0, "days"), (3600.0, "h"), (60.0, "min"))
    return next((unit for unit in units if seconds >= 3 * unit[0]), (1.0, "s"))


def amount_axis(axis: Axis, label: str, unit: str = "") -> None:
    """Gives an axis a label and ticks with SI prefixes, such as 20 GB."""
    axis.set_label_text(label)
    if axis.get_scale() == "linear":
        axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    axis.set_major_formatter(ticker.EngFormatter(unit))


def logarithmic(axes: Axes, which: str) -> None:
    """Makes the axis "x" or "y" logarithmic. The axes must hold their data already."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 50 * low else (1, 3) if high < 300 * low else (1,)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=6))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter("{x:,g}")


def remark(axes: Axes, text: str) -> None:
    """Says why a panel is empty."""
    axes.text(0.5, 0.5, text, ha="center", va="center", color="#555555", transform=axes.transAxes)
    axes.tick_params(bottom=False, labelbottom=False)
    axes.grid(False)


@cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["sans-serif", *(name for name in _MORE_FONTS if name in installed)]
