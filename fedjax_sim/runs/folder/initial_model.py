"""The model that `init_from` names. A run folder keeps a copy, which its checkpoints need."""

import os
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.task import Model, Task
from fedjax_sim.engine.checks import fitted_model
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.runs.folder.checkpoints import INITIAL_PARAMS, Checkpoints
from fedjax_sim.runs.model_files import read_model


def initial_model(source: Any, task: Task, out: Path | None) -> Model | None:
    """The model to start from, or None for the one that the seed draws.

    Args:
        source: A run folder, an .npz file, a Model or None.
        task: Whose model it must fit.
        out: The new run's folder. Its copy serves once the source has been deleted.
    """
    if source is None or isinstance(source, Model):
        return source and fitted_model(source, task)
    check_kind("init_from", source, str | os.PathLike, "a run folder, an .npz file or a Model")
    path = Path(source).expanduser()
    if out is not None and path.resolve() in (out.resolve(), (out / files.PARAMS).resolve()):
        raise UsageError(
            f"init_from is the run's own folder {out}. To go on with that run, give it more rounds "
            "and no init_from. To start from its model, choose another out."
        )
    if not path.exists():
        if out is None or not (out / INITIAL_PARAMS).exists():
            raise UsageError(f"init_from: there is no file or folder {path}.")
        path = out / INITIAL_PARAMS
    return read_model(latest_params(RunFolder(path)) if path.is_dir() else path, task)


def latest_params(run: RunFolder) -> Path:
    """The file of a run's final model, or of its last checkpoint's if it has not ended."""
    checkpoints = Checkpoints(run.folder)
    if run.summary:
        return run.folder / files.PARAMS
    if not (saved := checkpoints.rounds()):
        raise UsageError(f"{run.folder} has saved no model yet.")
    return checkpoints.path(saved[-1]) / files.PARAMS
