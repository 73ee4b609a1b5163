"""What a run folder says about its run: config.json, the preprocessing, and models as arrays."""

import os
import platform
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

import fedjax_sim
from fedjax_sim.core.jaxprs import reads_arguments
from fedjax_sim.core.task import Model, Task
from fedjax_sim.data import labels
from fedjax_sim.data.config import parse_test_sets
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.engine.scalars import hparams_at
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.frozen import frozen_fingerprint
from fedjax_sim.runs.model_files import fingerprint
from fedjax_sim.runs.settings.recording import holds_object, recorded
from fedjax_sim.runs.tasks import vocab_size

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
_DRAWS_FROM_KEY: WeakKeyDictionary[Task, bool] = WeakKeyDictionary()  # a sweep's trials share it


def describe(
    settings: Mapping[str, Any], simulation: Simulation, initial: Model | None
) -> dict[str, Any]:
    """The content of config.json. `initial` is the model that `init_from` gave."""
    hparams, data, source = simulation.algorithm.hparams, simulation.data, settings["data"]
    test_files = parse_test_sets(settings["test_sets"])
    training, hardware = simulation.training_in_force, simulation.hardware
    metrics, fields = simulation.task.metrics, data.splits["train"].fields
    guarantee, lora = simulation.algorithm.guarantee, simulation.task.lora
    fitted = preprocessing_of(simulation)
    left = [name for name in ("client_lr", "client_optimizer") if settings[name] is None]
    from_data = "client_lr" in left and training.client_optimizer == "sgd"
    return {
        "settings": {**settings, **{name: recorded(getattr(training, name)) for name in left}},
        "defaults": {},
        "objects": [name for name, value in settings.items() if holds_object(value)],
        "resolved": {
            "task": simulation.task.kind,
            "client_lr_from_data": from_data,
            "standardize": fitted.is_standardized,
            "whiten": np.ndim(fitted.scale or ()) == 2,
            "standardize_targets": fitted.target_std is not None and settings["loss"] is None,
            **{name: getattr(fitted, name) for name in labels.SETTINGS},
            "algorithm": simulation.algorithm.name,
            "hparams": {name: _plain(value) for name, value in hparams.items()},
            "constants": constants_of(simulation),
            "batches": {name: _plain(value) for name, value in vars(simulation.batches).items()},
            "clients_per_round": simulation.clients_per_round,
            "schedules": {"client": training.lr_schedule, "server": training.server_lr_schedule},
            "init_from": initial and fingerprint(initial),
            "frozen": frozen_fingerprint(simulation.task),
            "checkpoint": simulation.task.checkpoint and simulation.task.checkpoint.name,
            "lora": lora and {"rank": lora.rank, "alpha": lora.alpha, "layers": list(lora.kernels)},
            "fleet": hardware and hardware.fingerprint,
            "deadline": hardware and {"seconds": hardware.deadline, "partial": hardware.partial},
            "chunk_size": simulation.chunk_size,
            "precision": simulation.engine.devices.precision,
            "guarantee": guarantee and {k: _plain(v) for k, v in guarantee.recorded().items()},
            "secret_noise": simulation.has_secret_noise,
            "higher_is_better": {name: one.higher_is_better for name, one in metrics.items()},
            "data": None if holds_object(source) else source and _absolute(source),
            "test_sets": list(data.test_sets),
            "client_settings": dict(data.client_settings),
            "personal_models": simulation.algorithm.client_model is not None,
            "shared_arrays": simulation.shared_arrays,
            "seed_draws_model": initial is None and _draws_from_key(simulation.task),
            "test_set_paths": {name: _absolute(path) for name, path in test_files.items()},
        },
        # Enough to build the model again where the data is not at hand.
        "examples": {
            "shapes": {name: list(column.shape[1:]) for name, column in fields.items()},
            "dtypes": {name: column.dtype.name for name, column in fields.items()},
            "num_classes": data.num_classes,
            "vocab_size": vocab_size(data),
        },
        "data_fingerprint": data.fingerprint,
        "versions": versions(),
        "devices": [device.device_kind for device in simulation.engine.devices.mesh.devices.flat],
    }


def constants_of(simulation: Simulation) -> dict[str, Any]:
    return {name: _plain(value) for name, value in simulation.algorithm.constants.items()}


def hparams_after(rounds: int, simulation: Simulation) -> dict[str, float]:
    """The numbers of the last of so many rounds. They tell one schedule from another."""
    return hparams_at(simulation.algorithm, simulation.training_in_force, max(rounds - 1, 0))


def preprocessing_of(simulation: Simulation) -> Preprocessing:
    """The data's preprocessing, with the label names, scaling and special labels in force."""
    data, kind = simulation.data, simulation.task.kind
    fitted = replace(data.preprocessing, label_names=data.label_names).with_scaling(None, None)
    if data.scaling is not None:  # which data built in Python may have set apart
        fitted = fitted.with_scaling(data.scaling.scale, data.scaling.shift)
    if kind == "binary" and data.num_classes == 2:
        return replace(fitted, positive_label=labels.class_names(data)[labels.positive_class(data)])
    if kind == "next_token":
        padding, unknown = labels.special_ids(data)
        return replace(fitted, padding_id=padding, unknown_id=unknown)
    return fitted


def _draws_from_key(task: Task) -> bool:
    """Whether the initial model depends on the seed. An NNX instance's does not, nor do zeros."""
    if task not in _DRAWS_FROM_KEY:
        _DRAWS_FROM_KEY[task] = reads_arguments(task.init, jax.eval_shape(jax.random.key, 0))
    return _DRAWS_FROM_KEY[task]


@cache
def versions() -> dict[str, str]:
    """Those of the packages that decide a run's results."""
    own = {"fedjax_sim": fedjax_sim.__version__, "python": platform.python_version()}
    return own | {package: version(package) for package in _PACKAGES}


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _plain(number: Any) -> Any:
    """A number as JSON holds it. A schedule is null."""
    return None if callable(number) else np.asarray(number).item()
