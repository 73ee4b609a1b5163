"""What the methods against label skew share: a client's own number of examples in each class."""

import jax

from fedjax_sim.algos.compose.part import Local
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError


def has_one_class_each(context: Context) -> bool:
    """Whether the task has one class for each example, and a logit for each class."""
    return context.task.kind in ("multiclass", "next_token") and context.sample.y.ndim == 1


def class_counts(method: str, batch: Batch, local: Local) -> jax.Array:
    """A part's `survey`, once it is given the method's name. The result is [classes]."""
    task = local.task
    if not has_one_class_each(local):
        raise UsageError(
            f"{method} changes the logits by a client's classes, so it needs one class for each "
            f"example and a logit for each class. This {task.kind} task has not."
        )
    logits = jax.eval_shape(lambda: task.apply(local.received, local.sample, train=False).outputs)
    return batch.sum(lambda examples: jax.nn.one_hot(examples.y, logits.shape[-1]))
