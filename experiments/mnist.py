"""The setting that the MNIST scripts share.

It is that of Haroon, Saeed and Khan, "Federated Learning Optimization: A Comparative Analysis":
all clients in every round, batches of 128, and a fifth of MNIST's training images for testing.
"""

from typing import Any

import numpy as np

import fedjax_sim as fs
from experiments.lab import Lab


def settings(lab: Lab, partition: str, clients: int = 5) -> dict[str, Any]:
    """The data, model and batch size. At cpu scale that is a tenth of the images, and the MLP."""
    share = lab.pick(smoke=1.0, cpu=0.1, paper=1.0)
    images = fs.load_data(**lab.source("mnist"), num_clients=10, sample_fraction=share, split="1")
    data = fs.rearrange(images, partition=partition, num_clients=clients, split="0.7,0.1,0.2")
    return {
        "dataset": "mnist",
        "data": data,
        "model": lab.pick(smoke="logreg", cpu="mlp", paper="small_cnn"),
        "batch_size": 128,
    }


def seeds(lab: Lab) -> range:
    return range(lab.pick(smoke=1, cpu=3, paper=3))


def rates(lab: Lab) -> list[float]:
    """The learning rates among which each method chooses, on validation data."""
    grid = [0.01, 0.03, 0.1, 0.3, 1.0]
    return lab.pick(smoke=[0.0001, 0.3], cpu=grid, paper=[0.001, 0.003, *grid])


def all_images(lab: Lab) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels of the training set, and then of the official test set."""
    data = fs.load_data(**lab.source("mnist"), num_clients=10, split="1")
    parts = data.splits["train"].fields, data.server_test or {}
    x, y = (np.concatenate([one[name][:] for one in parts]) for name in "xy")
    return x, y
