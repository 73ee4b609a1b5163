"""What the methods against label skew share: a client's own number of examples in each class."""

import jax

from fedjax_sim.algos.compose.part import Local
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.errors import UsageError


def class_counts(method: str, batch: Batch, local: Local) -> jax.Array:
    """A part's `survey`, once it is given the method's name. The result is [classes]."""
    task = local.task
    if task.kind not in ("multiclass", "next_token") or local.sample.y.ndim != 1:
        raise UsageError(
            f"{method} changes the logits by a client's classes, so it needs one class for each "
            f"example and a logit for each class. This {task.kind} task has not."
        )
    logits = jax.eval_shape(lambda: task.apply(local.received, local.sample, train=False).outputs)
    return batch.sum(lambda examples: jax.nn.one_hot(examples.y, logits.shape[-1]))
