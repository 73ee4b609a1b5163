"""Local training: a model, its optimizer and its running loss, moved one batch at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.algos.compose.optimizers import client_optimizer
from fedjax_sim.core import trees
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model, Params


class Descent(NamedTuple):
    """The state of local training."""

    model: Model
    optimizer: optax.OptState
    total_loss: jax.Array  # summed over the examples seen, each at the model of its step
    seen: jax.Array  # the number of those examples

    @property
    def mean_loss(self) -> jax.Array:
        return self.total_loss / jnp.maximum(self.seen, 1)


def start(model: Model, context: Context) -> Descent:
    """Begins local training at `model`, with a fresh client optimizer as `context` describes."""
    optimizer = client_optimizer(context).init(model.params)
    return Descent(model, optimizer, jnp.zeros(()), jnp.zeros((), int))


def step(
    descent: Descent,
    batch: Batch,
    context: Context,
    gradient: Gradient | None = None,
    correct: Callable[[Params], Params] = lambda grads: grads,
) -> Descent:
    """One step with the run's client optimizer.

    Args:
        descent: The state before the step.
        batch: The step's examples.
        context: Holds the optimizer's settings.
        gradient: The gradient to follow. By default that of the task's loss on `batch`.
        correct: Changes the gradient after clipping, and before weight decay and momentum.
    """
    if gradient is None:
        gradient = batch.gradient(descent.model)
    grads, params = gradient.grads, descent.model.params
    if "clip_norm" in context.hparams:
        # optax.clip_by_global_norm takes two operations for each entry, where a client needs one.
        limit = context.hparams["clip_norm"]
        grads = trees.scale(limit / jnp.maximum(trees.norm(grads), limit), grads)
    # Optimizers such as Polyak's take the value of the function whose gradient they follow.
    value = gradient.objective * batch.size if batch.task.summed_loss else gradient.objective
    update = client_optimizer(context).update
    updates, optimizer = update(correct(grads), descent.optimizer, params, value=value)
    return Descent(
        Model(optax.apply_updates(params, updates), gradient.buffers),
        optimizer,
        descent.total_loss + gradient.loss * batch.size,
        descent.seen + batch.size,
    )
