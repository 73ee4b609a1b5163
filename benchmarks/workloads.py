"""The workloads, and the simulation from which each one's Job is taken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import fedjax_sim as fs
from benchmarks.job import Job
from fedjax_sim.models.transformer.families import architecture_of
from fedjax_sim.models.transformer.network import Transformer

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y, client sizes

_MOST_WINDOWS = 400
_GPT2_TOKENS = 50_257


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


class StockCnn(nnx.Module):
    """LEAF's FEMNIST model, as a user would write it."""

    def __init__(self, spec: fs.ModelSpec, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 32, (5, 5), rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (5, 5), rngs=rngs)
        self.dense = nnx.Linear(7 * 7 * 64, 2048, rngs=rngs)
        self.head = nnx.Linear(2048, spec.num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in (self.conv1, self.conv2):
            x = nnx.max_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.head(nnx.relu(self.dense(x.reshape(len(x), -1))))


class DistilGpt2(Transformer):
    """The sizes of distilgpt2. Random weights stand in for the checkpoint's."""

    pretrained = True

    def __init__(self, spec: fs.ModelSpec, rngs: nnx.Rngs) -> None:
        super().__init__(architecture_of({"model_type": "gpt2", "n_layer": 6}), spec, rngs)


def _loaded(data: fs.FederatedData, split: str = "train") -> Arrays:
    train, scaling = data.splits[split], data.scaling
    x = np.asarray(train.fields["x"], np.float32)
    x = x if scaling is None else x * np.float32(scaling.scale) + np.float32(scaling.shift)
    return x, np.asarray(train.fields["y"]), train.sizes[train.sizes > 0]


def generated(sizes: np.ndarray, shape: tuple[int, ...], classes: int) -> Arrays:
    """Noise around a pattern for each class, so that the loss falls."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=sizes.sum())
    patterns = rng.random((classes, *shape), np.float32)
    return patterns[y] * rng.random((len(y), *shape), np.float32), y, sizes


def _synthetic(folder: Path | None) -> Arrays:
    return _loaded(fs.load_data("synthetic", split="1"))


def _mnist(folder: Path | None) -> Arrays:
    if folder is None:
        return generated(np.full(100, 600), (28, 28, 1), 10)
    return _loaded(fs.load_data("mnist", folder / "mnist", num_clients=100))


def _femnist(folder: Path | None) -> Arrays:
    if folder is None:
        sizes = np.random.default_rng(0).lognormal(5.27, 0.36, 178).clip(90, 520).astype(int)
        return generated(sizes, (28, 28, 1), 62)
    sample = {"sample_fraction": 0.05, "min_samples": 100}
    return _loaded(fs.load_data("femnist", folder / "femnist", **sample))


def _femnist_test(folder: Path | None) -> Arrays:
    if folder is None:
        return generated(np.full(3597, 23), (28, 28, 1), 62)
    return _loaded(fs.load_data("femnist", folder / "femnist"), "test")


def _shakespeare(folder: Path | None) -> Arrays:
    """Each role's first windows."""
    if folder is None:
        x = np.random.default_rng(0).integers(80, size=(100 * _MOST_WINDOWS, 80), dtype=np.int32)
        return x, x[:, -1], np.full(100, _MOST_WINDOWS)
    train = fs.load_data("shakespeare", folder / "shakespeare").splits["train"]
    sizes = np.minimum(train.sizes, _MOST_WINDOWS)
    rows = np.concatenate([at + np.arange(n) for at, n in zip(train.offsets, sizes, strict=False)])
    return train.fields["x"][rows].astype(np.int32), train.fields["y"][rows], sizes[sizes > 0]


def _cifar_resnet(folder: Path | None) -> Arrays:
    return generated(np.full(100, 200), (32, 32, 3), 10)


def _cifar(folder: Path | None) -> Arrays:
    return generated(np.full(1000, 50), (32, 32, 3), 10)


def _texts(rows: int, folder: Path | None) -> Arrays:
    """`rows` sequences of 32 tokens for each client. They use few tokens, so the loss falls."""
    tokens = _GPT2_TOKENS - np.random.default_rng(0).geometric(0.2, (100 * rows, 33))
    return tokens[:, :-1].astype(np.int32), tokens[:, 1:], np.full(100, rows)


@dataclass(frozen=True)
class Workload:
    model: Any
    arrays: Callable[[Path | None], Arrays]
    cohort: int
    rounds_per_turn: int
    architecture: str = "stack"
    lr: float = 0.02
    batch_size: int = 10
    scores: bool = False  # it evaluates every client in place of training
    padding: int = 0
    pooled: tuple[str, ...] = ()  # the layers that a pool follows
    also: tuple[str, ...] = ()  # more algorithms of ours, to time against our FedAvg
    task: Mapping[str, Any] = field(default_factory=dict)  # more arguments of make_task


_LEAF: dict[str, Any] = {"padding": 2, "pooled": ("conv1", "conv2")}
_LORA: dict[str, Any] = {"architecture": "gpt2", "task": {"kind": "next_token", "lora_rank": 8}}
WORKLOADS = {
    "logreg": Workload("logreg", _synthetic, 100, 10),
    "mlp": Workload("mlp", _mnist, 10, 3, also=("scaffold",)),
    "cnn3": Workload("leaf_cnn", _femnist, 3, 2, **_LEAF),
    "cnn35": Workload("leaf_cnn", _femnist, 35, 1, **_LEAF),
    "stock_cnn": Workload(StockCnn, _femnist, 3, 2, **_LEAF),
    "lstm": Workload("leaf_lstm", _shakespeare, 4, 1, "lstm", lr=0.8),
    "resnet": Workload("resnet18", _cifar_resnet, 10, 1, "resnet", lr=0.001, batch_size=50),
    "evaluation": Workload("leaf_cnn", _femnist_test, 1, 1, scores=True, **_LEAF),
    "cifar": Workload(CifarCnn, _cifar, 50, 2, pooled=("conv2",)),
    "lora4": Workload(DistilGpt2, partial(_texts, 8), 8, 1, batch_size=4, **_LORA),
    "lora1": Workload(DistilGpt2, partial(_texts, 2), 8, 1, batch_size=1, **_LORA),
}


def simulation(
    name: str, arrays: Arrays, chunk_size: int = 0, algorithm: str = "fedavg"
) -> fs.Simulation:
    workload, (x, y, sizes) = WORKLOADS[name], arrays
    data = fs.FederatedData.from_arrays(x, y, np.repeat(np.arange(len(sizes)), sizes))
    return fs.Simulation(
        fs.make_task(workload.model, data, **workload.task),
        data,
        getattr(fs, algorithm)(),
        fs.Training(client_optimizer="sgd", client_lr=workload.lr, batch_size=workload.batch_size),
        clients_per_round=workload.cohort,
        chunk_size=chunk_size,
    )


def make_job(name: str, folder: Path | None, turns: int) -> tuple[Job, fs.Simulation]:
    """The data, cohorts and initial model of a warm-up round and `turns` timed turns."""
    workload = WORKLOADS[name]
    x, y, sizes = workload.arrays(folder)
    sim = simulation(name, (x, y, sizes))
    rounds = 1 + turns * workload.rounds_per_turn
    shared = ("architecture", "lr", "batch_size", "scores", "padding")
    job = Job(
        workload=name,
        x=x,
        y=y.astype(np.int64),
        offsets=np.cumsum([0, *sizes]),
        cohorts=np.stack([sim.plan(round).clients for round in range(rounds)]),
        pooled=np.array(workload.pooled, str),
        params=jax.device_get(sim.task.frozen | sim.model(sim.init()).params),
        **{field: getattr(workload, field) for field in shared},
    )
    return job, sim
