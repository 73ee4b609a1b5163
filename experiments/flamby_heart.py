"""FLamby's heart disease benchmark: four hospitals, with the published rates and five seeds."""

import math
from typing import Any

import numpy as np

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

_ADAPTIVE = {"b2": 0.999, "tau": 1e-8, "server_lr": 0.01}
_FEDERATED = {"local_steps": 100, "rounds": 15}
# Each with the published mean and deviation.
ARMS: dict[str, tuple[dict[str, Any], float, float]] = {
    "Pooled": (
        {"algorithm": "centralized", "client_optimizer": "adam", "client_lr": 0.001, "rounds": 50}
        | {"variant": "flamby_pooled"},
        79.5,
        0.2,
    ),
    "FedAvg": ({"client_lr": 0.001, **_FEDERATED}, 74.8, 2.4),
    "FedProx": ({"client_lr": 0.001, "mu": 0.01, **_FEDERATED}, 74.8, 2.4),
    "SCAFFOLD": ({"client_lr": 0.001, **_FEDERATED}, 74.8, 2.4),
    # FLamby's SCAFFOLD weights hospitals by size, and ours equally. This row shows the effect.
    "FedAvg, equal weights": (
        {"algorithm": f"{__name__}:equal", "client_lr": 0.001, **_FEDERATED},
        math.nan,
        math.nan,
    ),
    "FedAdam": ({"client_lr": 0.01, **_ADAPTIVE, **_FEDERATED}, 77.9, 1.4),
    "FedYogi": ({"client_lr": 0.003162, **_ADAPTIVE, **_FEDERATED}, 77.9, 1.4),
}


def equal() -> fs.Algorithm:
    return fs.compose(fs.Part(name="equal", weight=lambda local: 1.0))


def run(lab: Lab) -> Result:
    sweep = lab.sweep(
        "comparison",
        **lab.source("heart"),
        variant="flamby",
        model="experiments.models:torch_linear",
        arms={name: settings for name, (settings, *_) in ARMS.items()},
        seeds=range(lab.pick(smoke=1, cpu=5, paper=5)),
        batch_size=4,
        eval_every=0,
    )
    rows = [
        (name, *scores.percent(scores.final(sweep, name), "global_test_accuracy"), *published)
        for name, (_, *published) in ARMS.items()
    ]
    figure, (axes,) = panels(1)
    names, *values = zip(*rows, strict=True)
    for shift, label, found in ((-0.1, "Ours", values[:2]), (0.1, "Published", values[2:])):
        axes.errorbar(np.arange(len(rows)) + shift, *found, linestyle="", label=label)
    axes.set(xticks=range(len(rows)), xticklabels=names, ylabel="Pooled test accuracy (%)")
    axes.legend()
    columns = "Method", "Accuracy %", "Deviation", "Published %", "Published deviation"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
