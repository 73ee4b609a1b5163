"""The FedAvg paper's Table 4: the rounds in which its 2NN reaches 97% on MNIST.

As in the paper, each cell takes its best learning rate on the test set. One cell is also run from
other initial weights, which the paper does not give, and as a plain NumPy loop.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from experiments import numpy_fedavg, scores
from experiments.lab import Lab, Result, main, panels

SCORE = "global_test_accuracy"
PARTITIONS = {"IID": "iid", "non-IID": "shards:2"}
# By (epochs, batch size), the rounds for each partition. A batch size of 0 is the full batch.
PUBLISHED = {
    (1, 0): (1468, 1817),
    (1, 50): (144, 1183),
    (1, 10): (92, 831),
    (10, 0): (156, 1100),
    (10, 50): (45, 881),
    (10, 10): (34, 497),
    (20, 0): (92, 957),
    (20, 50): (39, 835),
    (20, 10): (32, 738),
}
WIDTHS = (784, 200, 200, 10)
FIRST_RUNG = -2  # a rate is 10^(rung / 3)


class Cell(NamedTuple):
    partition: str
    epochs: int
    batch: int
    published: int
    deviation: float | None = None  # of normal initial weights, in place of Glorot's


def drawn_with(deviation: float) -> fs.Function:
    """The 2NN with normal initial weights, truncated at two deviations."""

    def init(key: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        layers = zip(jax.random.split(key, 3), pairwise(WIDTHS), strict=True)
        draw = jax.nn.initializers.truncated_normal(deviation)
        return [(draw(own, shape), jnp.zeros(shape[1])) for own, shape in layers]

    def apply(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for kernel, bias in layers[:-1]:
            x = jax.nn.relu(x @ kernel + bias)
        return x @ layers[-1][0] + layers[-1][1]

    return fs.Function(init, apply)


def rounds_to(accuracies: Sequence[float] | np.ndarray, target: float) -> float:
    """Where the best accuracy so far crosses the target, by linear interpolation."""
    best = np.maximum.accumulate([0, *accuracies])
    if (at := int(np.searchsorted(best, target))) == len(best):
        return math.inf
    return float(np.interp(target, best[at - 1 : at + 1], [at - 1, at]))


def search(lab: Lab, cell: Cell, target: float) -> dict[float, float]:
    """The rounds at each rate that was tried. It climbs until both neighbours are worse."""
    settings = lab.source("mnist") | {
        "partition": PARTITIONS[cell.partition],
        "num_clients": lab.pick(smoke=10, cpu=100, paper=100),
        "split": "1",
        "model": drawn_with(cell.deviation) if cell.deviation else "mlp",
        "clients_per_round": 10,
        "local_epochs": cell.epochs,
        "batch_size": cell.batch,
        "eval_every": 1,
        "eval_clients": 1,  # only the official test set counts
        "report": False,
    }
    found: dict[int, float] = {}

    def rate(rung: int) -> float:
        return float(f"{10 ** (rung / 3):.3g}")

    def attempt(rung: int) -> None:
        """A rate gets only the rounds of the best so far."""
        name = f"{cell.partition}-e{cell.epochs}-b{cell.batch}-lr{rate(rung)}"
        name += f"-sd{cell.deviation}" if cell.deviation else ""
        most = math.ceil(min([3 * cell.published, *found.values()]))
        try:
            one = lab.train_until(
                name, SCORE, target, rounds=most, client_lr=rate(rung), **settings
            )
            found[rung] = rounds_to(scores.curve(one, SCORE)[1], target)
        except fs.DivergedError:
            found[rung] = math.inf

    attempt(FIRST_RUNG)
    while math.isinf(min(found.values())) and len(found) < 3:
        attempt(min(found) - 1)
    for direction in (1, -1):
        while (best := min(found, key=lambda rung: found[rung])) + direction not in found:
            attempt(best + direction)
    return {rate(rung): rounds for rung, rounds in sorted(found.items())}


def run(lab: Lab) -> Result:
    every = [
        Cell(partition, *key, rounds)
        for key, both in PUBLISHED.items()
        for partition, rounds in zip(PARTITIONS, both, strict=True)
    ]
    probe = Cell("IID", 1, 10, PUBLISHED[1, 10][0])
    others = [Cell(*probe[:-1], one) for one in (0.1, 0.2, 0.3)]
    cheap = [one for one in every if one.epochs == 1 or one.partition == "IID"]
    cells = lab.pick(smoke=[probe, others[0]], cpu=cheap + others, paper=every + others)
    target, rows = lab.pick(smoke=0.9, cpu=0.97, paper=0.97), []

    def add(cell: Cell, start: str, rate: float, rounds: float) -> None:
        found = rate, rounds, cell.published, rounds / cell.published
        rows.append((cell.partition, cell.epochs, cell.batch or "all", start, *found))

    for cell in cells:
        tried = search(lab, cell, target)
        rate = min(tried, key=lambda one: tried[one])
        add(cell, f"normal {cell.deviation}" if cell.deviation else "Glorot", rate, tried[rate])
        if cell == probe:
            clients = lab.pick(smoke=10, cpu=100, paper=100)
            data = fs.load_data(**lab.source("mnist"), num_clients=clients, split="1")
            curve = numpy_fedavg.accuracies(data, WIDTHS, rate, target, 3 * cell.published)
            add(cell, "Glorot, in NumPy", rate, rounds_to(curve, target))

    figure, (axes,) = panels(1)
    for partition in PARTITIONS:
        own = [row for row in rows if (row[0], row[3]) == (partition, "Glorot")]
        axes.plot([row[6] for row in own], [row[5] for row in own], linestyle="", label=partition)
    axes.axline((100, 100), (1000, 1000), color="grey", linestyle=":", marker="")
    axes.set(xscale="log", yscale="log", xlabel="Published rounds", ylabel="Our rounds")
    axes.legend()
    columns = "Partition", "Epochs", "Batch", "Start", "Rate", "Rounds", "Published", "Ratio"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
