"""The results as a LaTeX tabular for the package booktabs."""

import math
import re
from collections.abc import Iterable, Iterator

from fedjax_sim.report import metric_table, style, tables
from fedjax_sim.report.results import Result
from fedjax_sim.report.view import View

_ESCAPES = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # after a row's end they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "ε": r"$\varepsilon$",  # in the heading of privacy's column; pdfLaTeX has no Greek text
}


def tabular(view: View, maker: str) -> str:
    """Series against metrics if the report has `metrics`, or else method against setting.

    Args:
        view: The report's results.
        maker: The program that the first comment names.
    """
    if view.columns:
        comments, body = _metric_comments(view), _metric_rows(view)
        count = len(view.columns) + 1
    else:
        grid = tables.grid(view)
        score = f"{style.describe(view.score.parsed)} {view.score.when}"
        comments = [f"{score}: mean, standard deviation and (seeds)."]
        body, count = _grid_rows(grid), len(grid.columns)
    lines = [
        f"% Made by {maker}. Needs \\usepackage{{booktabs}}.",
        *(f"% {style.printable(text)}" for text in (*comments, *tables.remarks(view))),
        rf"\begin{{tabular}}{{l{'r' * count}}}",
        r"\toprule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _grid_rows(grid: tables.Grid) -> Iterator[str]:
    yield _row(map(_escape, (grid.corner, *grid.columns)))
    yield r"\midrule"
    for name, results in grid.rows.items():
        cells = (f"{_score(one)} ({tables.seed_counts(one)})" if one else "--" for one in results)
        yield _row([_escape(name), *cells])


def _metric_rows(view: View) -> Iterator[str]:
    arrows = {True: r"$\uparrow$", False: r"$\downarrow$"}
    headings = (
        f"{_escape(metric_table.heading(column))} {arrows[column.score.higher_is_better]}"
        for column in view.columns
    )
    yield _row(["Method", *headings, "Seeds"])
    for block in metric_table.blocks(view):
        yield r"\midrule"
        if block.title:
            width = len(view.columns) + 2
            yield _row([rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_escape(block.title)}}}}}"])
        for row in block.rows:
            seeds, notes = tables.row_seed_counts([cell.result for cell in row.cells])
            cells = (
                _score(cell.result, cell.best) + note
                for cell, note in zip(row.cells, notes, strict=True)
            )
            yield _row([_escape(row.label), *cells, seeds])


def _metric_comments(view: View) -> list[str]:
    score, several = view.score, len(metric_table.blocks(view)) > 1
    chosen_by = f", chosen for {score.key}" if score.best else ""
    comments = [
        f"Mean and standard deviation over seeds {score.when}{chosen_by}.",
        f"Bold is the best of a column{' in each setting' * several}, as printed. A series with a "
        "diverged run is never bold.",
    ]
    for column in view.columns:
        series = [result.series for result in column.results]
        if finetuned := [one.name for one in series if one.key != column.score.key]:
            comments.append(f"{column.score.key} is after fine-tuning for: {'; '.join(finetuned)}.")
    return comments


def _score(result: Result, bold: bool = False) -> str:
    if not math.isfinite(result.spread().mean):
        return "--"
    text = tables.score_text(result).replace("±", r"\pm")
    text = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", text)
    return rf"$\mathbf{{{text}}}$" if bold else f"${text}$"


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape(text: str) -> str:
    return "".join(_ESCAPES.get(mark, mark) for mark in style.printable(text))
