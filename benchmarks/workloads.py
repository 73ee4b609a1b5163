"""The workloads, and the simulation from which each one's Job is taken."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import fedjax_sim as fs
from benchmarks.job import BATCH_SIZE, Job

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y, client sizes


class CifarCnn(nnx.Module):
    """The model of pfl-research's published benchmark, as a user would write it."""

    def __init__(self, spec: fs.ModelSpec, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(3, 32, (3, 3), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (3, 3), padding="VALID", rngs=rngs)
        self.dense = nnx.Linear(14 * 14 * 64, 128, rngs=rngs)
        self.head = nnx.Linear(128, spec.num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.conv2(nnx.relu(self.conv1(x)))), (2, 2), (2, 2))
        return self.head(nnx.relu(self.dense(x.reshape(len(x), -1))))


def _loaded(data: fs.FederatedData) -> Arrays:
    train, scaling = data.splits["train"], data.scaling
    x = np.asarray(train.fields["x"], np.float32)
    x = x if scaling is None else x * np.float32(scaling.scale) + np.float32(scaling.shift)
    return x, np.asarray(train.fields["y"]), train.sizes


def _generated(sizes: np.ndarray, shape: tuple[int, ...], classes: int) -> Arrays:
    """Noise around a pattern for each class, so that the loss falls."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=sizes.sum())
    patterns = rng.random((classes, *shape), np.float32)
    return patterns[y] * rng.random((len(y), *shape), np.float32), y, sizes


def _synthetic(folder: Path | None) -> Arrays:
    return _loaded(fs.load_data("synthetic", split="1"))


def _mnist(folder: Path | None) -> Arrays:
    if folder is None:
        return _generated(np.full(100, 600), (28, 28, 1), 10)
    return _loaded(fs.load_data("mnist", folder / "mnist", num_clients=100))


def _femnist(folder: Path | None) -> Arrays:
    if folder is None:
        sizes = np.random.default_rng(0).lognormal(5.27, 0.36, 178).clip(90, 520).astype(int)
        return _generated(sizes, (28, 28, 1), 62)
    sample = {"sample_fraction": 0.05, "min_samples": 100}
    return _loaded(fs.load_data("femnist", folder / "femnist", **sample))


def _cifar(folder: Path | None) -> Arrays:
    return _generated(np.full(1000, 50), (32, 32, 3), 10)


@dataclass(frozen=True)
class Workload:
    model: Any
    arrays: Callable[[Path | None], Arrays]
    cohort: int
    rounds_per_turn: int
    lr: float = 0.02
    padding: int = 0
    pooled: tuple[str, ...] = ()  # the layers that a pool follows


WORKLOADS = {
    "logreg": Workload("logreg", _synthetic, 100, 10),
    "mlp": Workload("mlp", _mnist, 10, 3),
    "cnn3": Workload("leaf_cnn", _femnist, 3, 2, padding=2, pooled=("conv1", "conv2")),
    "cnn35": Workload("leaf_cnn", _femnist, 35, 1, padding=2, pooled=("conv1", "conv2")),
    "cifar": Workload(CifarCnn, _cifar, 50, 2, pooled=("conv2",)),
}


def simulation(name: str, arrays: Arrays, chunk_size: int = 0) -> fs.Simulation:
    workload, (x, y, sizes) = WORKLOADS[name], arrays
    data = fs.FederatedData.from_arrays(x, y, np.repeat(np.arange(len(sizes)), sizes))
    return fs.Simulation(
        fs.make_task(workload.model, data),
        data,
        fs.fedavg(),
        fs.Training(client_lr=workload.lr, batch_size=BATCH_SIZE),
        clients_per_round=workload.cohort,
        chunk_size=chunk_size,
    )


def make_job(name: str, folder: Path | None, turns: int) -> Job:
    """The data, cohorts and initial model of a warm-up round and `turns` timed turns."""
    workload = WORKLOADS[name]
    x, y, sizes = workload.arrays(folder)
    sim = simulation(name, (x, y, sizes))
    params = jax.device_get(sim.model(sim.init()).params)
    layers = sorted({key.split("/")[0] for key in params})  # their names sort in their order
    rounds = 1 + turns * workload.rounds_per_turn
    return Job(
        workload=name,
        x=x,
        y=y.astype(np.int64),
        offsets=np.cumsum([0, *sizes]),
        cohorts=np.stack([sim.plan(round).clients for round in range(rounds)]),
        lr=workload.lr,
        padding=workload.padding,
        pooled=np.isin(layers, workload.pooled),
        layers=[(params[f"{layer}/kernel"], params[f"{layer}/bias"]) for layer in layers],
    )
