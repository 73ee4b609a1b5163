"""What a sweep shows in the terminal."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich import progress as bars
from rich.table import Table

from fedjax_sim.records.resolved import PERSONAL
from fedjax_sim.records.sweeps import FINAL, RESULTS, Row, Spread, Sweep, Trial, spell
from fedjax_sim.report.console import plain_console

_MOST_ROWS = 40  # of one table; results.csv has all


@contextmanager
def progress(trials: Sequence[Trial]) -> Iterator[Callable[[Trial, Mapping[str, Any]], None]]:
    """Shows one bar for trials that train together, and yields a callback for their rows."""
    console, first = plain_console(stderr=True), trials[0]
    more = f" and {len(trials) - 1} more beside it" if len(trials) > 1 else ""
    console.print(f"Training {first.folder.name}{more}")
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    with bars.Progress(
        "Round", *columns, console=console, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task, reached = bar.add_task("", total=first.rounds), 0

        def advance(trial: Trial, row: Mapping[str, Any]) -> None:
            nonlocal reached
            if row["round"] > reached:  # once a round, and not once for each trial
                reached = row["round"]
                bar.update(task, completed=reached)

        yield advance


def show_sweep(sweep: Sweep) -> None:
    """Prints a sweep's tuning rows and final rows, and remarks on how they were ranked."""
    console = plain_console()
    for title, rows in (("Tuning" if sweep.final else "", sweep.tuning), ("Final", sweep.final)):
        if rows:
            table = _table(
                sweep, rows[:_MOST_ROWS] if len(_by_arm_and_condition(rows)) == 1 else rows
            )
            # A narrow terminal may wrap the lines, but no name or figure is cut short.
            wide = console.options.update_width(10_000)
            console.width = console.measure(table, options=wide).maximum
            console.print(title, table, sep="\n") if title else console.print(table)
            if table.row_count < len(rows):
                console.print(f"... and {len(rows) - table.row_count:,} more rows.")
    for line in _remarks(sweep):
        console.print(line)


def _table(sweep: Sweep, rows: Sequence[Row]) -> Table:
    varied = [{**row.condition, **row.settings} for row in rows]
    names = list(dict.fromkeys(name for one in varied for name in one))
    scores = [sweep.rank_by]
    # Tuning rows show no test score, so that no one is tempted to choose by it.
    if rows[0].stage == FINAL and sweep.score_names.parse(sweep.rank_by).prefix == "val":
        metric = sweep.rank_by.removeprefix("val_")
        scores += [f"{split}_{metric}" for split in ("test", *sweep.score_names.server_prefixes)]
    scores[1:] = [s for s in scores[1:] if any(not math.isnan(r.score(s).mean) for r in rows)]
    counts = ["seeds", "diverged", *(["unfinished"] if any(r.unfinished for r in rows) else [])]
    arms = ["arm"] if rows[0].arm is not None else []
    conditions = list(rows[0].condition)
    # Arms have different settings, which would make a wide table of mostly empty columns.
    columns = conditions if arms else names
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("rank", *arms, *columns, *(["settings"] if arms else [])):
        table.add_column(heading, justify="right" if heading == "rank" else "left")
    for heading in (*scores, *counts):
        table.add_column(heading, justify="right")
    marks = ["model"] * (len({row.model for row in sweep.rows} - {""}) > 1)
    marks += ["note"] * any(row.note for row in rows)
    for heading in marks:
        table.add_column(heading)
    for row, values in zip(rows, varied, strict=True):
        cells = [str(spell(values[name])) for name in columns]
        if row.arm is not None:
            own = (f"{name}={spell(value)}" for name, value in row.settings.items())
            cells = [row.arm, *cells, " ".join(own)]
        table.add_row(
            str(row.rank or "-"),
            *cells,
            *(_spread(row.score(name)) for name in scores),
            *(str(getattr(row, name)) for name in (*counts, *marks)),
        )
    return table


def _by_arm_and_condition(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each arm and condition, by a name for them."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        condition = (f"{name}={spell(value)}" for name, value in row.condition.items())
        found.setdefault(" ".join((row.arm or "", *condition)).strip(), []).append(row)
    return found


def _remarks(sweep: Sweep) -> Iterator[str]:
    direction = "higher" if sweep.higher_is_better else "lower"
    yield f"Ranked by {sweep.rank_by}, where {direction} is better: mean ± deviation over seeds."
    for covers in filter(None, dict.fromkeys(row.spread_covers for row in sweep.rows)):
        arms = dict.fromkeys(row.arm for row in sweep.rows if row.spread_covers == covers)
        others = any(row.spread_covers not in ("", covers) for row in sweep.rows)
        whose = f" of {', '.join(map(str, arms))}" if others and all(arms) else ""
        yield f"The deviation{whose} covers {covers}."
    if any(row.model == PERSONAL for row in sweep.rows):
        yield "Personal models are scored on their own clients' data, unlike a global model."
    yield from sweep.warnings
    names = sweep.score_names
    tests = ("test", *names.server_prefixes)
    warnings = dict.fromkeys(
        tests, "These are test scores, so the best of them flatters its setting."
    )
    warnings["eval_train"] = "These are scores on the training data."
    if warning := warnings.get(names.parse(sweep.rank_by).prefix or ""):
        validated = any(
            names.parse(key).prefix == "val" for row in sweep.rows for key in row.scores
        )
        cause = "" if validated else "There is no validation data (--split takes three fractions). "
        yield cause + warning
    if any(f"finetuned_{sweep.rank_by}" in row.scores for row in sweep.rows):
        yield "Trials that fine-tune are scored after fine-tuning."
    if any(row.diverged for row in sweep.rows):
        yield "A setting with a diverged seed has no rank. Its mean is that of its other seeds."
    for name, rows in _by_arm_and_condition(sweep.tuning).items():
        if rows[0].rank is None and not any(row.unfinished for row in rows):
            yield f"{name or 'The grid'} has no winner: each setting diverged, or lacks the score."
    if left := len({trial.folder for trial in sweep.trials if trial.status == "unfinished"}):
        yield f"Unfinished trials: {left:,}. When no job is running, the same command goes on."
    yield f"Table: {sweep.folder / RESULTS}"


def _spread(spread: Spread) -> str:
    parts = (part for part in spread if not math.isnan(part))
    return " ± ".join(f"{x:.4f}" if abs(x) < 100 else f"{x:.4g}" for x in parts) or "-"
