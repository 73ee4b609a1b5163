"""The optax optimizers that a run's Training describes."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.optimizer_rates import RATES
from fedjax_sim.core.trees import Scalar, Tree

_DECOUPLED = ("adamw", "lion", "lamb")  # these decay weights apart from the gradient
_ADAM_FAMILY = ("adam", "adamw", "nadam", "lamb")
# Their second moment starts here, because the slope of its root at zero would make a gradient
# through rounds NaN. The root is lost in rounding beside their eps, and eps_root would cost FLOPs.
_FIRST_NU = 1e-36


def client_optimizer(context: Context) -> optax.GradientTransformation:
    """Weight decay, then momentum, then the optimizer: the order of PyTorch's SGD."""
    hparams = context.hparams
    if context.training.client_optimizer in _DECOUPLED:
        name = str(context.training.client_optimizer)
        return named(name, hparams["client_lr"], hparams.get("weight_decay", 0.0))
    chain = []
    if "weight_decay" in hparams:
        chain.append(optax.add_decayed_weights(hparams["weight_decay"]))
    if "client_momentum" in hparams:
        chain.append(optax.trace(hparams["client_momentum"]))
    chosen = context.training.client_optimizer or "sgd"
    return optax.chain(*chain, _build("client_optimizer", chosen, hparams["client_lr"]))


def server_optimizer(context: Context) -> optax.GradientTransformation:
    """The optimizer that takes the negated mean update as its gradient."""
    chosen = context.training.server_optimizer
    return _build("server_optimizer", chosen, context.hparams["server_lr"])


def _build(
    what: str, chosen: str | Callable[..., Any], rate: jax.Array
) -> optax.GradientTransformation:
    if callable(chosen):
        return _checked(what, chosen(rate))
    check_choice(what, chosen, RATES)
    return named(chosen, rate)


def _checked(what: str, optimizer: Any) -> optax.GradientTransformation:
    """A user's optimizer, whose `init` refuses it if `update` needs more than it will be given."""
    optimizer = optax.with_extra_args_support(optimizer)
    extra = {"value": 0.0} if what == "client_optimizer" else {}

    def init(params: Tree) -> optax.OptState:
        state = optimizer.init(params)
        try:
            jax.eval_shape(optimizer.update, params, state, params, **extra)
        except TypeError as error:
            given = "the parameters and the batch's loss as `value`" if extra else "the parameters"
            raise UsageError(
                f"The {what} is given a gradient with {given}, and fails on them: {error}"
            ) from error
        return state

    return optimizer._replace(init=init)


def named(name: str, rate: Any, weight_decay: Scalar = 0.0) -> optax.GradientTransformation:
    """optax's optimizer of this name, which can be differentiated from its first step."""
    options = {"weight_decay": weight_decay} if name in _DECOUPLED else {}
    optimizer = getattr(optax, name)(rate, **options)
    if name not in _ADAM_FAMILY:
        return optimizer

    def init(params: Tree) -> optax.OptState:
        moments, *others = optimizer.init(params)
        return (moments._replace(nu=optax.tree.full_like(moments.nu, _FIRST_NU)), *others)

    return optimizer._replace(init=init)
