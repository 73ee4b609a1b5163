"""The optax optimizers that a run's Training describes."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fedjax_sim.core.algorithm import Context
from fedjax_sim.core.errors import check_choice

NAMES = ("sgd", "adam", "adamw", "adagrad", "adadelta", "rmsprop", "yogi", "nadam", "lion", "lamb")
_DECOUPLED = ("adamw", "lion", "lamb")  # these decay weights apart from the gradient


def client_optimizer(context: Context) -> optax.GradientTransformation:
    """Weight decay, then momentum, then the optimizer: the order of PyTorch's SGD."""
    hparams = context.hparams
    if context.training.client_optimizer in _DECOUPLED:
        build = getattr(optax, str(context.training.client_optimizer))
        return build(hparams["client_lr"], weight_decay=hparams.get("weight_decay", 0.0))
    chain = []
    if "weight_decay" in hparams:
        chain.append(optax.add_decayed_weights(hparams["weight_decay"]))
    if "client_momentum" in hparams:
        chain.append(optax.trace(hparams["client_momentum"]))
    chosen = _build("client_optimizer", context.training.client_optimizer, hparams["client_lr"])
    return optax.chain(*chain, chosen)


def server_optimizer(context: Context) -> optax.GradientTransformation:
    """The optimizer that takes the negated mean update as its gradient."""
    chosen = context.training.server_optimizer
    return _build("server_optimizer", chosen, context.hparams["server_lr"])


def _build(
    what: str, chosen: str | Callable[..., Any], rate: jax.Array
) -> optax.GradientTransformation:
    if callable(chosen):
        return chosen(rate)
    check_choice(what, chosen, NAMES)
    return getattr(optax, chosen)(rate, **{"weight_decay": 0.0} if chosen in _DECOUPLED else {})
