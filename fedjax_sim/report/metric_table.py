"""The table with a column for each of several metrics, and which of its cells are the best."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedjax_sim.report import style
from fedjax_sim.report.results import Column, Result
from fedjax_sim.report.series import Series
from fedjax_sim.report.view import View


class Cell(NamedTuple):
    result: Result
    best: bool  # in its column of its block


class Row(NamedTuple):
    series: Series
    label: str  # the series' name, without what the block's title says
    cells: list[Cell]


class Block(NamedTuple):
    """Rows that are compared with one another."""

    title: str  # the setting that the rows share; empty if the table is one block
    rows: list[Row]


def heading(column: Column) -> str:
    """The user's heading for a column, or else its score in words."""
    return style.describe(column.score.parsed) if column.heading is None else column.heading


def blocks(view: View) -> list[Block]:
    """A block for each setting if methods meet in several settings, or else one for all series.

    Methods are compared within a setting, since an easier setting would otherwise take every best.
    """
    by_setting: dict[str, list[int]] = {}
    for index, result in enumerate(view.results):
        by_setting.setdefault(result.series.setting, []).append(index)
    if 1 < len(by_setting) < len(view.results):
        return [_block(view, setting, indices) for setting, indices in by_setting.items()]
    return [_block(view, "", range(len(view.results)))]


def _block(view: View, title: str, indices: Sequence[int]) -> Block:
    columns = [_cells([column.results[index] for index in indices]) for column in view.columns]
    series = [view.results[index].series for index in indices]
    rows = [
        Row(one, one.marked_method if title else one.name, cells)
        for one, *cells in zip(series, *columns, strict=True)
    ]
    return Block(title, rows)


def _cells(results: Sequence[Result]) -> list[Cell]:
    """Marks every mean that is the best as it is printed. A row alone has nothing to beat."""
    # As in a sweep's ranking, a series cannot win by the seeds that did not diverge.
    merits = {
        result: result.score.sign * float(style.number(mean, result.score.parsed))
        for result in results
        if math.isfinite(mean := result.spread().mean) and not result.series.diverged
    }
    best = max(merits.values(), default=math.nan) if len(results) > 1 else math.nan
    return [Cell(result, merits.get(result) == best) for result in results]
