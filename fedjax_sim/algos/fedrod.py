"""FedRoD."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose import descent
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.class_counts import class_counts
from fedjax_sim.algos.compose.heads import HEAD, check_pattern, dense_head
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.algos.compose.personalizing import rounds_of_training
from fedjax_sim.core import jaxprs
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward, Model, Params
from fedjax_sim.core.trees import Tree


class Personal(NamedTuple):
    """A client's state."""

    h: Params  # under the names of the shared head's arrays, to which it is added
    has_trained: jax.Array


def fedrod(*, gamma: float | Schedule = 1.0, head: str = HEAD, adapt_rounds: int = 5) -> Algorithm:
    """A shared model that ignores a client's label skew, and a personal head h that learns it.

        shared:    cross-entropy of z_c + gamma * log n_c
        personal:  cross-entropy of z + h(features), with z and the features held fixed

    n_c is the client's own number of examples in class c. h starts at zero and never travels. A
    client is scored with z + h, and the global model with z.

    Chen and Chao, "On Bridging Generic and Personalized Federated Learning for Image
    Classification", ICLR 2022.

    Args:
        gamma: The weight of the class counts. With 0 the shared model is FedAvg's.
        head: A regular expression for the names of the head's arrays.
        adapt_rounds: A client that has never trained first fits its h for as long as it would
            train in so many rounds, each time that it is scored.

    >>> dict(fedrod().hparams)
    {'gamma': 1.0}
    """
    check_pattern("head", head)

    def zeros(context: Context) -> Params:
        kernel, bias, classes, width = dense_head("fedrod", head, context)
        return {kernel: jnp.zeros((width, classes)), bias: jnp.zeros(classes)}

    def balanced(logits: jax.Array, local: Local) -> jax.Array:
        return logits + local.hparams["gamma"] * jnp.log(jnp.maximum(local.survey, 1e-8))

    def adapt(carry: Tree, batch: Batch, local: Local) -> tuple[Model, descent.Descent]:
        model, h = carry
        return model, _step(h, model, batch, local)

    part = Part(
        name="fedrod",
        hparams={"gamma": gamma},
        hparam_checks={"gamma": non_negative},
        needs=frozenset({"features"}),
        forbids=dict.fromkeys(("personal", "freeze"), "it adds to a head that all clients train"),
        init_client=lambda params, context: Personal(zeros(context), jnp.array(False)),
        survey=partial(class_counts, "fedrod"),
        outputs=balanced,
        begin=lambda local: descent.start(Model(local.state.h, {}), local),
        step=lambda h, batch, local: _step(h, local.model, batch, local),
        finish=lambda _, delta, local: (None, Personal(local.carry.model.params, jnp.array(True))),
        client_model=lambda model, own: _plus(model, own.h),
        adaptation=Adaptation(
            begin=lambda model, local: (model, descent.start(Model(zeros(local), {}), local)),
            step=adapt,
            end=lambda carry, local: _plus(carry[0], carry[1].model.params),
            batches=rounds_of_training(adapt_rounds),
            skips=lambda own: own.has_trained,
        ),
    )
    return compose(part)


def _step(h: descent.Descent, shared: Model, batch: Batch, local: Local) -> descent.Descent:
    def apply(model: Model, examples: Examples, *, train: bool) -> Forward:
        forward = batch.task.apply(shared, examples, train=train)
        # The shared model's own step makes this forward pass too, and is charged for it.
        z, features = (
            jaxprs.uncosted(jnp.zeros_like(one), one)
            for one in (forward.outputs, forward.extras["features"])
        )
        bias, kernel = sorted(model.params.values(), key=jnp.ndim)
        return Forward(z + features @ kernel + bias, {}, {})

    return descent.step(h, replace(batch, task=replace(batch.task, apply=apply)), local)


def _plus(model: Model, h: Params) -> Model:
    return model.updated({name: model.params[name] + h[name] for name in h})
