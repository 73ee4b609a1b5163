"""What a run shows in the terminal."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from fedjax_sim.core.statistics import PERCENTILES
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.resolved import PERSONAL, scored_model, shortfalls
from fedjax_sim.records.scores import ScoreNames

_WATCHED = (
    "train_loss",
    "test_accuracy",
    "finetuned_test_accuracy",
    "test_rmse",
    "test_attack_success",
)
_MODEL_DIAGNOSTICS = ("sharpness", "verification_rate")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # as `print` does, where rich would exit with status 1


def plain_console(*, stderr: bool = False) -> Console:
    """A console that prints users' text as it is, with no markup."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_notes(notes: Iterable[str]) -> None:
    """Prints each note on standard error."""
    for note in notes:
        plain_console(stderr=True).print(note)


@contextmanager
def progress(rounds: int, done: int = 0) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Shows a bar that starts at `done` of `rounds`, and yields a callback for each round's row.

    Without a terminal, as in a job's log, each evaluation prints a line instead.
    """
    console, latest = plain_console(stderr=True), {}
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    with bars.Progress(
        *("Round", *columns, "{task.description}"),
        console=console,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def advance(row: Mapping[str, Any]) -> None:
            latest.update({name: row[name] for name in _WATCHED if name in row})
            text = "  ".join(f"{name} {value:.4f}" for name, value in latest.items())
            bar.update(task, completed=row["round"], description=text)
            if not console.is_terminal and any(name.endswith("_p50") for name in row):
                console.print(f"Round {row['round']}/{rounds}  {text}")

        yield advance


def show_summary(summary: Mapping[str, Any]) -> None:
    """Prints a run's scores and costs from its summary, whose `out` is the run folder."""
    run = RunFolder(summary["out"])
    console, names = plain_console(), run.score_names
    table = Table("", "Weighted by", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Mean", *(f"p{level}" for level in PERCENTILES)):
        table.add_column(heading, justify="right")
    for key in summary:
        split, _, statistic = names.parse(key)
        if statistic == "client_mean" and split not in ("val", "finetuned_val"):
            name = key.removesuffix("_client_mean")
            for label, mean, prefix in (("sample", name, "weighted_p"), ("client", key, "p")):
                keys = (mean, *(f"{name}_{prefix}{level}" for level in PERCENTILES))
                table.add_row(
                    name * (label == "sample"), label, *(_score(summary[k]) for k in keys)
                )
    # A narrow terminal may wrap the lines, but no name or figure is cut short.
    console.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)
    lines = {key: _score(value) for key, value in summary.items() if _has_own_line(key, names)}
    if "positive_label" in summary:
        lines["Positive class"] = summary["positive_label"]
    lines |= {
        "Clients": f"{summary['num_clients']:,}, with {summary['num_examples']:,} examples",
        "Client FLOPs": "unknown: the cost of a step depends on its data, or is hidden from XLA"
        if summary["flops"] is None
        else f"{summary['flops']:.4g} in {summary['local_steps']:,} local steps",
        "Bytes": f"{summary['bytes_up']:,} up, {summary['bytes_down']:,} down",
    }
    if scored_model(run.config) == PERSONAL:
        lines["Scored with"] = "each client's personal model"
    if "simulated_seconds" in summary:
        lines["Simulated time"] = f"{_score(summary['simulated_seconds'])} s"
    if "epsilon" in summary:
        spent = "unbounded" if summary["epsilon"] is None else f"{summary['epsilon']:.4g}"
        lines["Epsilon"] = f"{spent} at delta {summary['dp_delta']:g}"
    if summary.get("best_round") is not None:
        (key,) = (key for key in summary if key.startswith("best_") and key != "best_round")
        best = f"{key.removeprefix('best_')} {_score(summary[key])}"
        lines["Best checkpoint"] = f"round {summary['best_round']}, {best}"
    lines |= {
        "Seconds": ", ".join(
            f"{summary[f'{name}_seconds']:.1f} {name}" for name in ("compile", "train", "eval")
        ),
        "Run folder": summary["out"],
    }
    for name, text in lines.items():
        console.print(f"{name:{max(map(len, lines))}}  {text}")
    for how in shortfalls(summary):
        console.print(f"Warning: this run {how}.")


def _has_own_line(key: str, names: ScoreNames) -> bool:
    """Whether a key is a score without a distribution over clients, and so not in the table."""
    prefix, metric, statistic = names.parse(key)
    if prefix in names.server_prefixes:
        return not names.is_of_class(key)  # those are too many to show
    if prefix == "test" and statistic is None:
        return metric == "forgetting" and metric not in names.metrics
    return (prefix, statistic) == ("test", "client_max") or key in _MODEL_DIAGNOSTICS


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if abs(value) < 100 else f"{value:.4g}"
