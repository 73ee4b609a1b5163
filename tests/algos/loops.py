"""Federated rounds in float64 NumPy, one client at a time, for the algorithms to be held to."""

from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from tests.support import assert_close, batches, gradient, matrix

ROUNDS, LR = 4, 0.1


@dataclass
class Knob:
    """A schedule that a test turns by hand, so that one compilation serves several values."""

    value: float

    def __call__(self, round):
        return self.value


def sgd(y, steps, grad=gradient, lr=LR, momentum=0.0):
    u = 0
    for x, labels in steps:
        u = momentum * u + grad(y, x, labels)
        y = y - lr * u
    return y


def plain(w, client, steps):
    return sgd(w, steps)


def sizes(sim, clients):
    return sim.data.splits["train"].sizes[clients]


def by_size(sim):
    return lambda w, ys, clients: np.average(ys, axis=0, weights=sizes(sim, clients))


def equally(w, ys, clients):
    return np.mean(ys, axis=0)


def follow(sim, train=plain, combine=None, *, read=matrix, rounds=ROUNDS, tolerance=1e-4):
    """Runs `sim` beside a NumPy loop, and compares how far the two have moved after each round.

    `train` is (w, client, its batches) -> y, and `combine` is (w, ys, clients) -> the next w.
    Returns the last state, the last w, and each round's metrics.
    """
    state, history, combine = sim.init(), [], combine or by_size(sim)
    w = first = read(sim.model(state).params)
    for round in range(rounds):
        clients = sim.plan(round).clients
        w = combine(w, np.array([train(w, i, batches(sim, round, i)) for i in clients]), clients)
        state, metrics = sim.step(state)
        assert_close(read(sim.model(state).params) - first, w - first, tolerance)
        history.append(metrics)
    return state, w, history


def visitors(sim, rounds):
    """The clients that take part in the first rounds. Some must be left over."""
    seen = {int(i) for round in range(rounds) for i in sim.plan(round).clients}
    assert len(seen) < sim.data.num_clients
    return seen


def vector(params):
    """Any model's parameters as one float64 vector, in the order of their names."""
    return np.concatenate([np.ravel(params[name]) for name in sorted(params)]).astype(float)


def numeric_gradient(function, y, step=1e-6):
    shifts = step * np.eye(y.size).reshape(-1, *y.shape)
    slopes = [(function(y + shift) - function(y - shift)) / (2 * step) for shift in shifts]
    return np.reshape(slopes, y.shape)


def logits(w, x):
    return x @ w[:-1] + w[-1]


def cross_entropy(scores, labels):
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(labels)), labels])


def regrouped(data, offsets):
    """The training examples of `data` alone, cut into other clients."""
    train = Split(data.splits["train"].fields, np.array(offsets))
    return replace(data, client_ids=data.client_ids[: len(offsets) - 1], splits={"train": train})


@cache
def bowls(centres, counts):
    """The data and the task on which client i's loss is |y - centres[i]|^2 / 2."""
    z = np.repeat(np.array(centres, "float32"), counts, axis=0)
    split = Split({"x": z, "y": z}, np.cumsum([0, *counts]))
    data = fs.FederatedData(
        client_ids=np.array([f"c{i}" for i in range(len(counts))]),
        splits={"train": split, "val": split},
        num_classes=None,
    )
    point = fs.Function(
        lambda key: {"y": jax.random.normal(key, z.shape[1:])},
        lambda params, x: jnp.broadcast_to(params["y"], x.shape),
    )
    return data, fs.make_task(point, data, loss=lambda y, e: jnp.sum((y - e.y) ** 2, axis=1) / 2)
