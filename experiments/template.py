"""A template for your own paper: your method against five baselines, over three seeds.

The setting is CIFAR-10 on 100 clients under Dirichlet 0.1, with ResNet-18 and group normalization.
Every method chooses its learning rate from one grid, on validation data. Copy this file, and
replace `my_method`; docs/new-algorithm.md shows what else a method can change.
"""

from typing import Any

import jax.numpy as jnp

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main


def my_method(*, bound: float = 1.0) -> fs.Algorithm:
    """An example: a client's update is shortened to at most `bound`, so that none dominates."""

    def shorten(delta: Any, local: fs.Local) -> Any:
        return fs.trees.scale(jnp.minimum(1, local.hparams["bound"] / fs.trees.norm(delta)), delta)

    return fs.compose(fs.Part(name="my_method", hparams={"bound": bound}, delta=shorten))


# A list is tuned over. To be fair, give a baseline's own setting as many values as yours has.
ARMS = {
    "FedAvg": {"algorithm": "fedavg"},
    "FedProx": {"algorithm": "fedprox", "mu": [0.01, 0.1]},
    "SCAFFOLD": {"algorithm": "scaffold", "server_lr": [0.5, 1.0]},
    "FedAdam": {"algorithm": "fedadam", "server_lr": [0.003, 0.01]},
    "FedSAM": {"algorithm": "fedsam", "rho": [0.01, 0.1]},
    "Mine": {"algorithm": f"{__name__}:my_method", "bound": [1.0, 10.0]},
}


def run(lab: Lab) -> Result:
    sweep = lab.sweep(
        "comparison",
        **lab.source("cifar10"),
        arms=ARMS,
        grid={"client_lr": lab.pick(smoke=[0.03], cpu=[0.03, 0.1], paper=[0.01, 0.03, 0.1])},
        seeds=range(lab.pick(smoke=1, cpu=3, paper=3)),
        partition="dirichlet:0.1",
        num_clients=lab.pick(smoke=5, cpu=100, paper=100),
        split="0.8,0.1,0.1",
        standardize=True,
        model=lab.pick(smoke="logreg", cpu="mlp", paper="resnet18"),
        augment=lab.pick(smoke=None, cpu="crop,flip", paper="crop,flip"),
        rounds=lab.pick(smoke=4, cpu=20, paper=1000),
        clients_per_round=lab.pick(smoke=4, cpu=10, paper=10),
        local_epochs=lab.pick(smoke=1, cpu=1, paper=5),
        batch_size=50,
        lr_decay=0.998,
        weight_decay=1e-3,
        clip_norm=10.0,
        eval_every=lab.pick(smoke=2, cpu=5, paper=10),
    )
    rows = []
    for row in sweep.final:
        own = {name: value for name, value in row.settings.items() if name != "algorithm"}
        chosen = " ".join(f"{name}={value}" for name, value in own.items())
        accuracy = scores.percent(row, "global_test_accuracy")
        rows.append((row.arm, chosen, *accuracy, row.seeds, row.diverged))
    report = fs.Report(sweep.folder, split="global_test")
    report.write(lab.out / "table.tex")
    columns = "Method", "Chosen", "Accuracy %", "Deviation", "Seeds", "Diverged"
    return Result(columns, rows, report.figure("progress"))


if __name__ == "__main__":
    main(run)
