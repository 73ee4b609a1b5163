"""A model with a body and a dense head, as a Task and in float64 NumPy on one vector."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from tests.algos.loops import cross_entropy, numeric_gradient
from tests.support import CLASSES, FEATURES

WIDTH = 4
SIZE = FEATURES * WIDTH + (WIDTH + 1) * CLASSES
IS_HEAD = np.arange(SIZE) >= FEATURES * WIDTH  # in `loops.vector`: the body, the bias, the kernel


@cache
def two_layers(data):
    def init(key):
        shapes = {"body": (FEATURES, WIDTH), "kernel": (WIDTH, CLASSES), "bias": (CLASSES,)}
        drawn = zip(shapes.items(), jax.random.split(key, 3), strict=True)
        head = {name: jax.random.normal(own, shape) / 2 for (name, shape), own in drawn}
        return {"body": head.pop("body"), "head": head}

    def apply(params, x):
        features, head = jnp.tanh(x @ params["body"]), params["head"]
        return {"outputs": features @ head["kernel"] + head["bias"], "features": features}

    return fs.make_task(fs.Function(init, apply), data)


def features(w, x):
    return np.tanh(x @ w[~IS_HEAD].reshape(FEATURES, WIDTH))


def logits(w, x):
    bias, kernel = np.split(w[IS_HEAD], [CLASSES])
    return features(w, x) @ kernel.reshape(WIDTH, CLASSES) + bias


def loss(w, x, labels):
    return cross_entropy(logits(w, x), labels)


def gradient(w, x, labels, objective=loss):
    return numeric_gradient(lambda y: objective(y, x, labels), w)
