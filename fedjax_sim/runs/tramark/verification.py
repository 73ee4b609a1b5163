"""Tests a suspect model against the watermarks of a finished TraMark run."""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.tramark_triggers import fingerprint, hit_rates
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Task
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import reading
from fedjax_sim.data.loading import load
from fedjax_sim.records import files
from fedjax_sim.runs.settings.algorithms import parse_hparams
from fedjax_sim.runs.tasks import make_task
from fedjax_sim.runs.tramark.triggers import as_inputs, read_digits


class Evidence(NamedTuple):
    client_ids: list[str]
    hit_rates: np.ndarray  # [clients]: the share of each one's verification set in its class


class _Recorded(NamedTuple):
    """What tracing needs of a run's config.json."""

    data: DataConfig
    fingerprint: str
    model: str
    hparams: dict[str, Any]
    verification: str  # its sets' fingerprint


def examine(
    run: Path, suspect: Path, data: str | None = None, triggers: str | None = None
) -> Evidence:
    """How the model in `suspect` answers to each client's verification set.

    Args:
        run: The run's folder.
        suspect: An .npz file laid out like the run's params.npz.
        data, triggers: Where the run's data and triggers are now, if they have moved.
    """
    recorded = _read_config(run / files.CONFIG)
    with reading(suspect, ValueError, MemoryError), suspect.open("rb") as stream:
        archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
        arrays = {name: np.asarray(values) for name, values in archive.items()}
    loaded = load(replace(recorded.data, data=data or recorded.data.data))
    if loaded.fingerprint != recorded.fingerprint:
        raise UsageError(f"The data is not what {run} was trained on. Name that with --data.")
    task = make_task(recorded.model, loaded, "multiclass")
    model = _as_model(arrays, task, suspect)
    digits = read_digits(triggers or recorded.hparams.get("triggers"), loaded)
    count = recorded.hparams.get("num_verification")
    sets = [as_inputs(images[:count], loaded) for images in digits.test]
    if fingerprint(sets) != recorded.verification:
        raise UsageError(f"The triggers are not those of {run}. Name those with --triggers.")
    rates = jax.jit(lambda model: hit_rates(task, model, sets))(model)
    return Evidence(loaded.client_ids.tolist(), np.asarray(rates))


def _read_config(file: Path) -> _Recorded:
    with reading(file, ValueError, KeyError, TypeError, AttributeError):
        config = json.loads(file.read_bytes())
        if config["format_version"] > files.CONFIG_VERSION:
            raise UsageError(
                f"{file} has format version {config['format_version']}, and this release reads "
                f"up to version {files.CONFIG_VERSION}."
            )
        settings = config["settings"]
        if "tramark" not in config["resolved"]["algorithm"].split("+"):
            raise UsageError(f"{file.parent} is no run of TraMark, so it has no watermarks.")
        if any(settings[name].startswith("<") for name in ("algorithm", "model")):
            raise UsageError(
                f"{file.parent} was given its algorithm or its model as a Python object, which its "
                "folder does not hold. Use fedjax_sim.algos.tramark_triggers.hit_rates."
            )
        given = settings["hparams"] or {}
        hparams = parse_hparams(given) if isinstance(given, str) else given
        of_data = (one.name for one in fields(DataConfig))
        return _Recorded(
            DataConfig(**{name: settings[name] for name in of_data if name in settings}),
            config["data_fingerprint"],
            settings["model"],
            {name.removeprefix("tramark."): value for name, value in hparams.items()},
            config["resolved"]["constants"]["verification_fingerprint"],
        )


def _as_model(arrays: dict[str, np.ndarray], task: Task, file: Path) -> Model:
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    for name, wanted in (shapes.params | shapes.buffers).items():
        if name not in arrays or arrays[name].shape != wanted.shape:
            raise UsageError(
                f"{file} is not a model of this run: it has no array {name!r} of shape "
                f"{wanted.shape}."
            )
        if arrays[name].dtype.kind not in "fiu" or not np.isfinite(arrays[name]).all():
            raise UsageError(f"The array {name!r} in {file} must hold finite numbers.")
    return Model(*({k: jnp.array(arrays[k], v.dtype) for k, v in part.items()} for part in shapes))
