"""The list of a report's figures: when each exists, how it is drawn, and what it shows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from fedjax_sim.report import clients, comparison, curves, staleness
from fedjax_sim.report.view import View

LEARNING, COSTS, CLIENTS, DIAGNOSTICS = "Learning", "Costs", "Clients", "Diagnostics"
RESULTS, TUNING = "Results", "Tuning"


class FigureSpec(NamedTuple):
    """One figure: its place on the page, whether runs have its data, and how it is drawn."""

    section: str | None  # of the page; None for a figure that the page leaves out
    exists: Callable[[View], object]
    draw: Callable[[View], Figure]
    caption: str


def _has_several_series(view: View) -> bool:
    return len(view.results) > 1 and view.has()


def _has_loss(view: View) -> bool:
    series = [one.series for one in view.shown]
    known = any(s.has("train_loss") or s.has(s.key_of("loss_p50")) for s in series)
    return known and view.score.key != "train_loss"


def _has_costs(view: View) -> bool:
    return any(one.series.has("bytes") for one in view.shown)


def _other_columns(scores: bool, section: str, caption: str) -> FigureSpec:
    exists = partial(curves.other_columns, scores=scores)
    return FigureSpec(section, exists, partial(curves.columns, scores=scores), caption)


FIGURES = {
    "overview": FigureSpec(None, clients.scored, clients.overview, ""),
    "ranking": FigureSpec(
        RESULTS, _has_several_series, comparison.ranking, "Each series' score in the table."
    ),
    "progress": FigureSpec(
        LEARNING,
        View.has,
        curves.progress,
        "The score by round. Weighted by sample, a client counts once for each of its examples.",
    ),
    "by_setting": FigureSpec(
        LEARNING, curves.has_settings, curves.by_setting, "The methods in each setting."
    ),
    "percentiles": FigureSpec(
        LEARNING,
        lambda view: _has_several_series(view) and view.has("_p50"),
        curves.percentiles,
        "Percentiles of the score over clients, by round.",
    ),
    "loss": FigureSpec(LEARNING, _has_loss, curves.loss, "The task's loss, as a mean, by round."),
    "scores": _other_columns(
        True, LEARNING, "The other metrics, splits and test sets, weighted by sample."
    ),
    "costs": FigureSpec(
        COSTS,
        lambda view: view.has() and _has_costs(view),
        curves.costs,
        "The score against what all clients together have spent since the first round.",
    ),
    "traffic": FigureSpec(
        COSTS,
        _has_costs,
        curves.traffic,
        "The cohort's bytes, and the longest path: the sum over rounds of the slowest client's "
        "FLOPs, for which a synchronous run must wait.",
    ),
    "client_flops": FigureSpec(
        COSTS,
        clients.with_flops,
        clients.client_flops,
        "FLOPs by client and round, in the first run of up to four series. White is idle.",
    ),
    "distribution": FigureSpec(
        CLIENTS, clients.scored, clients.distribution, "The clients' scores, with seeds pooled."
    ),
    "client_size": FigureSpec(
        CLIENTS,
        clients.scored,
        clients.client_size,
        "The mean score of clients of similar size. A small client's own score is noisy.",
    ),
    "groups": FigureSpec(
        CLIENTS,
        lambda view: any(one.clients_by_group for _, one in clients.scored(view)),
        clients.groups,
        "The mean of the clients' scores in each group, with the worst group at the top.",
    ),
    "staleness": FigureSpec(
        CLIENTS,
        staleness.asynchronous,
        staleness.staleness,
        "How stale the applied updates were, and each client's share of them, in the first run.",
    ),
    "diagnostics": _other_columns(
        False, DIAGNOSTICS, "What the algorithms and diagnostics logged."
    ),
    "classes": FigureSpec(
        DIAGNOSTICS,
        lambda view: view.score.parsed.prefix and any(map(clients.class_columns, view.shown)),
        clients.classes,
        "Accuracy by class, in the first run of up to four series.",
    ),
    "tuning": FigureSpec(
        TUNING,
        comparison.grids,
        comparison.tuning,
        "The score that ranks each grid. A best value at an end of its axis calls for a wider one.",
    ),
}
