"""Accuracy against bytes for a star, a ring and a hierarchy, on clients with skewed labels."""

import numpy as np

from experiments import scores
from experiments.lab import Lab, Result, main, panels

# All have the same local training, so DFedAvgM has no momentum here.
NETWORKS = {
    "Star": {"algorithm": "fedavg"},
    "Ring": {"algorithm": "dfedavgm", "hparams": "momentum=0", "topology": "ring"},
    "Hierarchy": {"algorithm": "hierfavg", "hparams": "edges=4,k2=5"},
}


def run(lab: Lab) -> Result:
    clients = lab.pick(smoke=8, cpu=20, paper=100)
    rows = []
    figure, (left, right) = panels(2)
    for name, settings in NETWORKS.items():
        one = lab.train(
            name.lower(),
            **lab.source("mnist") | settings,
            model=lab.pick(smoke="logreg", cpu="mlp", paper="fedavg_cnn"),
            partition="dirichlet:0.3",
            num_clients=clients,
            clients_per_round=clients,
            client_lr=0.05,
            local_steps=10,
            rounds=lab.pick(smoke=10, cpu=100, paper=500),
            eval_every=5,
        )
        scored, accuracy = scores.curve(one, "global_test_accuracy")
        logged = one.rounds()
        up, down = (logged[f"bytes_{way}"].to_numpy() for way in ("up", "down"))
        if name == "Ring":  # what one node sends, another receives
            total, busiest = up, (up + down) / clients
        elif name == "Hierarchy":
            cloud = logged["edge_bytes_up"].to_numpy() + logged["edge_bytes_down"].to_numpy()
            total, busiest = up + down + cloud, (up + down + cloud) / 4  # an edge server
        else:
            total = busiest = up + down
        total, busiest = (np.cumsum(values)[scored - 1] for values in (total, busiest))
        own = 100 * one.summary["test_accuracy"]
        rows.append((name, 100 * float(accuracy[-1]), own, int(total[-1]), int(busiest[-1])))
        left.plot(total / 1e9, 100 * accuracy, label=name)
        right.plot(busiest / 1e9, 100 * accuracy)
    left.set(xlabel="All links (GB)", ylabel="The mean model's test accuracy (%)")
    right.set(xlabel="Through the busiest machine (GB)", xscale="log")
    left.legend()
    columns = "Network", "Accuracy %", "On the clients' tests %", "Bytes", "The busiest machine's"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
