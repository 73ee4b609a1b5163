"""The figure of an asynchronous run: how stale its updates were, and whose they were."""

import numpy as np
from matplotlib.figure import Figure

from fedjax_sim.records.writer import TRAINING
from fedjax_sim.report import style
from fedjax_sim.report.results import Result
from fedjax_sim.report.view import Canvas, View

_MOST_POINTS = 500


def asynchronous(view: View) -> list[tuple[int, Result]]:
    """The shown series that logged a staleness, each with its position."""
    return [(at, one) for at, one in enumerate(view.shown) if one.series.has("max_staleness")]


def staleness(view: View) -> Figure:
    """The distribution of the applied updates' staleness, and each client's share of them."""
    figure, (left, right) = style.panels(2)
    canvas = Canvas(view, figure)
    for index, one in asynchronous(view):
        records = one.series.drawn_runs[0].records
        table = records.clients(["client", "delivered", "staleness"], phase=TRAINING)
        if not len(table) or not len(table := table.filter(table["delivered"])):
            continue
        values, counts = np.unique(table["staleness"].to_numpy(), return_counts=True)
        canvas.line(left, index, one.series.name, values, 100 * counts / len(table))
        counts = np.sort(table["client"].value_counts().field("counts").to_numpy())[::-1]
        ranks = np.unique(np.linspace(0, len(counts) - 1, _MOST_POINTS).round().astype(int))
        canvas.line(right, index, one.series.name, ranks + 1, 100 * counts[ranks] / len(table))
    left.set(xlabel="Staleness, in steps of the server", ylabel="Updates (%)")
    right.set(xlabel="Clients that contributed, the most frequent first", ylabel="Updates (%)")
    for axes in (left, right):
        axes.set_ylim(bottom=0)
        axes.locator_params(axis="x", integer=True)
    return canvas.finish()
