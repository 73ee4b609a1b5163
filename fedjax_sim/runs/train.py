"""`train`: runs a Simulation, or the one that settings describe, into a run folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records.resolved import shortfalls
from fedjax_sim.runs.folder import resuming
from fedjax_sim.runs.run import Callback, Run
from fedjax_sim.runs.settings.build import make_simulation, settings_of, with_training_defaults
from fedjax_sim.runs.settings.config import SETTING_NAMES, RunConfig, declared
from fedjax_sim.runs.settings.options import RunOptions
from fedjax_sim.runs.settings.processes import connect

_OPTIONS = {"data_seed", *(one.name for one in declared(RunOptions))}


def train(
    simulation: Simulation | None = None, *, callback: Callback | None = None, **settings: Any
) -> dict[str, Any]:
    """Trains, evaluates and saves, as `fedjax-sim train` does. Returns the content of summary.json.

        train(simulation, rounds=50, out="runs/mine")
        train(dataset="mnist", algorithm="fedprox", rounds=50, out="runs/prox")

    The same call again resumes the run in `out`, and one with more `rounds` extends it.

    Args:
        simulation: What to run. Only the settings of the run itself go with it: `rounds`,
            `init_from`, `out`, and those of evaluation and checkpoints.
        callback: Is called with each round's row of rounds.csv, in the process that writes. An
            exception from it stops the run, which is saved first.
        settings: The flags, by name. These may be objects: `data` a FederatedData, `model` anything
            that `make_task` takes, `task` a Task, `loss` and `metrics` as for `make_task`,
            `algorithm` an Algorithm or its factory, `training` a Training, `fleet` a Fleet,
            `devices` a list of JAX devices, and `init_from` a Model.

    Raises:
        UsageError: A setting or the data is wrong, or `out` holds another run, and nothing has
            been written. Or the disk is full, and the last checkpoint is intact.
        DivergedError: The run folder holds the rounds before the one that diverged.
    """
    if simulation is None:
        run = make_run(config := RunConfig.from_settings(settings))
        known = config.own_data.notes if config.own_data else ()  # which the caller has at hand
        for note in run.simulation.data.notes if hosts.is_writer() else ():
            if note not in known:
                logging.getLogger(__name__).warning(note)
        return _execute(run, callback)
    described = settings_of(simulation)
    for name, value in settings.items():
        check_choice("setting", name, SETTING_NAMES)
        if name not in _OPTIONS and value is not None:
            raise UsageError(
                f"{name} cannot change a Simulation that is built already. Put it into the "
                "Simulation's data, task, algorithm or training, or give train only settings."
            )
    training = simulation.training.with_defaults(
        simulation.algorithm.defaults, simulation.task.defaults
    )
    config = RunConfig.from_settings(settings | described | {"training": training})
    return _execute(Run(simulation, config.options, config.settings()), callback)


def make_run(config: RunConfig) -> Run:
    """The Run of some settings. A folder with other settings is refused before any data loads."""
    connect(config.hosts)
    options = config.options
    with hosts.refusing_together():  # one host may lack the data
        earlier = None if options.out is None else resuming.find_run(Path(options.out).expanduser())
        config = config.with_defaults(earlier.defaults_used if earlier else {})
        config = built = with_training_defaults(config)
        if earlier:
            resuming.check_settings(earlier, config.settings())
            recorded = earlier.config.get("resolved", {}).get("chunk_size", 0)
            built = replace(config, chunk_size=config.chunk_size or recorded)  # it affects rounding
        simulation = make_simulation(built)
    return Run(simulation, options, config.settings())


def _execute(run: Run, callback: Callback | None) -> dict[str, Any]:
    summary = run.execute(callback)
    for how in shortfalls(summary) if hosts.is_writer() else ():
        logging.getLogger(__name__).warning(f"The run in {run.folder} {how}.")
    return summary
