"""Times a local step of FedBuff and of gossip on a ring, in turn with FedAvg's.

    python -m benchmarks.structures [--turns=9]

All run logistic regression on the 1,000 synthetic clients, many rounds at a time as `train` does.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import fedjax_sim as fs
from fedjax_sim.engine.trials import Trials

EPOCH, STEP = {"local_epochs": 1}, {"local_steps": 1}
BUFFER = {"clients_per_round": 100}
# A case has a method, its local work, and more settings. It is compared with the last "fedavg".
CASES: dict[str, tuple[fs.Algorithm, dict[str, Any], dict[str, Any]]] = {
    "fedavg, cohort 100": (fs.fedavg(), EPOCH, BUFFER),
    "fedbuff, equal devices": (fs.fedbuff(concurrency=1000), EPOCH, BUFFER),
    "fedbuff, uneven devices": (
        fs.fedbuff(concurrency=1000),
        EPOCH,
        BUFFER | {"fleet": fs.Fleet("lognormal")},
    ),
    "dfedavgm, ring": (fs.dfedavgm(), EPOCH, {}),
    "gossip_sgd, ring": (fs.gossip_sgd(), EPOCH, {}),
    "fedavg, everyone, one step": (fs.fedavg(), STEP, {"clients_per_round": 1000}),
    "gossip_sgd, ring, one step": (fs.gossip_sgd(), STEP, {}),
    "gradient_tracking, ring, one step": (fs.gradient_tracking(), STEP, {}),
}
_CLIENTS_A_TURN = 20_000


def turns(simulation: fs.Simulation) -> Iterator[float]:
    """Yields each turn's microseconds a local step."""
    trials, state = Trials([simulation]), simulation.init()
    while True:
        end = state.round + _CLIENTS_A_TURN // simulation.clients_per_round
        started, steps = time.perf_counter(), 0
        while state.round < end:
            block = trials.advance([state], lambda round, end=end: end - round)
            state = block.states[0]
            steps += sum(row["local_steps"] for row in block.metrics[0])
        yield 1e6 * (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=9)
    count = parser.parse_args().turns
    data = fs.load_data("synthetic", split="1")
    task = fs.make_task("logreg", data)
    runs = [
        turns(fs.Simulation(task, data, method, fs.Training(client_lr=0.002, **work), **settings))
        for method, work, settings in CASES.values()
    ]
    found = np.array([list(map(next, runs)) for _ in range(2 + count)])[2:]  # two to warm up
    print(f"{'':34} us a step  times FedAvg's")
    for name, times in zip(CASES, found.T, strict=True):
        if name.startswith("fedavg"):
            base = times
        print(f"{name:34}{np.median(times):10.2f}{np.median(times / base):16.2f}")


if __name__ == "__main__":
    main()
