"""`fedjax-sim train`."""

from collections.abc import Sequence

from fedjax_sim.cli import flags
from fedjax_sim.core.errors import DivergedError
from fedjax_sim.core.training import Training
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.config import DataConfig
from fedjax_sim.runs.config import RunConfig, all_settings, declared


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print("Usage: fedjax-sim train [--flagfile=FILE] [flags]")
        for title, group in (("Run", RunConfig), ("Training", Training), ("Data", DataConfig)):
            print("", flags.describe(title, declared(group), training_defaults("custom")), sep="\n")
        return
    config = RunConfig.from_settings(flags.parse(arguments, all_settings()))

    # Imported late: JAX takes seconds to start, and help and wrong flags should not wait for it.
    from fedjax_sim.report import console
    from fedjax_sim.runs.train import Run

    job = Run(config)
    console.show_notes(job.simulation.data.notes)
    try:
        with console.progress(config.rounds) as advance:
            summary = job.execute(advance)
    except DivergedError as error:
        kept = f"The rounds before it are in {job.folder}."
        raise DivergedError(f"{error} {kept}", error.round) from None
    console.show_summary(summary)
