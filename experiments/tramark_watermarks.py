"""TraMark on Fashion-MNIST: how many clients' models are traced, and what that costs in accuracy.

Xu et al., "Traceable Black-Box Watermarks for Federated Learning", arXiv:2505.13651. The triggers
are MNIST's digits.
"""

import numpy as np

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

CLIENTS = 10
# The verification rate and accuracy of TraMark, and FedAvg's accuracy.
PUBLISHED = {"iid": (96.67, 91.20, 92.60), "dirichlet_capped:0.5": (100.0, 91.31, 91.52)}


def accuracies(marked: fs.LoadedRun) -> np.ndarray:
    """The paper's measure: each client's model on the whole test set, in percent."""
    test = marked.simulation.data.server_test
    assert test is not None
    guesses = (marked.probabilities(test["x"], client).argmax(axis=1) for client in range(CLIENTS))
    return np.array([100 * np.mean(guess == test["y"]) for guess in guesses])


def run(lab: Lab) -> Result:
    marking = {"triggers": lab.path("mnist")} | lab.pick(
        smoke={"k": 0.1, "injection_lr": 0.004},
        cpu={"k": 0.04, "injection_momentum": 0.0, "injection_lr": 6.5e-4},  # see docs/tramark.md
        paper={},
    )
    shared = lab.source("fashion_mnist") | {
        "pixel_scale": lab.pick(smoke="unit", cpu="signed", paper="signed"),
        "num_clients": CLIENTS,
        "model": lab.pick(smoke="logreg", cpu="mlp", paper="fedavg_cnn"),
        "rounds": lab.pick(smoke=6, cpu=50, paper=50),
        "local_epochs": lab.pick(smoke=1, cpu=1, paper=5),
        "batch_size": 64,
        "client_lr": lab.pick(smoke=0.1, cpu=0.01, paper=0.01),
        "client_momentum": 0.9,
        "weight_decay": 1e-4,
        "eval_every": lab.pick(smoke=2, cpu=5, paper=5),
    }
    rows = []
    figure, (left, right) = panels(2)
    for partition in lab.pick(smoke=["iid"], cpu=["iid"], paper=list(PUBLISHED)):
        name = partition.partition(":")[0]
        marked = lab.train(
            f"tramark-{name}", **shared, partition=partition, algorithm="tramark", hparams=marking
        )
        plain = lab.train(f"fedavg-{name}", **shared, partition=partition)
        each, baseline = accuracies(marked), 100 * plain.summary["global_test_accuracy"]
        traced = 100 * marked.summary["verification_rate"]
        rows.append((partition, traced, each.mean(), baseline, *PUBLISHED[partition]))
        rounds, rate = scores.curve(marked, "verification_rate")
        left.plot(rounds, 100 * rate)
        (line,) = right.plot(each, linestyle="", label=f"TraMark, {name}")
        right.axhline(baseline, color=line.get_color(), ls=":", marker="", label=f"FedAvg, {name}")
    left.set(xlabel="Round", ylabel="Models traced to their owners (%)", ylim=(0, 105))
    right.set(xlabel="Client", xticks=range(CLIENTS), ylabel="Test accuracy (%)")
    figure.legend(loc="outside upper right", ncols=2)
    columns = "Traced %", "Accuracy %", "FedAvg's %"
    published = "Published traced %", "Published accuracy %", "Published FedAvg's %"
    return Result(("Partition", *columns, *published), rows, figure)


if __name__ == "__main__":
    main(run)
