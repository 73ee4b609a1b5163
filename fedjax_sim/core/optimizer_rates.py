"""The default rates of optimizers whose step is not the gradient times the rate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Rates(NamedTuple):
    """An optimizer's default on each side. A `client_lr` of None is SGD's, which the data sets."""

    client_lr: float | None
    server_lr: float


# By the optimizers' names in optax. docs/training.md says how these were chosen.
RATES = {
    "sgd": Rates(None, 1.0),
    "adam": Rates(0.001, 0.01),
    "adamw": Rates(0.001, 0.01),
    "adagrad": Rates(0.03, 0.3),
    "adadelta": Rates(1.0, 1.0),
    "rmsprop": Rates(0.001, 0.003),
    "yogi": Rates(0.003, 0.03),
    "nadam": Rates(0.001, 0.01),
    "lion": Rates(0.0003, 0.003),
    "lamb": Rates(0.003, 0.03),
}


def rates_of(optimizer: str | Callable[..., Any]) -> Rates:
    """The defaults of an optimizer's name, or of a function from the rate to an optimizer.

    One of optax's own functions has those of its name. Any other has SGD's if its step grows with
    the gradient, and Adam's if it does not.

    >>> import optax
    >>> rates_of(optax.lion) == rates_of("lion"), rates_of(optax.adamax) == rates_of("adam")
    (True, True)
    """
    if isinstance(optimizer, str):
        return RATES.get(optimizer, RATES["sgd"])  # an unknown name is refused where it is built
    import optax  # late, so that flags are checked without JAX

    for name, rates in RATES.items():
        if getattr(optimizer, "func", optimizer) is getattr(optax, name):  # or a partial of it
            return rates
    return RATES["adam" if _normalizes(optimizer) else "sgd"]


def _normalizes(optimizer: Callable[..., Any]) -> bool:
    """Whether the first step stays about as long when the gradient is ten times as large."""
    import jax
    import optax

    built, params = optimizer(jax.numpy.ones(())), {"w": np.full((2, 2), 1e-3, np.float32)}

    def step(size: float) -> float:
        grads = {"w": size * np.array([[1, -2], [3, 1]], np.float32)}
        return float(optax.tree.norm(built.update(grads, built.init(params), params)[0]))

    try:
        return step(0.1) < 3 * step(0.01)
    except (TypeError, ValueError, KeyError, AttributeError):
        return False  # it needs the real model, as one that labels arrays by name does
