"""A report over runs: its figures, its table, and the files that hold them."""

import io
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from matplotlib.figure import Figure

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.records.files import replacing
from fedjax_sim.report import latex, page, scoring, settings, sources, style, tables
from fedjax_sim.report.figures import FIGURES
from fedjax_sim.report.series import Run
from fedjax_sim.report.target import collapsed_runs, common_target
from fedjax_sim.report.view import View

_MAKER = "fedjax-sim report"  # marks every file, so that a report overwrites only a report's files
_MOST_NAMES = 5
# Each pattern must match a whole file, since a user's paper may quote a report's table.
_OWN_CONTENT = {
    ".html": rf'<!DOCTYPE html>.{{,100}}<meta name="generator" content="{_MAKER}">.*',
    ".tex": rf"% Made by {_MAKER}\.[^\n]*\n(%[^\n]*\n)*\\begin\{{tabular\}}.*\\end\{{tabular\}}\s*",
    ".csv": "method,setting,metric,(at,mean,std,seeds|round,client,group|group,clients),.*",
}
# Without dates, the same runs give the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "png": {"Software": _MAKER},
    "pdf": {"Creator": _MAKER, "CreationDate": None},
    "svg": {"Creator": _MAKER, "Date": None},
}


class Report:
    """Figures and tables over one run, several runs or a sweep. It needs no JAX.

    Args:
        given: Run folders, sweep folders, or the stat files that LEAF writes. Runs that differ
            only in their seeds form one series. To form the series yourself, give a mapping from
            each name, or (method, setting), to its folder or folders.
        metric: Such as "loss", or any column of rounds.csv. By default accuracy, or RMSE.
        metrics: The scores that become the columns of the LaTeX table, with the best of each in
            bold: names as for `metric`, in a list, in text with commas, or in a mapping from each
            column's heading. The first is the default of `metric`.
        split: Such as "val", "global_test" or a further test set's name. By default "test", after
            fine-tuning if there is any.
        target: The score whose cost is stated. By default one that every run reaches, but for
            those that have collapsed.
        at: Where a run's score is taken: "final", "last:K" for the mean of the last K evaluations,
            or "best" for the best round on validation data.
        title: The page's heading.

    Raises:
        UsageError: A source cannot be read, or an option does not fit the runs.
    """

    def __init__(
        self,
        *given: sources.Source | sources.Named,
        metric: str | None = None,
        metrics: scoring.Metrics | None = None,
        split: str | None = None,
        target: float | None = None,
        at: str = "final",
        title: str | None = None,
    ) -> None:
        found = sources.load(given)
        named = scoring.parse_metrics(metrics)
        metric = metric or next((name for _, name in named), None)
        scored = scoring.main_results(found.series, metric, split, at, target)
        if target is None:  # from the shown series only: a grid's worst would set it too low
            collapsed = collapsed_runs(scored)
            target = common_target(View(scored).shown, collapsed)
            found.notes += _target_notes(collapsed)
        scored = [replace(one, target=target) for one in scored]
        columns = [scoring.metric_column(scored, name, split, heading) for heading, name in named]
        self._view = View(scored, found.sweeps, columns)
        self._notes = found.notes
        self._title = title or _title(given, self._view)

    @cached_property
    def results(self) -> pa.Table:
        """A row for each series and metric: the score over seeds, its percentiles, and costs."""
        return tables.results(self._view)

    @cached_property
    def figure_names(self) -> tuple[str, ...]:
        """The figures for which these runs have the data."""
        return tuple(name for name, kind in FIGURES.items() if kind.exists(self._view))

    def figure(self, name: str) -> Figure:
        """Draws one of `figure_names` as a new matplotlib Figure, without pyplot."""
        if name in FIGURES and name not in self.figure_names:
            raise UsageError(
                f"These runs have no data for the figure {name}. They have for: "
                f"{', '.join(self.figure_names) or 'none'}."
            )
        check_choice("figure", name, self.figure_names)
        with style.styled():
            return FIGURES[name].draw(self._view)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Writes the page to an .html file, or the table to a .tex or .csv file."""
        makers: dict[str, Callable[[], str]] = {
            "html": self._page,
            "tex": partial(latex.tabular, self._view, _MAKER),
            "csv": partial(tables.results_csv, self._view),
        }
        return _write(path, makers[_format(path, tuple(makers))])

    def write_figure(self, name: str, path: str | os.PathLike[str], dpi: float = 150) -> Path:
        """Writes the figure `name` to a .png, .pdf or .svg file, with `dpi` dots an inch."""
        kind = _format(path, tuple(_METADATA))
        return _write(path, lambda: _picture(self.figure(name), kind, dpi))

    def export(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each figure as PNG and PDF, table.tex, table.csv, and the lists of clients."""
        folder = Path(folder)
        jobs: dict[str, Callable[[Path], Path]] = {"table.tex": self.write, "table.csv": self.write}
        for name, figure, make in (
            ("worst_clients.csv", "distribution", tables.worst_csv),
            ("groups.csv", "groups", tables.groups_csv),
        ):
            if figure in self.figure_names:
                jobs[name] = partial(_write, make=partial(make, self._view))
        for name in self.figure_names:
            jobs |= dict.fromkeys((f"{name}.png", f"{name}.pdf"), partial(self.write_figure, name))
        for name in jobs:
            _check_replaceable((folder / name).expanduser())
        return [job(folder / name) for name, job in jobs.items()]

    def _page(self) -> str:
        names = [name for name in self.figure_names if FIGURES[name].section]
        pictures = {name: _picture(self.figure(name), "svg", 72) for name in names}
        return page.render(self._view, self._title, self._notes, pictures, _MAKER)


def _title(given: tuple[Any, ...], view: View) -> str:
    if len(given) == 1 and isinstance(given[0], str | os.PathLike):
        return Path(given[0]).expanduser().resolve().name
    datasets = dict.fromkeys(one.series.settings.get("dataset") for one in view.results)
    return f"Runs on {', '.join(map(settings.value_label, datasets))}" if all(datasets) else "Runs"


def _target_notes(collapsed: list[Run]) -> list[str]:
    names = [run.name for run in collapsed[:_MOST_NAMES]]
    names += [f"and {len(collapsed) - _MOST_NAMES} more"] * (len(collapsed) > _MOST_NAMES)
    note = f"A run that has collapsed, or learned little, sets no target: {'; '.join(names)}."
    return [note] if collapsed else []


def _format(path: str | os.PathLike[str], formats: tuple[str, ...]) -> str:
    if (kind := Path(path).suffix.lower()[1:]) not in formats:
        raise UsageError(f"The name {path} must end in one of .{', .'.join(formats)}.")
    return kind


def _picture(figure: Figure, kind: str, dpi: float) -> bytes:
    content = io.BytesIO()
    with style.styled():
        # Laid out here, since `savefig` would draw the whole figure once more to do it.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(content, format=kind, dpi=dpi, metadata=_METADATA[kind])
    return content.getvalue()


def _check_replaceable(path: Path) -> None:
    try:
        content = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    own = _OWN_CONTENT.get(path.suffix.lower(), f".*{_MAKER}.*")
    if content and not re.fullmatch(own.encode(), content, re.DOTALL):
        raise UsageError(f"{path} exists already, and is not a report's. Choose another name.")


def _write(path: str | os.PathLike[str], make: Callable[[], str | bytes]) -> Path:
    path = Path(path).expanduser()
    _check_replaceable(path)
    content = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    return path
