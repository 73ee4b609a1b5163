"""IFCA on MNIST in four rotations, against one global model and against local models."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy.optimize import linear_sum_assignment

import fedjax_sim as fs
from experiments import mnist, scores
from experiments.lab import Lab, Result, main, panels

TURNS = 4
ARMS: dict[str, dict[str, Any]] = {
    "IFCA": {"algorithm": "ifca"},
    "One model": {"algorithm": "fedavg"},
    "Local models": {"algorithm": "local", "hparams": "rates=none"},
}


class OneHiddenLayer(nnx.Module):
    def __init__(self, spec: fs.ModelSpec, rngs: nnx.Rngs) -> None:
        self.dense = nnx.Linear(spec.num_features, 200, rngs=rngs)
        self.head = nnx.Linear(200, spec.num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.dense(x.reshape(len(x), -1))))


def rotated(lab: Lab, clients: int) -> fs.FederatedData:
    """Client i has 100 training and 15 test images, turned by i quarter turns."""
    (x, y), rng, each = mnist.all_images(lab), np.random.default_rng(0), {}
    # A rotation has an image at most once, and none is a test image in any rotation if it trains.
    trained, tested = np.split(rng.permutation(len(y)), [len(y) * 100 // 115])
    for turn in range(TURNS):
        own = (
            rng.permutation(rows)[: clients // TURNS * n].reshape(-1, n)
            for rows, n in ((trained, 100), (tested, 15))
        )
        for at, rows in enumerate(np.hstack(list(own))):
            each[at * TURNS + turn] = {"x": np.rot90(x[rows], turn, (1, 2)), "y": y[rows]}
    data = fs.FederatedData.from_clients(dict(sorted(each.items())))
    return fs.rearrange(data, split=(100 / 115, 15 / 115), split_by="order")


def recovered(run: fs.LoadedRun) -> float:
    """The share of the last cohort in its rotation's cluster, under the best numbering."""
    table = run.clients(["client", "cluster"], phase="training", rounds=[run.summary["rounds"]])
    turns = np.array(table["client"].to_pylist(), int) % TURNS
    counts = np.zeros((TURNS, TURNS))
    np.add.at(counts, (turns, table["cluster"].to_numpy().astype(int)), 1)
    return float(100 * counts[linear_sum_assignment(counts, maximize=True)].sum() / len(turns))


def run(lab: Lab) -> Result:
    clients, cohort = lab.pick(smoke=(16, 16), cpu=(400, 40), paper=(2400, 2400))
    sweep = lab.sweep(
        "comparison",
        data=rotated(lab, clients),
        model=f"{__name__}:OneHiddenLayer",
        arms=ARMS,
        seeds=range(lab.pick(smoke=1, cpu=3, paper=5)),
        clients_per_round=cohort,
        batch_size=0,
        local_steps=10,
        client_lr=0.1,
        rounds=lab.pick(smoke=4, cpu=60, paper=300),
        eval_every=lab.pick(smoke=2, cpu=10, paper=10),
    )
    rows = []
    figure, (axes,) = panels(1)
    for name in ARMS:
        row = scores.final(sweep, name)
        found = [recovered(one) for one in scores.runs_of(row) if name == "IFCA"]
        rows.append(
            (name, *scores.percent(row), min(found, default=None), max(found, default=None))
        )
        rounds, accuracy = scores.mean_curve(row, "test_accuracy")
        axes.plot(rounds, 100 * accuracy, label=name)
    axes.set(xlabel="Round", ylabel="Test accuracy (%)")
    axes.legend()
    columns = "Method", "Accuracy %", "Deviation", "Least recovered %", "Most recovered %"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
