"""What a run folder says about its run: config.json, the preprocessing, and models as arrays."""

import os
import platform
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

import fedjax_sim
from fedjax_sim.core.task import Model
from fedjax_sim.core.training import at_round
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.tasks import vocab_size

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")


def describe(config: RunConfig, simulation: Simulation, chunk_size: int) -> dict[str, Any]:
    """The content of config.json. `chunk_size` is the one asked for or recorded earlier, or 0."""
    hparams, data, source = simulation.algorithm.hparams, simulation.data, config.data.data
    metrics, fields = simulation.task.metrics, data.splits["train"].fields
    guarantee = simulation.algorithm.guarantee
    return {
        "settings": config.settings(),
        "resolved": {
            "task": simulation.task.kind,
            "algorithm": simulation.algorithm.name,
            "hparams": {name: _plain(value) for name, value in hparams.items()},
            "constants": constants_of(simulation),
            "batches": {name: _plain(value) for name, value in vars(simulation.batches).items()},
            "clients_per_round": simulation.clients_per_round,
            "fleet": simulation.hardware and simulation.hardware.fingerprint,
            "chunk_size": chunk_size or simulation.chunk_size,
            "guarantee": guarantee and {k: _plain(v) for k, v in vars(guarantee).items()},
            "higher_is_better": {name: one.higher_is_better for name, one in metrics.items()},
            "data": source and os.path.abspath(os.path.expanduser(source)),
        },
        # Enough to build the model again where the data is not at hand.
        "examples": {
            "shapes": {name: list(column.shape[1:]) for name, column in fields.items()},
            "dtypes": {name: column.dtype.name for name, column in fields.items()},
            "num_classes": data.num_classes,
            "vocab_size": vocab_size(data),
        },
        "data_fingerprint": data.fingerprint,
        "versions": _versions(),
        "devices": [device.device_kind for device in jax.devices()],
    }


def constants_of(simulation: Simulation) -> dict[str, Any]:
    return {name: _plain(value) for name, value in simulation.algorithm.constants.items()}


def hparams_after(rounds: int, simulation: Simulation) -> dict[str, float]:
    """The numbers of the last of so many rounds. They tell one schedule from another."""
    round, own = max(rounds - 1, 0), simulation.algorithm.hparams
    return simulation.training.hparams(round) | {k: at_round(v, round) for k, v in own.items()}


def preprocessing_of(data: FederatedData) -> Preprocessing:
    """With the label names and scaling in force, which data built in Python may have set apart."""
    scale = shift = None
    if data.scaling is not None:
        terms = np.broadcast_arrays(*np.atleast_1d(data.scaling.scale, data.scaling.shift))
        scale, shift = (tuple(term.astype(float).tolist()) for term in terms)
    return replace(data.preprocessing, label_names=data.label_names, scale=scale, shift=shift)


def arrays_of(model: Model) -> dict[str, np.ndarray]:
    return jax.device_get(model.params | model.buffers)


@cache
def _versions() -> dict[str, str]:
    own = {"fedjax_sim": fedjax_sim.__version__, "python": platform.python_version()}
    return own | {package: version(package) for package in _PACKAGES}


def _plain(number: Any) -> Any:
    """A number as JSON holds it. A schedule is null."""
    return None if callable(number) else np.asarray(number).item()
