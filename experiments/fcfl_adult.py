"""FCFL on Adult: two clients' accuracy, with a budget of 0.05 on the disparity between races.

Cui et al., "Addressing Algorithmic Disparity and Performance Inconsistency in Federated Learning",
NeurIPS 2021. As there, the contrast is the same method without a budget.
"""

from experiments import scores
from experiments.lab import Lab, Result, main, panels

BUDGET = 0.05
# Each client's accuracy and gap, from the authors' logs.
PUBLISHED = {
    "No budget": {"doctorate": (73.5, 0.158), "other": (82.9, 0.074)},
    "FCFL": {"doctorate": (72.9, 0.001), "other": (82.0, 0.045)},
}


def run(lab: Lab) -> Result:
    shared = lab.source("adult") | {
        "variant": "fcfl",
        "sensitive_column": "race",
        "algorithm": "fcfl",
        "diagnostics": "disparity",
        "eval_every": 0,
    }
    runs = {
        "No budget": lab.train(
            "no-budget",
            **shared,
            hparams="eps=none",
            rounds=lab.pick(smoke=100, cpu=1800, paper=1800),
            client_lr=0.13,
        ),
        "FCFL": lab.train(
            "fcfl",
            **shared,
            hparams=f"eps={BUDGET}",
            rounds=lab.pick(smoke=100, cpu=2300, paper=2300),
            client_lr=0.03,
        ),
    }
    rows = []
    for name, one in runs.items():
        columns = [
            scores.by_client(one, c) for c in ("client", "accuracy", "demographic_parity_gap")
        ]
        for client, accuracy, gap in zip(*columns, strict=True):
            rows.append((name, client, 100 * accuracy, gap, *PUBLISHED[name][client]))

    figure, (left, right) = panels(2)
    left.plot(*scores.curve(runs["FCFL"], "max_train_loss"), marker="")
    right.plot(*scores.curve(runs["FCFL"], "max_soft_disparity"), marker="", label="FCFL")
    right.axhline(BUDGET, color="grey", linestyle=":", marker="", label="budget")
    left.set(xlabel="Round", ylabel="Worst client's training loss (nats)")
    right.set(xlabel="Round", ylabel="Worst client's soft training disparity")
    right.legend()
    heads = "Method", "Client", "Accuracy %", "Parity gap", "Published %", "Published gap"
    return Result(heads, rows, figure)


if __name__ == "__main__":
    main(run)
