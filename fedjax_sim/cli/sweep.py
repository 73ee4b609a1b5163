"""`fedjax-sim sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedjax_sim.cli import flags
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import setting
from fedjax_sim.runs.settings.config import all_settings, declared
from fedjax_sim.runs.sweep.design import Design, Job

_USAGE = """\
Usage: fedjax-sim sweep --out=DIR --grid='client_lr=0.01,0.1;seed=0,1,2' [flags of train]
       fedjax-sim sweep --out=DIR --arm=fedavg --arm='fedprox:mu=0.01,0.1' --seeds=0,1,2 [...]

Every flag of `fedjax-sim train` applies to all trials. The same command again resumes."""


@dataclass(frozen=True)
class _Flags:
    grid: list[str] | None = setting(
        None,
        "Flags or hyperparameters with their values, as 'client_lr=0.01,0.1;mu=0,1'. Quote a value "
        'that holds a comma: split="0.8,0.2","0.9,0.1". The value none leaves a setting off.',
    )
    arm: list[str] | None = setting(
        None,
        "NAME or NAME:GRID, once for each arm of a comparison. Its algorithm is the one in its "
        "grid, or else the one that it is named after.",
    )
    across: list[str] | None = setting(
        None, "A grid of conditions, in each of which the arms are tuned and ranked anew."
    )
    seeds: str | None = setting(
        None, "Rerun each arm's best setting on validation data with these seeds, as 0,1,2."
    )
    vary_partition: bool = setting(
        False, "Use each seed as --data_seed too, so that seeds differ in partition and split."
    )
    rank_by: str | None = setting(
        None, "A metric such as loss or accuracy_p10 (default: accuracy, or rmse)."
    )


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print(_USAGE, flags.describe("Sweep", [*declared(_Flags), *declared(Job)]), sep="\n\n")
        return
    settings = flags.parse(arguments, [*declared(_Flags), *declared(Job), *all_settings()])
    own = _Flags(*(settings.pop(one.name, None) for one in declared(_Flags)))
    job = Job(*(settings.pop(one.name, None) for one in declared(Job)))
    if not (out := settings.pop("out", None)):
        raise UsageError("A sweep needs --out, the folder in which the same command resumes it.")
    grid, across = (";".join(map(_unquoted, texts or ())) for texts in (own.grid, own.across))
    folder, arms = Path(out).expanduser(), _arms(own.arm or ())
    design = Design(folder, settings, grid, arms, across, own.seeds, bool(own.vary_partition))

    # Imported late: JAX takes seconds to start, and help and wrong flags should not wait for it.
    from fedjax_sim.engine.backend import hosts
    from fedjax_sim.report import console, sweep_console
    from fedjax_sim.runs.sweep.sweep import Sweeper

    sweeper = Sweeper(design, own.rank_by, job)
    if not hosts.is_writer():
        sweeper.execute()
        return
    console.show_notes(sweeper.notes)
    try:
        found = sweeper.execute(sweep_console.progress)
    except (KeyboardInterrupt, SystemExit):
        console.show_notes([f"Stopped. The same command resumes the sweep in {design.folder}."])
        raise
    sweep_console.show_sweep(found)


def _arms(texts: Sequence[str]) -> dict[str, str]:
    arms: dict[str, str] = {}
    for text in texts:
        name, colon, grid = (part.strip() for part in _unquoted(text).partition(":"))
        if "=" in name and (not colon or "=" not in grid or ";" in name):
            raise UsageError(f"--arm={text} has no name. It reads NAME:GRID, as in fedprox:mu=0,1.")
        if name in arms:
            raise UsageError(f"Two arms are called {name!r}. Give each its own name.")
        arms[name] = grid
    return arms


def _unquoted(text: str) -> str:
    """No shell takes the quotes off a grid that was copied into a flag file."""
    return text[1:-1] if text[:1] in ("'", '"') and text.endswith(text[0]) else text
