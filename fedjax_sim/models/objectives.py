"""What each kind of task asks of a model: its output shape, its loss and its metrics."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Metric
from fedjax_sim.models import metrics
from fedjax_sim.models.spec import UNKNOWN


class Objective(NamedTuple):
    """The output shape, the loss and the metrics of one kind of task."""

    output_shape: tuple[int, ...]  # of one example's outputs
    loss: metrics.Statistic
    metrics: dict[str, Metric]
    positions: int = 1  # the predictions in those outputs, each made by the same last layer


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # A comparison fuses with its neighbours, where indexing costs a gather and a scatter.
    own = labels[..., None] == jnp.arange(logits.shape[-1])
    return -jnp.where(own, jax.nn.log_softmax(logits), 0).sum(axis=-1)


def multiclass(num_classes: int | None, label_shape: tuple[int, ...]) -> Objective:
    """Softmax cross-entropy on one logit for each class."""
    if num_classes is None or label_shape:
        raise UsageError(
            "A multiclass task needs one integer class for each example, as an array of shape "
            "[examples]. If the labels are quantities, "
            "the task is 'regression', and if they are sequences, 'next_token'."
        )

    def loss(logits: jax.Array, examples: Examples) -> jax.Array:
        return _cross_entropy(logits, examples.y)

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


def next_token(num_classes: int | None, label_shape: tuple[int, ...]) -> Objective:
    """Softmax cross-entropy at each position whose target is not padding.

    Metrics are means over those tokens, and as in LEAF a predicted unknown word is always wrong.
    """
    if num_classes is None or len(label_shape) != 1:
        raise UsageError(
            "A next_token task needs a sequence of token ids as each example's label. With one "
            "token for each example, as in Shakespeare, the task is 'multiclass'."
        )
    (length,) = label_shape

    def losses(logits: jax.Array, examples: Examples) -> jax.Array:
        return _cross_entropy(logits, examples.y)

    def right(logits: jax.Array, examples: Examples) -> jax.Array:
        return (logits.argmax(axis=-1) == examples.y) & (examples.y != UNKNOWN)

    def loss(logits: jax.Array, examples: Examples) -> jax.Array:
        # Dividing by the example's own tokens would favour the ends of texts, where those are few.
        return metrics.sum_over_tokens(losses(logits, examples), examples) / length

    scores = {
        "loss": metrics.per_token(losses, higher_is_better=False),
        "accuracy": metrics.per_token(right),
    }
    return Objective((length, num_classes), loss, scores, positions=length)


OBJECTIVES: dict[str, Callable[[int | None, tuple[int, ...]], Objective]] = {
    "multiclass": multiclass,
    "binary": binary,
    "regression": regression,
    "next_token": next_token,
}
