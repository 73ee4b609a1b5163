"""APFL."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.settings import check_switch
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import BY_SGD


class Personal(NamedTuple):
    """A client's state."""

    v: Params
    a: jax.Array
    has_trained: jax.Array

    def mixed(self, model: Model) -> Model:
        """a * v + (1 - a) * `model`, or `model` itself on a client that has not trained."""
        pull = trees.scale(self.a * self.has_trained, trees.sub(self.v, model.params))
        return model._replace(params=trees.add(model.params, pull))


def apfl(*, a: float = 0.5, adaptive: bool = True) -> Algorithm:
    """Beside FedAvg, each client learns a model v, and a share a of it in its personal model x.

        x = a * v + (1 - a) * y
        v -= lr * a * g(x),  a = clip(a - lr * (v - y) . g(x), 0, 1)

    y is the client's copy of the global model, before the step on the same batch. v starts as the
    global model on a client's first visit. A client is evaluated with the global model for y.

    Deng, Kamani and Mahdavi, "Adaptive Personalized Federated Learning", arXiv:2003.13461.

    Args:
        a: Each client's first share.
        adaptive: Whether that share is learnt.

    >>> dict(apfl(a=0.25).hparams)
    {'a': 0.25}
    """
    check_switch("adaptive", adaptive)

    def init_client(params: Params, context: Context) -> Personal:
        return Personal(trees.zeros_like(params), context.hparams["a"], jnp.array(False))

    def begin(local: Local) -> Personal:
        v = trees.where(local.state.has_trained, local.state.v, local.params)
        return Personal(v, local.state.a, jnp.array(True))

    def step(own: Personal, batch: Batch, local: Local) -> Personal:
        g, rate = batch.gradient(own.mixed(local.model)).grads, local.hparams["client_lr"]
        slope = trees.dot(trees.sub(own.v, local.model.params), g) if adaptive else 0
        v = trees.sub(own.v, trees.scale(rate * own.a, g))
        return own._replace(v=v, a=jnp.clip(own.a - rate * slope, 0, 1))

    part = Part(
        name="apfl",
        hparams={"a": a},
        hparam_checks={"a": zero_to_one},
        defaults=BY_SGD,
        forbids={"personal": "it mixes a whole personal model with a whole global one"},
        init_client=init_client,
        begin=begin,
        step=step,
        finish=lambda trained, delta, local: (None, local.carry),
        client_model=lambda model, own: own.mixed(model),
    )
    return compose(part)
