"""The optax optimizers that a run's Training describes."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fedjax_sim.core.algorithm import Context
from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.trees import Scalar

NAMES = ("sgd", "adam", "adamw", "adagrad", "adadelta", "rmsprop", "yogi", "nadam", "lion", "lamb")
_DECOUPLED = ("adamw", "lion", "lamb")  # these decay weights apart from the gradient
_ADAM_FAMILY = ("adam", "adamw", "nadam", "lamb")
# Added under their square root, whose slope at zero would make a gradient through rounds NaN. Its
# root is lost in rounding beside their eps.
_EPS_ROOT = 1e-36


def client_optimizer(context: Context) -> optax.GradientTransformation:
    """Weight decay, then momentum, then the optimizer: the order of PyTorch's SGD."""
    hparams = context.hparams
    if context.training.client_optimizer in _DECOUPLED:
        name = str(context.training.client_optimizer)
        return _named(name, hparams["client_lr"], hparams.get("weight_decay", 0.0))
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
    return _named(chosen, rate, 0.0)


def _named(name: str, rate: jax.Array, weight_decay: Scalar) -> optax.GradientTransformation:
    options: dict[str, Scalar] = {"weight_decay": weight_decay} if name in _DECOUPLED else {}
    if name in _ADAM_FAMILY:
        options["eps_root"] = _EPS_ROOT
    return getattr(optax, name)(rate, **options)
