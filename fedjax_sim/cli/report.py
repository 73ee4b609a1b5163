"""`fedjax-sim report`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from fedjax_sim.cli import flags
from fedjax_sim.core.settings import setting


@dataclass(frozen=True)
class Options:
    """Each RUN is a run folder, a sweep folder, or a stat file that LEAF wrote."""

    out: str | None = setting(
        None, "The page (.html), or only the table (.tex or .csv). Default: report.html."
    )
    export: str | None = setting(
        None, "A folder for each figure as PNG and PDF, and the tables as LaTeX and CSV."
    )
    metric: str | None = setting(
        None, "Such as loss, or any column of rounds.csv (default: accuracy, or rmse)."
    )
    metrics: str | None = setting(
        None,
        "The columns of the LaTeX table, with the best of each in bold, as accuracy,loss. The "
        "first is the default of --metric.",
    )
    split: str | None = setting(
        None,
        "Such as val, global_test or a test set's name (default: test, after fine-tuning if there "
        "is any).",
    )
    target: float | None = setting(
        None, "The score whose cost is stated, as 0.75 (default: one that all sound runs reach)."
    )
    at: str = setting(
        "final", "Where a score is taken: final, last:K evaluations, or the best validation round."
    )
    title: str | None = setting(None, "The page's heading.")


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print("Usage: fedjax-sim report RUN... [flags]\n")
        print(flags.describe("report", fields(Options), about=Options.__doc__))
        return
    runs, rest = list[str](), list[str]()
    for before, word in zip(["", *arguments], arguments, strict=False):
        # Every flag takes a value, so the word after one without "=" is no run.
        flag = word.startswith("-") or (before.startswith("--") and "=" not in before)
        (rest if flag else runs).append(word)
    given = Options(**flags.parse(rest, fields(Options)))

    from fedjax_sim.report.report import Report  # late, so that help does not wait for matplotlib

    options = {name: value for name, value in vars(given).items() if name not in ("out", "export")}
    report = Report(*runs, **options)
    if given.out or not given.export:
        print(report.write(given.out or "report.html"))
    if given.export:
        print(*report.export(given.export), sep="\n")
