"""Ditto."""

from fedjax_sim.algos.compose import descent
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.algos.compose.stored_model import StoredModel
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule


def ditto(*, lambda_: float | Schedule = 0.1) -> Algorithm:
    """Beside FedAvg, each client trains a model of its own: v -= lr * (g(v) + lambda * (v - w)).

    w is the global model that the client received. v takes the same batches and optimizer as the
    client's copy of w, starts as w on the client's first visit, and is never sent. A client is
    evaluated with its v, or with the global model if it has never taken part.

    Li, Hu, Beirami and Smith, "Ditto: Fair and Robust Federated Learning Through Personalization",
    ICML 2021.

    Args:
        lambda_: The pull toward w; `lambda` in `--hparams`. With 0, v never hears of others again.

    >>> dict(ditto(lambda_=1.0).hparams)
    {'lambda': 1.0}
    """

    def step(v: descent.Descent, batch: Batch, local: Local) -> descent.Descent:
        pull = trees.scale(local.hparams["lambda"], trees.sub(v.model.params, local.params))
        return descent.step(v, batch, local, correct=lambda grads: trees.add(grads, pull))

    part = Part(
        name="ditto",
        hparams={"lambda": lambda_},
        hparam_checks={"lambda": non_negative},
        forbids={"personal": "it pulls a whole personal model toward a whole global one"},
        init_client=StoredModel.empty,
        begin=lambda local: descent.start(local.state.or_else(local.received), local),
        step=step,
        finish=lambda trained, delta, local: (None, StoredModel.of(local.carry.model)),
        client_model=lambda model, v: v.or_else(model),
    )
    return compose(part)
