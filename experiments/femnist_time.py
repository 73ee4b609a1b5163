"""Accuracy against simulated time on uneven devices: FedAvg, over-selection and FedBuff."""

from typing import Any

import numpy as np

from experiments import scores
from experiments.lab import Lab, Result, main, panels


def run(lab: Lab) -> Result:
    at_work, buffer = lab.pick(smoke=(6, 2), cpu=(30, 10), paper=(100, 10))
    rounds, target = lab.pick(smoke=(6, 0.3), cpu=(100, 0.6), paper=(500, 0.8))
    cohort = {"clients_per_round": at_work}
    # The quicker methods get more rounds, so that all go on for a like time.
    arms: dict[str, dict[str, Any]] = {
        "FedAvg": cohort | {"rounds": rounds},
        "Over-selection": cohort | {"rounds": 3 * rounds, "over_selection": 1.3},
        "FedBuff": {"algorithm": "fedbuff", "concurrency": at_work}
        | {"clients_per_round": buffer, "rounds": 12 * rounds},
    }
    rows = []
    figure, (left, right) = panels(2)
    for name, settings in arms.items():
        one = lab.train(
            name.lower(),
            **lab.source("femnist") | settings,
            sample_fraction=lab.pick(smoke=None, cpu=0.1, paper=None),
            model=lab.pick(smoke="logreg", cpu="mlp", paper="leaf_cnn"),
            fleet="lognormal",
            eval_every=lab.pick(smoke=1, cpu=5, paper=10),
        )
        scored, accuracy = scores.curve(one, "test_accuracy")
        spent = (scores.curve(one, column)[1] for column in ("simulated_seconds", "delivered"))
        seconds, updates = (np.cumsum(values)[scored - 1] for values in spent)
        at = np.flatnonzero(accuracy >= target)[:1]
        reached = (*seconds[at].tolist(), *updates[at].astype(int).tolist()) or (None, None)
        last = float(seconds[-1]), 100 * float(accuracy[-1])
        rows.append((name, round(100 * target), *reached, *last))
        left.plot(seconds / 60, 100 * accuracy, label=name, marker="")
        right.plot(updates, 100 * accuracy, marker="")
    left.set(xlabel="Simulated time (minutes)", ylabel="Test accuracy (%)")
    right.set(xlabel="Updates applied", ylabel="Test accuracy (%)")
    left.legend()
    columns = "Method", "Target %", "Seconds to it", "Updates to it", "All seconds", "Accuracy %"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
