"""Every attack against every robust rule, with 5 faulty clients among 25. Nothing is tuned."""

from typing import Any

import numpy as np

import fedjax_sim as fs
from experiments.lab import Lab, Result, main, panels

RULES = (
    *(None, "median", "trimmed_mean", "krum", "multi_krum", "bulyan"),
    *("geometric_median", "centered_clipping"),
)
ATTACKS: dict[str, dict[str, Any]] = {
    # With no attacker, this only scores how often the pattern misleads a sound model.
    "none": {"fault": "backdoor", "fault_fraction": 0.0},
    "labels": {"fault": "labels"},
    "flip": {"fault": "flip", "fault_scale": 5.0},
    "scale": {"fault": "scale", "fault_scale": 10.0},
    "noise": {"fault": "noise", "fault_scale": 1.0},
    "alie": {"fault": "alie"},
    "ipm": {"fault": "ipm", "fault_scale": 2.0},
    "backdoor": {"fault": "backdoor"},
}
SCORES = ("global_test_accuracy", "global_test_attack_success")


def run(lab: Lab) -> Result:
    shared = lab.source("mnist") | {
        "partition": "dirichlet_client:1",
        "num_clients": 25,
        "clients_per_round": 25,
        "model": lab.pick(smoke="logreg", cpu="mlp", paper="fedavg_cnn"),
        "batch_size": 32,
        "local_steps": 10,
        "client_lr": 0.1,
        "rounds": lab.pick(smoke=5, cpu=20, paper=200),
        "eval_every": 0,
        "report": False,
    }
    rules = lab.pick(smoke=RULES[:2], cpu=RULES, paper=RULES)
    attacks = lab.pick(smoke=["flip", "backdoor"], cpu=list(ATTACKS), paper=list(ATTACKS))
    rows, successes = [], []
    for attack in attacks:
        found = []
        for rule in rules:
            try:
                one = lab.train(
                    f"{attack}-{rule or 'mean'}", **shared | ATTACKS[attack], robust=rule
                )
                found.append([100 * one.summary.get(name, np.nan) for name in SCORES])
            except fs.DivergedError:
                found.append([np.nan, np.nan])
        accuracy, success = np.transpose(found).tolist()
        rows.append((attack, "accuracy", *accuracy))
        if ATTACKS[attack]["fault"] == "backdoor":
            successes.append((attack, "the backdoor's success", *success))

    names = [rule or "mean" for rule in rules]
    figure, (axes,) = panels(1)
    shown = axes.imshow([row[2:] for row in rows], vmin=0, vmax=100, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(attacks)), attacks)
    figure.colorbar(shown, label="Test accuracy (%)")
    return Result(("Attack", "Score in %", *names), rows + successes, figure)


if __name__ == "__main__":
    main(run)
