"""LEAF's Table 2, Synthetic: FedAvg against a model for each client.

Two baselines that LEAF lacks show where the gap comes from: one epoch on the pooled data,
which is about as many examples as each of the others sees, and each client's commonest label.
"""

from typing import Any

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

PUBLISHED = {("FedAvg", "leaf_logreg"): 71.89, ("Local", "leaf_logreg"): 87.34}


def run(lab: Lab) -> Result:
    source: dict[str, Any] = {
        "dataset": "synthetic",
        "num_clients": lab.pick(smoke=50, cpu=1000, paper=1000),
    }
    both = ["leaf_logreg", "logreg"]
    models = lab.pick(smoke=both[:1], cpu=both, paper=both)
    arms = {
        "FedAvg": {"rounds": lab.pick(smoke=5, cpu=100, paper=100), "clients_per_round": 10},
        "Local": {"algorithm": "local", "rounds": 1},
        "Centralized": {"algorithm": "centralized", "rounds": 1},
    }
    seeds = range(lab.pick(smoke=2, cpu=5, paper=5))
    sweep = lab.sweep(
        "synthetic",
        **source,
        arms=arms,
        across={"model": models},
        seeds=seeds,
        split="0.6,0.2,0.2",
        local_epochs=1,
        batch_size=5,
        client_lr=0.1,
        eval_every=0,
    )
    baseline = scores.commonest_label_accuracy(fs.load_data(**source, split="0.6,0.2,0.2"))

    rows: list[tuple] = []
    figure, (axes,) = panels(1)
    for place, model in enumerate(models):
        x, y = [], []
        for index, arm in enumerate(arms):
            row = scores.final(sweep, arm, model=model)
            each = [100 * one.summary["test_accuracy"] for one in scores.runs_of(row)]
            rows.append((arm, model, *scores.percent(row), len(each), PUBLISHED.get((arm, model))))
            x += [index + 0.2 * place - 0.1] * len(each)
            y += each
        axes.plot(x, y, linestyle="", label=f"{model}, each seed")
    rows.append(("Commonest label", None, baseline, None, None, None))
    axes.plot([-0.2, 0.8], list(PUBLISHED.values()), "k*", markersize=9, label="published")
    axes.axhline(baseline, color="grey", linestyle=":", marker="", label="commonest label")
    axes.set(xticks=range(len(arms)), xticklabels=list(arms), ylabel="Test accuracy (%)")
    axes.legend()
    columns = "Method", "Model", "Accuracy %", "Deviation", "Seeds", "Published %"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
