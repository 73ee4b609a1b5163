"""Agnostic federated learning."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, OnServer, Part, single_uploads
from fedjax_sim.core import jaxprs, trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params
from fedjax_sim.core.training import BY_SGD, Batches


class Mixture(NamedTuple):
    """The server's state."""

    weights: jax.Array  # lambda, by client index
    mean: Params  # of the models after each round so far


def afl(*, lr_l: float | Schedule = 0.1) -> Algorithm:
    """Minimizes the loss of the worst mixture of clients. Every client sends G_i and L_i at w:

        w -= lr * sum(lambda_i * G_i)
        lambda = the projection of lambda + lr_l * L on the simplex

    G_i and L_i are its gradient and loss on all its examples, and lambda starts uniform. The model
    that is scored and saved is the running mean of all w.

    Mohri, Sivek and Suresh, "Agnostic Federated Learning", ICML 2019.

    Args:
        lr_l: The rate of lambda. 0 is FedSGD with equal weights.

    >>> afl().full_participation
    True
    """

    def init_server(params: Params, context: Context) -> Mixture:
        trains = context.roster.sizes > 0
        return Mixture(jnp.asarray(trains / trains.sum(), float), params)

    def loss(previous: jax.Array, batch: Batch, local: Local) -> jax.Array:
        found = batch.gradient(local.model).loss.astype(previous.dtype)
        return jaxprs.uncosted(previous, found)  # it comes with the step's own gradient

    def aggregate(deltas: Uploads, losses: Uploads, server: OnServer) -> Params:
        each = single_uploads(deltas)
        mix = partial(
            jnp.tensordot, server.state.weights[each.clients], axes=1, precision="highest"
        )
        return jax.tree.map(mix, each.messages)

    def update(old: Mixture, losses: Uploads, server: OnServer) -> Mixture:
        each = single_uploads(losses)
        raised = old.weights[each.clients] + server.hparams["lr_l"] * each.messages
        weights = old.weights.at[each.clients].set(optax.projections.projection_simplex(raised))
        ahead = trees.sub(trees.add(server.params, server.change), old.mean)
        return Mixture(weights, trees.add(old.mean, trees.scale(1 / (server.round + 1), ahead)))

    part = Part(
        name="afl",
        hparams={"lr_l": lr_l},
        hparam_checks={"lr_l": non_negative},
        defaults=BY_SGD,
        full_participation=True,
        needs_each=True,
        init_server=init_server,
        batches=Batches(),
        begin=lambda local: jnp.zeros(()),
        step=loss,
        finish=lambda trained, delta, local: (local.carry, None),
        aggregate=aggregate,
        update=update,
        global_params=lambda params, state: state.mean,
    )
    return compose(part)
