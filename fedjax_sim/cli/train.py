"""`fedjax-sim train`."""

from collections.abc import Sequence
from contextlib import ExitStack

from fedjax_sim.cli import flags, standby
from fedjax_sim.core.errors import DivergedError
from fedjax_sim.core.training import Training
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.config import DataConfig
from fedjax_sim.runs.settings.conditions import Conditions
from fedjax_sim.runs.settings.config import RunConfig, all_settings, declared
from fedjax_sim.runs.settings.options import RunOptions
from fedjax_sim.runs.settings.processes import Hosts

_GROUPS = {
    "Run": RunOptions,
    "Simulation": RunConfig,
    "Training": Training,
    "Data": DataConfig,
    "Conditions": Conditions,
    "Hosts": Hosts,
}


def run(arguments: Sequence[str]) -> None:
    if flags.wants_help(arguments):
        print("Usage: fedjax-sim train [--flagfile=FILE] [flags]")
        for title, group in _GROUPS.items():
            print("", flags.describe(title, declared(group), training_defaults("custom")), sep="\n")
        return
    config = RunConfig.from_settings(flags.parse(arguments, all_settings()))

    # Imported late: JAX takes seconds to start, and help and wrong flags should not wait for it.
    from fedjax_sim.engine.backend import hosts
    from fedjax_sim.report import console
    from fedjax_sim.runs.train import make_run

    job = make_run(config)
    if not hosts.is_writer():
        job.execute()
        return
    console.show_notes(job.simulation.data.notes)
    try:
        if job.status is not None:
            console.show_notes([f"The run in {job.folder} has ended already."])
            summary = job.execute()
        else:
            if job.round:
                console.show_notes([f"Resuming {job.folder} after round {job.round}."])
            with ExitStack() as held:
                if config.options.report:
                    job.delegate_report = held.enter_context(standby.report_process())
                advance = held.enter_context(console.progress(config.options.rounds, job.round))
                summary = job.execute(advance)
    except DivergedError as error:
        kept = f"The rounds before it are in {job.folder}."
        raise DivergedError(f"{error} {kept}", error.round) from None
    except (KeyboardInterrupt, SystemExit):
        if job.status == "stopped":
            again = f"The same command with --out={job.folder} resumes it."
            console.show_notes([f"Stopped and saved after round {job.round}. {again}"])
        raise
    console.show_summary(summary)
