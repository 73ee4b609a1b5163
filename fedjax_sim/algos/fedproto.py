"""FedProto."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.heads import HEAD, check_pattern, dense_head
from fedjax_sim.algos.compose.part import Local, OnServer, Part, equal_weight
from fedjax_sim.algos.compose.personalizing import finetuning, personalized
from fedjax_sim.algos.structures.structure import check_no_server_step
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward, Model, Params
from fedjax_sim.core.trees import Tree

_NO_PROTOTYPE = -1e4  # such a class's logit


def fedproto(
    *, lambda_: float | Schedule = 1.0, head: str = HEAD, adapt_rounds: int = 5
) -> Algorithm:
    """No weights travel. Each client trains its own model, with features near their class's c:

        loss = cross-entropy + lambda * mean((features - c_label)^2)

    A client then sends the mean features of each class that it holds. The prototype c is their mean
    over those clients, and stays if the cohort lacks the class. A class that has none yet adds
    nothing to the loss. A client predicts the class of the nearest prototype.

    Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients", AAAI 2022.

    Args:
        lambda_: The weight of the pull; `lambda` in `--hparams`. 0 trains each client alone.
        head: A regular expression for the names of the head's arrays.
        adapt_rounds: A client that has never trained first fits its model for as long as it would
            train in so many rounds, each time that it is scored.

    >>> sorted(fedproto().needs)
    ['features']
    """
    check_pattern("head", head)
    find = partial(dense_head, "fedproto", head)

    def init_server(params: Params, context: Context) -> jax.Array:
        check_no_server_step("fedproto", context)
        return jnp.zeros(find(context)[2:])

    def pull(forward: Forward, examples: Examples, local: Local) -> jax.Array:
        own = local.down[examples.y]
        distance = jnp.square(forward.extras["features"] - own).mean(axis=1)
        return local.hparams["lambda"] * distance * _exist(own)

    def class_means(trained: Model, batch: Batch, local: Local) -> jax.Array:
        def sums(examples: Examples) -> tuple[jax.Array, jax.Array]:
            features = local.task.apply(trained, examples, train=False).extras["features"]
            classes = len(local.down)
            labels = (
                examples.y
                if examples.mask is None
                else jnp.where(examples.mask, examples.y, classes)
            )
            return jax.ops.segment_sum(features, labels, classes), jnp.bincount(
                labels, length=classes
            )

        total, counts = batch.total(sums)
        return total / jnp.maximum(counts, 1)[:, None]

    def finish(trained: Model, delta: Params, local: Local) -> tuple[Tree, None]:
        return (local.review, Aside(_exist(local.review))), None

    def update(prototypes: jax.Array, means: Uploads, server: OnServer) -> jax.Array:
        total, holders = means.sum[0], means.sum[1].value[:, None]
        return jnp.where(holders > 0, total / jnp.maximum(holders, 1), prototypes)

    def unsent_bytes(context: Context) -> np.ndarray:
        (*_, classes, width), roster = find(context), context.roster
        owners = np.arange(len(roster.sizes)).repeat(roster.sizes)
        pairs = np.unique(owners * classes + roster.labels[:])
        held = np.bincount(pairs // classes, minlength=len(roster.sizes))
        return (classes - held) * width * jnp.zeros(()).itemsize

    def objective(forward: Forward, examples: Examples, local: Local) -> jax.Array:
        return local.task.loss(forward.outputs, examples) + pull(forward, examples, local)

    def with_nearest_prototype(carry: Tree, local: Local) -> Model:
        """-|f - c|^2 / 2 is f . c - |c|^2 / 2 but for a term that all classes share."""
        model, names, c = tuning.end(carry, local), find(local), local.down
        bias = jnp.where(_exist(c), -jnp.square(c).sum(axis=1) / 2, _NO_PROTOTYPE)
        return trees.where(c.any(), model.updated({names.kernel: c.T, names.bias: bias}), model)

    tuning = finetuning(adapt_rounds, only_personal=True, objective=objective)
    on_weights = (
        "freeze",
        "start",
        "correction",
        "delta",
        "aggregate",
        "scale",
        "server_optimizer",
    )
    part = Part(
        name="fedproto",
        hparams={"lambda": lambda_},
        hparam_checks={"lambda": non_negative},
        needs=frozenset({"features"}),
        forbids=dict.fromkeys((*on_weights, "metrics"), "no weights travel"),
        personal=".",
        init_server=init_server,
        broadcast=lambda prototypes: prototypes,
        loss=pull,
        review=class_means,
        finish=finish,
        weight=equal_weight,
        update=update,
        unsent_bytes=unsent_bytes,
    )
    return compose(personalized(part, replace(tuning, end=with_nearest_prototype)))


def _exist(prototypes: jax.Array) -> jax.Array:
    """A row of zeros stands for no prototype."""
    return (prototypes != 0).any(axis=1)
