"""FedAvg on a ReLU network in plain NumPy, which shares only the data with the simulator."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

import fedjax_sim as fs

COHORT, BATCH = 10, 10
Layers = list[np.ndarray]  # each layer's matrix and then its bias


def activations(layers: Layers, pixels: np.ndarray) -> Layers:
    """Each layer's input, and last the logits."""
    found = [pixels.reshape(len(pixels), -1).astype(np.float32) / 255]
    for at in range(0, len(layers), 2):
        z = found[-1] @ layers[at] + layers[at + 1]
        found.append(z if at + 2 == len(layers) else np.maximum(z, 0))
    return found


def sgd_step(layers: Layers, pixels: np.ndarray, labels: np.ndarray, rate: float) -> None:
    *inputs, logits = activations(layers, pixels)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    error *= rate / len(labels)
    for at, x in reversed(list(enumerate(inputs))):
        earlier = (error @ layers[2 * at].T) * (x > 0) if at else error
        layers[2 * at] -= x.T @ error
        layers[2 * at + 1] -= error.sum(axis=0)
        error = earlier


def accuracies(
    data: fs.FederatedData, widths: Sequence[int], rate: float, target: float, rounds: int
) -> list[float]:
    """The official test set's accuracy after each round of one epoch, until it meets the target."""
    rng, test, found = np.random.default_rng(0), data.server_test or {}, [0.0]
    model: Layers = []
    for shape in pairwise(widths):
        glorot = rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))
        model += [glorot.astype(np.float32), np.zeros(shape[1], np.float32)]
    while found[-1] < target and len(found) <= rounds:
        trained = []
        for client in rng.choice(data.num_clients, COHORT, replace=False):
            own, layers = data.splits["train"].client(client), [one.copy() for one in model]
            order = rng.permutation(len(own["y"]))
            for rows in np.split(order, range(BATCH, len(order), BATCH)):
                sgd_step(layers, own["x"][rows], own["y"][rows], rate)
            trained.append(layers)
        model = [np.mean(each, axis=0) for each in zip(*trained, strict=True)]
        found.append(np.mean(activations(model, test["x"][:])[-1].argmax(axis=1) == test["y"]))
    return found[1:]
