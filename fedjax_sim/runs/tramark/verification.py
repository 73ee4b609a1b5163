"""Tests a suspect model against the watermarks of a finished TraMark run."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.algos.tramark_triggers import fingerprint, hit_rates
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import reading
from fedjax_sim.data.loading import load
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.runs.hparams import parse_hparams
from fedjax_sim.runs.model_files import read_model
from fedjax_sim.runs.tasks import MODEL_SETTINGS, make_task
from fedjax_sim.runs.tramark.triggers import as_inputs, read_digits


class Evidence(NamedTuple):
    client_ids: list[str]
    hit_rates: np.ndarray  # [clients]: the share of each one's verification set in its class


class _Recorded(NamedTuple):
    """What tracing needs of a run's config.json."""

    data: DataConfig
    fingerprint: str
    model: str
    model_settings: dict[str, Any]
    hparams: dict[str, Any]
    verification: str  # its sets' fingerprint
    precision: str | None


def examine(
    run: Path, suspect: Path, data: str | None = None, triggers: str | None = None
) -> Evidence:
    """How the model in `suspect` answers to each client's verification set.

    Args:
        run: The run's folder.
        suspect: An .npz file laid out like those in the run's client_params/.
        data, triggers: Where the run's data and triggers are now, if they have moved.
    """
    recorded = _read_config(run)
    loaded = load(replace(recorded.data, data=data or recorded.data.data))
    if loaded.fingerprint != recorded.fingerprint:
        raise UsageError(f"The data is not what {run} was trained on. Name that with --data.")
    task = make_task(recorded.model, loaded, "multiclass", **recorded.model_settings)
    model = read_model(suspect, task, exact=False)
    digits = read_digits(triggers or recorded.hparams.get("triggers"), loaded)
    count = recorded.hparams.get("num_verification")
    sets = [as_inputs(images[:count], loaded) for images in digits.test]
    if fingerprint(sets) != recorded.verification:
        raise UsageError(f"The triggers are not those of {run}. Name those with --triggers.")
    devices = Devices(jax.local_devices()[:1], precision=recorded.precision)
    rates = devices.compile(lambda task, model: hit_rates(task, model, sets))(task, model)
    return Evidence(loaded.client_ids.tolist(), np.asarray(rates))


def _read_config(run: Path) -> _Recorded:
    folder = RunFolder(run)
    config, settings = folder.config, folder.settings
    with reading(run / files.CONFIG, ValueError, KeyError, TypeError, AttributeError):
        if "tramark" not in config["resolved"]["algorithm"].split("+"):
            raise UsageError(f"{run} is no run of TraMark, so it has no watermarks.")
        if {"algorithm", "model"} & set(folder.objects):
            raise UsageError(
                f"{run} was given its algorithm or its model as a Python object, which its "
                "folder does not hold. Use fedjax_sim.algos.tramark_triggers.hit_rates."
            )
        hparams = parse_hparams(settings["hparams"])
        of_data = (one.name for one in fields(DataConfig))
        return _Recorded(
            DataConfig(**{name: settings[name] for name in of_data if name in settings}),
            config["data_fingerprint"],
            settings["model"],
            {name: settings.get(name) for name in MODEL_SETTINGS},
            {name.removeprefix("tramark."): value for name, value in hparams.items()},
            config["resolved"]["constants"]["verification_fingerprint"],
            folder.precision,
        )
