"""What each kind of task asks of a model: its output shape, its loss and its metrics."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Metric
from fedjax_sim.models import metrics


class Objective(NamedTuple):
    output_shape: tuple[int, ...]  # of one example's outputs
    loss: metrics.Statistic
    metrics: dict[str, Metric]


def multiclass(num_classes: int | None, label_shape: tuple[int, ...]) -> Objective:
    """Softmax cross-entropy on one logit for each class."""
    if num_classes is None or label_shape:
        raise UsageError(
            "A multiclass task needs one integer class for each example. If the labels are "
            "quantities, the task is 'regression'."
        )

    def loss(logits: jax.Array, examples: Examples) -> jax.Array:
        # A comparison fuses with its neighbours, where indexing costs a gather and a scatter.
        own = examples.y[:, None] == jnp.arange(logits.shape[-1])
        return -jnp.where(own, jax.nn.log_softmax(logits), 0).sum(axis=-1)

    scores = {"accuracy": metrics.accuracy(lambda logits: logits.argmax(axis=-1))}
    if num_classes == 2:
        scores["auroc"] = metrics.auroc(lambda logits: logits[:, 1] - logits[:, 0])
    return Objective((num_classes,), loss, scores)


def binary(num_classes: int | None, label_shape: tuple[int, ...]) -> Objective:
    """Sigmoid cross-entropy on a single logit."""
    if num_classes not in (1, 2) or label_shape:
        found = "no integer classes" if num_classes is None else f"{num_classes} classes"
        raise UsageError(f"A binary task needs the labels 0 and 1, and the data has {found}.")

    def predict(logit: jax.Array) -> jax.Array:
        return logit >= 0

    return Objective(
        (),
        lambda logit, examples: optax.sigmoid_binary_cross_entropy(logit, examples.y),
        {
            "accuracy": metrics.accuracy(predict),
            "auroc": metrics.auroc(lambda logit: logit),
            "f1": metrics.f1(predict),
        },
    )


def regression(num_classes: int | None, label_shape: tuple[int, ...]) -> Objective:
    """Squared error, averaged over an example's targets."""
    return Objective(label_shape, metrics.squared_error, {"rmse": metrics.RMSE, "mae": metrics.MAE})


OBJECTIVES: dict[str, Callable[[int | None, tuple[int, ...]], Objective]] = {
    "multiclass": multiclass,
    "binary": binary,
    "regression": regression,
}
