"""The model that `init_from` names. A run folder keeps a copy, which its checkpoints need."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.task import LORA_A, LORA_B, Model
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.engine.checks import fitted_model
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.models.transformer.peft_files import Adapter
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder, read_json
from fedjax_sim.runs.adapter import adapter_arrays, adapter_at, warn_of_other_base
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.description import preprocessing_of
from fedjax_sim.runs.folder.resuming import check_frozen
from fedjax_sim.runs.frozen import frozen_fingerprint, frozen_weights_in
from fedjax_sim.runs.model_files import read_model

_AB = (LORA_A, LORA_B)
_CODINGS = {"feature": "feature_names", "class": "label_names", "token": "vocabulary"}
# Two samples of one population are standardized a little differently, which training soon mends.
_MOST_DISTANCE = 0.5
_Scaling = tuple[np.ndarray, np.ndarray]  # scale and shift


def initial_model(source: Any, simulation: Simulation, out: Path | None) -> Model | None:
    """The model to start from, or None for the one that the seed draws.

    Args:
        source: A run folder, an .npz file, an adapter of PEFT, a Model or None.
        simulation: Whose task and data it must fit.
        out: The new run's folder. Its copy serves once the source has been deleted.
    """
    task = simulation.task
    if source is None or isinstance(source, Model):
        return source and _completed(source, simulation)
    check_kind("init_from", source, str | os.PathLike, "a run folder, an .npz file or a Model")
    path = Path(source).expanduser()
    results = ("", files.PARAMS, files.ADAPTER)
    if out is not None and path.resolve() in [(out / name).resolve() for name in results]:
        raise UsageError(
            f"init_from is the run's own folder {out}. To go on with that run, give it more rounds "
            "and no init_from. To start from its model, choose another out."
        )
    if adapter := adapter_at(source):
        run = (path if path.is_dir() else path.parent).resolve().parent
        if path.exists() and (run / files.PREPROCESSING).exists():
            _check_coding(run, "a copy of the adapter elsewhere", preprocessing_of(simulation))
        return _adapted(adapter, simulation)
    if not path.exists():
        if out is None or not (out / files.INITIAL_PARAMS).exists():
            raise UsageError(f"init_from: there is no file or folder {path}.")
        path = out / files.INITIAL_PARAMS
    file = _latest_params(RunFolder(path)) if path.is_dir() else path
    model = read_model(file, task, whole=not task.lora)
    if path.is_dir():
        _check_coding(path, file, preprocessing_of(simulation))
        if base := frozen_weights_in(path, task):
            model = model._replace(buffers=model.buffers | base.buffers)
        elif RunFolder(path).config.get("resolved", {}).get("frozen"):
            advice = f"To start from those weights all the same, give {file}."
            check_frozen(RunFolder(path), frozen_fingerprint(task), advice)
    return _completed(model, simulation) if task.frozen else model


def _adapted(adapter: Adapter, simulation: Simulation) -> Model:
    """The model that the seed draws, with the adapter's arrays in place of its own."""
    task = simulation.task
    given = adapter_arrays(adapter, task)
    frozen = {name: task.frozen[name] for name in given if name in task.frozen}
    for name, values in frozen.items():
        if not np.array_equal(values, given[name].astype(values.dtype)):
            raise UsageError(
                f"init_from: {adapter.name} changes {name}, which is frozen in this Simulation. "
                "Give train the settings in its place, or let that array train."
            )
    warn_of_other_base(adapter, task)
    params, buffers = task.init(jax.random.key(simulation.seed))
    params = {name: jnp.asarray(given.get(name, own), own.dtype) for name, own in params.items()}
    return Model(params, buffers | frozen)


def _completed(model: Model, simulation: Simulation) -> Model:
    """`model`, with new adapters if it has none, and with its frozen weights among its buffers."""
    task, given = simulation.task, model.params | model.buffers
    adapters = [
        f"{layer}/{one}" for layer in (task.lora.kernels if task.lora else ()) for one in _AB
    ]
    if adapters and given.keys().isdisjoint(adapters):
        drawn = task.init(jax.random.key(simulation.seed)).params
        model = model._replace(params=model.params | {name: drawn[name] for name in adapters})
    params, buffers = fitted_model(model, task)
    return Model(params, buffers | {k: v for k, v in task.frozen.items() if k in given})


def _check_coding(run: Path, file: Path | str, own: Preprocessing) -> None:
    """Refuses a run whose inputs or outputs have this model's shapes and other meanings."""
    theirs = Preprocessing.from_dict(read_json(run / files.PREPROCESSING))
    for what, name in _CODINGS.items():
        before, now = (list(getattr(side, name) or ()) for side in (theirs, own))
        for position, (old, new) in enumerate(zip(before, now, strict=False)):
            if old != new:
                raise UsageError(
                    f"init_from: {what} number {position} is {old!r} in {run}, and {new!r} here. "
                    f"To start from those weights all the same, give {file}."
                )
    for what, scaling in (("inputs", _input_scaling), ("targets", _target_scaling)):
        if _distance(scaling(theirs), scaling(own)) > _MOST_DISTANCE:
            raise UsageError(
                f"init_from: the {what} are scaled otherwise in {run} than here. To start from "
                f"those weights all the same, give {file}."
            )


def _input_scaling(fitted: Preprocessing) -> _Scaling:
    return np.array(fitted.scale or 1.0), np.array(fitted.shift or 0.0)


def _target_scaling(fitted: Preprocessing) -> _Scaling:
    std = np.array(fitted.target_std or 1.0)
    return 1 / std, -np.array(fitted.target_mean or 0.0) / std


def _distance(before: _Scaling, now: _Scaling) -> float:
    """How far the map between the values under two scalings is from the identity."""
    (old, old_shift), (new, new_shift) = before, now
    if max(old.ndim, new.ndim) < 2:
        ratio = old / new
        return max(np.abs(ratio - 1).max(), np.abs(old_shift - new_shift * ratio).max())
    identity = np.eye(max(old.shape + new.shape))
    old, new = (scale if scale.ndim == 2 else scale * identity for scale in (old, new))
    matrix = np.linalg.lstsq(new, old)[0]
    offset = old_shift - np.broadcast_to(new_shift, len(matrix)) @ matrix
    return max(np.abs(matrix - identity).max(), np.abs(offset).max())


def _latest_params(run: RunFolder) -> Path:
    """The file of a run's final model, or of its last checkpoint's if it has not ended."""
    if run.shared_arrays != "all":
        raise UsageError(
            f"init_from: {run.folder} has no whole global model. From Python, give a client's as "
            "init_from=load_run(folder).model(client)."
        )
    checkpoints = Checkpoints(run.folder)
    if run.summary:
        return run.folder / files.PARAMS
    if not (saved := checkpoints.rounds()):
        raise UsageError(f"{run.folder} has saved no model yet.")
    return checkpoints.path(saved[-1]) / files.PARAMS
