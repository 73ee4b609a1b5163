"""LEAF's systems figure: the FLOPs and uploaded bytes with which FEMNIST reaches 75%.

FedAvg with E local epochs meets minibatch SGD on a fraction f of a client's data, each with C
clients a round. A run stops at the first evaluation that meets its target.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

LOW, HIGH = 0.2, 0.75


class Method(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    published: tuple[float, float] | tuple[None, None] = None, None  # read from LEAF's plot

    @property
    def folder(self) -> str:
        return self.name.lower().replace(" ", "-").replace("=", "")


class Budget(NamedTuple):
    target: float
    rounds: int
    eval_every: int


def fedavg(clients: int, epochs: int, batch: int, *published: Any) -> Method:
    settings = {"clients_per_round": clients, "local_epochs": epochs, "batch_size": batch}
    name = f"FedAvg C={clients} E={epochs} B={batch}"
    return Method(name, settings | {"client_lr": 0.004}, *published)


def minibatch(clients: int, f: float, *published: Any) -> Method:
    settings = {"algorithm": "minibatch_sgd", "hparams": f"f={f}", "clients_per_round": clients}
    return Method(f"Minibatch C={clients} f={f}", settings | {"client_lr": 0.06}, *published)


# Each with its budget at cpu scale, if it has one. LEAF's paper has batches of 5, its script 10.
METHODS = (
    (fedavg(3, 1, 10, (7e12, 1.2e10)), Budget(HIGH, 1000, 25)),
    (minibatch(3, 0.1, (3.5e12, 6e10)), Budget(HIGH, 1500, 50)),
    (fedavg(3, 1, 5), Budget(LOW, 200, 25)),
    (fedavg(3, 100, 10, (7.8e13, None)), Budget(LOW, 3, 1)),
    (minibatch(3, 1, (3.6e13, 7e10)), Budget(LOW, 250, 25)),
    (fedavg(35, 1, 10, (5.8e13, 1.1e11)), None),
    (minibatch(35, 1, (3.6e14, 7e11)), None),
)


def train_to_target(lab: Lab, method: Method, budget: Budget) -> fs.LoadedRun:
    settings = lab.source("femnist") | {
        "sample_fraction": lab.pick(smoke=None, cpu=0.05, paper=0.05),
        "min_samples": 100,
        "split": "0.9,0.1",
        "pixel_scale": lab.pick(smoke="inverted", cpu="unit", paper="unit"),
        "model": lab.pick(smoke="logreg", cpu="leaf_cnn", paper="leaf_cnn"),
        "eval_every": budget.eval_every,
        **method.settings,
    }
    return lab.train_until(
        method.folder, "test_accuracy", budget.target, rounds=budget.rounds, **settings
    )


def run(lab: Lab) -> Result:
    plan = lab.pick(
        smoke=[(method, Budget(HIGH, 40, 1)) for method, _ in METHODS[:2]],
        cpu=[(method, budget) for method, budget in METHODS if budget],
        paper=[(method, Budget(HIGH, 2000, 1)) for method, _ in METHODS],
    )
    rows: list[tuple] = []
    figure, (left, right) = panels(2)
    for method, budget in plan:
        one = train_to_target(lab, method, budget)
        flops, uploads = (np.cumsum(scores.curve(one, name)[1]) for name in ("flops", "bytes_up"))
        for target in sorted({LOW, budget.target}):
            at = scores.first_round(one, "test_accuracy", target)
            costs = (flops[at - 1], uploads[at - 1]) if at else (None, None)
            published = method.published if target == HIGH else (None, None)
            rows.append((method.name, round(100 * target), at, *costs, *published))
        rounds, accuracy = scores.curve(one, "test_accuracy")
        left.plot(flops[rounds - 1], 100 * accuracy, label=method.name)
        right.plot(uploads[rounds - 1], 100 * accuracy)
    for axes, label in ((left, "Clients' computation (FLOPs)"), (right, "Uploads (bytes)")):
        axes.axhline(100 * HIGH, color="grey", linestyle=":", marker="")
        axes.set(xscale="log", xlabel=label, ylabel="Test accuracy (%)")
    figure.legend(loc="outside upper center", ncols=3)
    columns = "Method", "Target %", "Rounds", "FLOPs", "Bytes up"
    rows.sort(key=lambda row: -row[1])
    return Result((*columns, "Published FLOPs", "Published bytes"), rows, figure)


if __name__ == "__main__":
    main(run)
