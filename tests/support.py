"""Small federations, and the NumPy pieces from which tests write their own reference loops."""

from dataclasses import replace
from functools import cache

import chex
import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core import keys
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.trials import Trials

SIZES = (1, 3, 4, 7, 12, 13, 30)
FEATURES, CLASSES = 6, 3
STRUCTURES = (
    *("fedbuff", "fedasync", "gossip_sgd", "dfedavgm", "gradient_tracking", "hierfavg"),
    *("heterofl", "fedrolex", "flexlora", "ifca"),
)


@cache
def federation(sizes=SIZES, shape=(FEATURES,), classes=CLASSES):
    """Uneven clients with shifted features, and 3 to 5 validation and test examples each."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(len(sizes), *shape))
    rule = rng.normal(size=(np.prod(shape), classes))

    def split(sizes):
        x = (np.repeat(centres, sizes, 0) + rng.normal(size=(sum(sizes), *shape))).astype("float32")
        y = (x.reshape(len(x), -1) @ rule).argmax(axis=1)
        return Split({"x": x, "y": y}, np.cumsum([0, *sizes]))

    few = [3 + i % 3 for i in range(len(sizes))]
    return fs.FederatedData(
        client_ids=np.array([f"c{i}" for i in range(len(sizes))]),
        splits={"train": split(sizes), "val": split(few), "test": split(few)},
        num_classes=classes,
        is_public=True,  # so that privacy's noise is seeded
    )


@cache
def logreg(data):
    return fs.make_task("logreg", data)


def devices(count):
    """So many devices, and never fewer."""
    assert count <= jax.device_count(), "Mark this test four_devices."
    return jax.devices()[:count]


def on_four_devices(*values, **options):
    """One case of a parametrized test, marked four_devices."""
    return pytest.param(*values, marks=pytest.mark.four_devices, **options)


def slow(*values, **options):
    """One case of a parametrized test, marked slow."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def simulate(algorithm, data=None, task=None, *, training=None, **options):
    """A simulation, of logistic regression on `federation()` unless told."""
    data = data or federation()
    options = {"clients_per_round": min(4, data.num_clients)} | options
    training = training or fs.Training(client_lr=0.1, batch_size=4)
    training = replace(training, client_lr=training.client_lr or 0.1)
    return fs.Simulation(task or logreg(data), data, algorithm, training, **options)


def run_together(trials, rounds, states=None):
    """The last states of these variants, or None if they diverged, and their rounds' metrics."""
    states, rows = states or [one.init() for one in trials], [[] for _ in trials]
    together = Trials(trials)
    while any(due := [one if one and one.round < rounds else None for one in states]):
        block = together.advance(due, lambda completed: rounds - completed)
        for at, found in block.metrics.items():
            states[at] = None if at in block.diverged else block.states[at]
            rows[at] += found
    return states, rows


def run(sim, rounds):
    """The state after some rounds, and each round's metrics."""
    state, history = sim.init(), []
    for _ in range(rounds):
        state, metrics = sim.step(state)
        history.append(metrics)
    return state, history


def assert_close(actual, expected, tolerance=1e-5):
    """Two pytrees have one structure, and each leaf agrees relative to that leaf's own norm."""

    def close(a, b):
        return a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)

    def describe(a, b):
        if a.shape != b.shape:
            return f"The shape is {a.shape}, not {b.shape}."
        return f"The error is {np.linalg.norm(a - b):.3g}, at a norm of {np.linalg.norm(b):.3g}."

    trees = jax.tree.map(lambda leaf: np.asarray(leaf, float), (actual, expected))
    chex.assert_trees_all_equal_comparator(close, describe, *trees)


def matrix(params):
    """A logreg model as one float64 array [features + 1, classes], with the bias last."""
    return np.vstack([params["head/kernel"], params["head/bias"]]).astype(float)


def softmax_loss_and_gradient(w, x, y):
    """The mean cross-entropy of `matrix` w, and its gradient, by hand."""
    x = np.column_stack([x, np.ones(len(x))])
    logits = x @ w
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    loss = -np.log(p[np.arange(len(y)), y]).mean()
    return loss, x.T @ (p - np.eye(w.shape[1])[y]) / len(y)


def gradient(w, x, y):
    return softmax_loss_and_gradient(w, x, y)[1]


def examples(data, client, split="train"):
    own = data.splits[split].client(client)
    return own["x"], own["y"]


def batches(sim, round, client, name="train", epochs=None):
    """A client's (x, y) batches in a round. Only the shuffle is the engine's."""
    x, y = examples(sim.data, client)
    size, steps = sim.training.batch_size or len(y), sim.training.local_steps
    found = []
    for epoch in range(epochs or steps or sim.training.local_epochs or 1):
        order = keys.shuffles(sim.seed, round, name, *np.array([[client], [epoch], [len(y)]]))
        found += [(x[rows], y[rows]) for rows in np.split(order, range(size, len(y), size))]
    return found[:steps]
