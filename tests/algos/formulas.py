"""The papers' rules in NumPy, for the tests of each method alone and of their combinations."""

import math
from functools import cache
from itertools import permutations, product

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from tests.algos.loops import LR, cross_entropy, logits, numeric_gradient, sgd
from tests.support import SIZES, examples, federation, gradient, softmax_loss_and_gradient


def sam_gradient(y, x, labels, rho, eta=None):
    t = np.ones_like(y)
    if eta is not None:
        t[:-1] = np.abs(y[:-1]) + eta
    g = gradient(y, x, labels)
    return gradient(y + rho * t * t * g / np.linalg.norm(t * g), x, labels)


def not_true_gradient(student, teacher, labels, tau):
    """Of the distillation term with respect to the student's logits, by the closed form."""

    def q(scores):
        others = np.exp(scores / tau) * (1 - np.eye(scores.shape[1])[labels])
        return others / others.sum(axis=1, keepdims=True)

    return tau * (q(student) - q(teacher))


def ntd_gradient(y, x, labels, w, beta, tau):
    rows = not_true_gradient(logits(y, x), logits(w, x), labels, tau)
    return gradient(y, x, labels) + beta * np.column_stack([x, np.ones(len(x))]).T @ rows / len(x)


def random_init(**shapes):
    size = sum(map(math.prod, shapes.values()))
    return lambda key: unpack(0.5 * jax.random.normal(key, (size,)), shapes)


def unpack(flat, shapes):
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()]).tolist()
    pieces = zip(shapes.items(), [0, *ends], ends, strict=False)
    return {name: flat[a:b].reshape(shape) for (name, shape), a, b in pieces}


ENCODER = {"encoder": (6, 3), "head": (3, 3)}


@cache
def encoder_task():
    def apply(params, x):
        z = jnp.tanh(x @ params["encoder"])
        return {"outputs": z @ params["head"], "features": z}

    return fs.make_task(fs.Function(random_init(**ENCODER), apply), federation())


def moon_gradient(y, x, labels, w, previous, mu, tau):
    def features(flat):
        return np.tanh(x @ unpack(flat, ENCODER)["encoder"])

    def cos(a, b):
        return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    def loss(y):
        z = features(y)
        positive, negative = (np.exp(cos(z, features(other)) / tau) for other in (w, previous))
        contrastive = -np.log(positive / (positive + negative)).mean()
        return cross_entropy(z @ unpack(y, ENCODER)["head"], labels) + mu * contrastive

    return numeric_gradient(loss, y)


def project(h, others):
    for delta in others:
        if np.sum(h * delta) < 0:
            h = h - np.sum(h * delta) / np.sum(delta * delta) * delta
    return h


def harmonized_means(deltas, weights):
    """FedGH's mean update under every choice of the clients' visiting orders."""
    choices = [
        [project(h, order) for order in permutations(np.delete(deltas, i, axis=0))]
        for i, h in enumerate(deltas)
    ]
    return np.average(list(product(*choices)), axis=1, weights=weights)


def nearest(candidates, target):
    return min(candidates, key=lambda candidate: np.linalg.norm(candidate - target))


def work(steps, momentum=0.0, mu=0.0):
    """a_i with no closed form: how far the optimizer goes on a gradient of 1, over its rate."""
    return -sgd(0.0, [(None, None)] * steps, lambda y, *_: 1 + mu * y, momentum=momentum) / LR


def normalized(w, ys, clients, weights, momentum=0.0, mu=None):
    steps = [-(-SIZES[i] // 4) for i in clients]
    a = np.array([work(k, momentum, mu or 0) for k in steps])
    tau_eff = np.average(a if mu is None else steps, weights=weights(clients))
    return w + tau_eff * np.average((ys - w) / a[:, None, None], axis=0, weights=weights(clients))


def fair_step(w, ys, clients, q):
    losses = [softmax_loss_and_gradient(w, *examples(federation(), i))[0] for i in clients]
    pairs = list(zip(losses, (w - ys) / LR, strict=True))
    h = sum(q * f ** (q - 1) * np.sum(g**2) + f**q / LR for f, g in pairs)
    return w - sum(f**q * g for f, g in pairs) / h
