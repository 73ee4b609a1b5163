"""What the scripts share: their flags, their data and run folders, and their table and figure."""

import csv
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import matplotlib
from absl import app, flags, logging
from cycler import cycler
from matplotlib.figure import Figure

import fedjax_sim as fs
from experiments import scores, stand_ins

SCALES = ("smoke", "cpu", "paper")
# Okabe and Ito's palette, for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS, marker="os^Dvx+"),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "lines.markersize": 4,
    "legend.frameon": False,
}

T = TypeVar("T")


class Result(NamedTuple):
    """An experiment's table and figure. A cell that is not known is None or NaN."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    figure: Figure


class _Reached(Exception):
    """Ends a run from its callback."""


@dataclass(frozen=True)
class Lab:
    """One call of a script. The attributes are its flags."""

    scale: str
    out: Path
    data: Sequence[str] = ()

    def __post_init__(self) -> None:
        for entry in self.data:
            if not any(Path(one).expanduser().exists() for one in (entry, entry.split("=", 1)[-1])):
                raise fs.UsageError(f"--data={entry}: there is no such file or folder.")

    def pick(self, *, smoke: T, cpu: T, paper: T) -> T:
        """The value for this scale."""
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.scale]

    def has(self, name: str) -> bool:
        """Whether a data set is among those of --data, or may be generated or downloaded."""
        return self.scale == "smoke" or not self.data or self._given(name) is not None

    def path(self, name: str) -> Path | None:
        """A data set's files. None leaves it to the library to download them."""
        if self.scale == "smoke":
            return stand_ins.write(name, self.out / "generated")
        if not self.has(name):
            raise fs.UsageError(f"--data has no {name}. Add --data={name}=PATH.")
        return self._given(name)

    def source(self, name: str) -> dict[str, Any]:
        """The settings that load a data set."""
        return {"dataset": name, "data": self.path(name)}

    def train(self, name: str, **settings: Any) -> fs.LoadedRun:
        """Trains or resumes the run of this name, and returns its records."""
        print(f"Run {self.folder(name)}", file=sys.stderr)
        settings.setdefault("report", self.scale != "smoke")
        fs.train(out=self.folder(name), **settings)
        return fs.load_run(self.folder(name))

    def train_until(
        self, name: str, score: str, target: float, *, rounds: int, **settings: Any
    ) -> fs.LoadedRun:
        """As `train`, but it stops at the first evaluation in which `score` meets the target."""

        def stop_at_target(row: Mapping[str, Any]) -> None:
            if row.get(score, 0) >= target:
                raise _Reached

        def reached() -> int | None:
            folder = self.folder(name)
            return (
                scores.first_round(fs.load_run(folder), score, target) if folder.exists() else None
            )

        if reached() is None:
            with suppress(_Reached):
                self.train(name, **settings, rounds=rounds, callback=stop_at_target)
        # This marks a stopped run as finished, and refuses a folder that has other settings.
        return self.train(name, **settings, rounds=reached() or rounds)

    def sweep(self, name: str, **settings: Any) -> Any:
        """Runs or resumes the sweep of this name, and returns it."""
        print(f"Sweep {self.folder(name)}", file=sys.stderr)
        quick: dict[str, Any] = {"report": False} if self.scale == "smoke" else {}
        return fs.sweep(out=self.folder(name), **quick, **settings)

    def folder(self, name: str) -> Path:
        return self.out / "runs" / name

    def _given(self, name: str) -> Path | None:
        named = (
            entry.removeprefix(f"{name}=") for entry in self.data if entry.startswith(f"{name}=")
        )
        inside = (Path(entry, name).expanduser() for entry in self.data)
        found = [*map(Path, named), *(path for path in inside if path.exists())]
        return found[0].expanduser() if found else None


Experiment = Callable[[Lab], Result]


def panels(count: int) -> tuple[Figure, Any]:
    """A figure, and its row of axes."""
    figure = Figure(figsize=(max(6.4, 3.8 * count), 3.6), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def conduct(experiment: Experiment, lab: Lab) -> Result:
    """Runs an experiment, and writes table.csv, table.md, figure.png and figure.pdf."""
    try:
        lab.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise fs.UsageError(f"Cannot make the folder --out={lab.out}: {error.strerror}.") from None
    with matplotlib.rc_context(_STYLE):
        result = experiment(lab)
        for suffix in ("png", "pdf"):
            result.figure.savefig(lab.out / f"figure.{suffix}", dpi=100)
    rows = [[None if _is_nan(cell) else cell for cell in row] for row in result.rows]
    with (lab.out / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([result.columns, *rows])
    lines = [result.columns, ["---"] * len(result.columns), *(map(_spell, row) for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (lab.out / "table.md").write_text(text, encoding="utf-8")
    return result


def main(experiment: Experiment) -> None:
    """Runs a script from the command line, with the exit statuses of `fedjax-sim train`."""
    scale = flags.DEFINE_enum(
        "scale",
        "cpu",
        SCALES,
        "smoke takes seconds, on generated files whatever --data says; cpu takes minutes; paper "
        "has the published settings.",
        module_name=sys.argv[0],
    )
    data = flags.DEFINE_multi_string(
        "data",
        [],
        "A folder with an entry named after each data set, or NAME=PATH for one of them. Without "
        "it, data is downloaded.",
        module_name=sys.argv[0],
    )
    out = flags.DEFINE_string(
        "out",
        None,
        "The folder of results (default: runs/SCRIPT-SCALE). The same one again resumes.",
        module_name=sys.argv[0],
    )

    def run(arguments: Sequence[str]) -> int:
        folder = Path(out.value or f"runs/{Path(arguments[0]).stem}-{scale.value}").expanduser()
        try:
            conduct(experiment, Lab(scale.value, folder, data.value))
        except (fs.UsageError, fs.DivergedError) as error:
            print(error, file=sys.stderr)
            return 2 if isinstance(error, fs.UsageError) else 1
        except KeyboardInterrupt:
            return 130
        print((folder / "table.md").read_text(encoding="utf-8"))
        print(f"The table and the figure are in {folder}.")
        return 0

    logging.set_verbosity(logging.WARNING)  # Orbax logs each step of a save
    app.run(run, flags_parser=_parse)


def _parse(arguments: list[str]) -> list[str]:
    try:
        program, *rest = flags.FLAGS(arguments)
        if rest:
            raise flags.Error(f"Unexpected argument {rest[0]!r}.")
    except flags.Error as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    return [program]


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def _spell(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.4g}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)
