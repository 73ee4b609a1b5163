"""pFedMe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.algos.compose import descent
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.hparams import positive
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_whole
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import BY_SGD
from fedjax_sim.core.trees import Tree


class Proximal(NamedTuple):
    """The personal model after a batch's inner steps."""

    theta: Params
    first: Gradient  # of the first of those steps, without its `grads`


def pfedme(
    *,
    lambda_: float | Schedule = 15.0,
    lr_p: float | Schedule | None = None,
    J: int = 5,
    form: str = "paper",
) -> Algorithm:
    """Each client's model y follows a personal model theta, which is held near it. On each batch:

        J times:  theta -= lr_p * (g(theta) + lambda * (theta - y))
        y -= lr * lambda * (y - theta)

    Both start as the global model. The paper's beta is `server_lr`. To be scored, a client does a
    round of this from the current global model, so it keeps no state.

    Dinh, Tran and Nguyen, "Personalized Federated Learning with Moreau Envelopes", NeurIPS 2020.

    Args:
        lambda_: The pull between the two; `lambda` in `--hparams`.
        lr_p: The inner rate. The default, 1 / (lambda + 1 / lr), is stable wherever SGD is at lr.
        J: The inner steps.
        form: "paper" scores a client with theta, and "code" with y, as the authors' code does.

    >>> dict(pfedme(lr_p=0.1).hparams)
    {'lambda': 15.0, 'lr_p': 0.1}
    """
    check_whole("J", J, least=1, most=10**4)
    check_choice("form", form, ("paper", "code"))

    def start(model: Model) -> Proximal:
        return Proximal(model.params, Gradient({}, jnp.zeros(()), jnp.zeros(()), model.buffers))

    def solve(own: Proximal, y: Model, batch: Batch, local: Local) -> Proximal:
        weight, lr = local.hparams["lambda"], local.hparams["client_lr"]
        rate = lr / (lr * weight + 1) if lr_p is None else local.hparams["lr_p"]

        def inner(theta: Params, _: None) -> tuple[Params, Gradient]:
            found = batch.gradient(y._replace(params=theta), local.objective)
            slope = trees.add(found.grads, trees.scale(weight, trees.sub(theta, y.params)))
            return trees.sub(theta, trees.scale(rate, slope)), found._replace(grads={})

        theta, each = lax.scan(inner, own.theta, length=J)
        return Proximal(theta, jax.tree.map(lambda steps: steps[0], each))

    def toward(own: Proximal, y: Model, local: Local) -> Gradient:
        pull = trees.scale(local.hparams["lambda"], trees.sub(y.params, own.theta))
        return own.first._replace(grads=pull)

    def adapt(carry: Tree, batch: Batch, local: Local) -> tuple[descent.Descent, Proximal]:
        y, own = carry
        own = solve(own, y.model, batch, local)
        return descent.step(y, batch, local, toward(own, y.model, local)), own

    def scored(carry: Tree, local: Local) -> Model:
        y, own = carry
        return y.model if form == "code" else y.model._replace(params=own.theta)

    part = Part(
        name="pfedme",
        hparams={"lambda": lambda_} | ({} if lr_p is None else {"lr_p": lr_p}),
        hparam_checks={"lambda": positive, "lr_p": positive},
        defaults=BY_SGD,
        forbids={"start": "its personal model starts as the global one"},
        begin=lambda local: start(local.received),
        step=lambda own, batch, local: solve(own, local.model, batch, local),
        gradient=lambda gradient_at, y, local: toward(local.carry, y, local),
        adaptation=Adaptation(
            begin=lambda model, local: (descent.start(model, local), start(model)),
            step=adapt,
            end=scored,
        ),
    )
    return compose(part)
