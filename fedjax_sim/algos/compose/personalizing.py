"""What the personalized methods share: a client that has never trained adapts when it is scored."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose import descent
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.settings import check_whole
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Tree


def rounds_of_training(rounds: int) -> Callable[[Training], Batches]:
    """The batches of so many rounds of local training."""
    check_whole("adapt_rounds", rounds)

    def batches(training: Training) -> Batches:
        one = training.batches
        return replace(one, epochs=rounds * one.epochs, steps=one.steps and rounds * one.steps)

    return batches


def finetuning(
    rounds: int,
    *,
    only_personal: bool,
    objective: Callable[..., jax.Array] | None = None,
) -> Adaptation:
    """Local training for as long as in so many rounds, on the task's loss or on `objective`.

    That is a function of (forward, examples, local).
    """

    def begin(model: Model, local: Local) -> tuple[descent.Descent, Params]:
        personal = local.received.params.keys() - local.params.keys()
        held = {k: v for k, v in model.params.items() if only_personal and k not in personal}
        trained = {k: v for k, v in model.params.items() if k not in held}
        return descent.start(model._replace(params=trained), local), held

    def step(carry: Tree, batch: Batch, local: Local) -> tuple[descent.Descent, Params]:
        own, held = carry
        batch = replace(batch, task=batch.task.with_frozen(held))
        gradient = batch.gradient(own.model, objective and partial(objective, local=local))
        return descent.step(own, batch, local, gradient), held

    def end(carry: Tree, local: Local) -> Model:
        own, held = carry
        return own.model._replace(params=held | own.model.params)

    return Adaptation(begin=begin, step=step, end=end, batches=rounds_of_training(rounds))


def personalized(part: Part, adaptation: Adaptation) -> Part:
    """A part without client state, with an adaptation for the clients that have never trained."""

    def finish(trained: Model, delta: Params, local: Local) -> tuple[Tree, jax.Array]:
        return part.finish and part.finish(trained, delta, local)[0], jnp.array(True)

    return replace(
        part,
        init_client=lambda params, context: jnp.array(False),
        finish=finish,
        adaptation=replace(adaptation, skips=lambda has_trained: has_trained),
    )
