"""What each kind of task asks of a model: its output shape, its loss and its metrics."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.task import Examples, Metric
from fedjax_sim.models import metrics


class Labels(NamedTuple):
    """What an objective is told about the data's labels."""

    num_classes: int | None  # None where the labels are quantities
    shape: tuple[int, ...] = ()  # of one example's label
    positive: int = 1  # the positive one of two classes
    padding: int = -1  # the token id that counts for nothing; -1 for none
    unknown: int = -1  # the token id whose prediction is always wrong; -1 for none
    mean: tuple[float, ...] | None = None  # of each target, where a regression standardizes them
    std: tuple[float, ...] | None = None


class Objective(NamedTuple):
    """The output shape, the loss and the metrics of one kind of task."""

    output_shape: tuple[int, ...]  # of one example's outputs
    loss: metrics.Statistic
    metrics: dict[str, Metric]
    positions: int = 1  # the predictions in those outputs, each made by the same last layer
    optional: Mapping[str, Metric] = MappingProxyType({})  # the metrics that must be asked for
    top_k: Callable[[int], Metric] | None = None  # where classes are ranked
    finish: Callable[[jax.Array], jax.Array] = lambda outputs: outputs  # follows the model

    def metric(self, name: str) -> Metric:
        """The standard metric of this name, such as "macro_f1" or "top_5_accuracy"."""
        if self.top_k and (found := re.fullmatch(r"top_?([1-9]\d{0,6})_accuracy", name)):
            return self.top_k(int(found[1]))
        known = {**self.metrics, **self.optional}
        check_choice("metric of this task", name, [*known, *["top_5_accuracy"] * bool(self.top_k)])
        return known[name]


def _cross_entropy(logits: jax.Array, examples: Examples) -> jax.Array:
    # A comparison fuses with its neighbours, where indexing costs a gather and a scatter.
    own = examples.y[..., None] == jnp.arange(logits.shape[-1])
    return -jnp.where(own, jax.nn.log_softmax(logits), 0).sum(axis=-1)


def _over_classes(predict: Callable[[jax.Array], jax.Array]) -> dict[str, Metric]:
    return {
        "macro_f1": metrics.macro_f1(predict),
        "balanced_accuracy": metrics.balanced_accuracy(predict),
    }


def multiclass(labels: Labels) -> Objective:
    """Softmax cross-entropy on one logit for each class."""
    if labels.num_classes is None or labels.shape:
        raise UsageError(
            "A multiclass task needs one integer class for each example, as an array of shape "
            "[examples]. If the labels are quantities, the task is 'regression'; if they are rows "
            "of zeros and ones, 'multilabel'; and if they are sequences, 'next_token'."
        )

    def predict(logits: jax.Array) -> jax.Array:
        return logits.argmax(axis=-1)

    def top_k(k: int) -> Metric:
        return Metric.of_means(lambda logits, examples: metrics.is_in_top_k(logits, examples.y, k))

    scores = {"accuracy": metrics.accuracy(predict)}
    optional = _over_classes(predict)
    optional["perplexity"] = Metric.of_means(_cross_entropy, np.exp, higher_is_better=False)
    if labels.num_classes == 2:
        scores["auroc"] = metrics.auroc(lambda logits: logits[:, 1] - logits[:, 0])
    return Objective((labels.num_classes,), _cross_entropy, scores, optional=optional, top_k=top_k)


def binary(labels: Labels) -> Objective:
    """Sigmoid cross-entropy on a single logit, that of class 1."""
    if labels.num_classes not in (1, 2) or labels.shape:
        count = labels.num_classes
        found = "no integer classes" if count is None else f"{count} classes"
        found = f"labels of shape {labels.shape}, as for 'multilabel'" if labels.shape else found
        raise UsageError(f"A binary task needs the labels 0 and 1, and the data has {found}.")

    def predict(logit: jax.Array) -> jax.Array:
        return logit >= 0

    return Objective(
        (),
        lambda logit, examples: optax.sigmoid_binary_cross_entropy(logit, examples.y),
        {
            "accuracy": metrics.accuracy(predict),
            "auroc": metrics.auroc(lambda logit: logit),
            "f1": metrics.f1(predict, labels.positive),
        },
        optional=_over_classes(predict),
    )


def multilabel(labels: Labels) -> Objective:
    """Sigmoid cross-entropy on one logit for each label, summed over an example's labels."""

    def loss(logits: jax.Array, examples: Examples) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, examples.y).sum(axis=1)

    def right(logits: jax.Array, examples: Examples) -> jax.Array:
        return (logits >= 0) == (examples.y == 1)

    scores = {
        "accuracy": Metric.of_means(lambda *given: right(*given).mean(axis=1)),
        "exact_match": Metric.of_means(lambda *given: right(*given).all(axis=1)),
        "micro_f1": metrics.MULTILABEL_MICRO_F1,
        "macro_f1": metrics.MULTILABEL_MACRO_F1,
    }
    return Objective(labels.shape, loss, scores)


def regression(labels: Labels) -> Objective:
    """Squared error, averaged over an example's targets.

    Where the targets are standardized, the model and the training loss work in their deviations.
    The task's outputs and all metrics, "loss" among them, are in the targets' own units.
    """
    scores = {"rmse": metrics.RMSE, "mae": metrics.MAE}
    if labels.std is None:
        return Objective(labels.shape, metrics.squared_error, scores)
    mean, std = np.reshape([labels.mean, labels.std], (2, *labels.shape)).astype(np.float32)

    def loss(outputs: jax.Array, examples: Examples) -> jax.Array:
        return jnp.square((outputs - examples.y) / std).reshape(len(outputs), -1).mean(axis=1)

    scores["loss"] = Metric.of_means(metrics.squared_error, higher_is_better=False)
    return Objective(labels.shape, loss, scores, finish=lambda outputs: mean + std * outputs)


def next_token(labels: Labels) -> Objective:
    """Softmax cross-entropy at each position whose target is not padding.

    Metrics are means over those tokens, and as in LEAF a predicted unknown word is always wrong.
    """
    if labels.num_classes is None or len(labels.shape) != 1:
        raise UsageError(
            "A next_token task needs a sequence of token ids as each example's label. With one "
            "token for each example, as in Shakespeare, the task is 'multiclass'."
        )
    (length,), padding = labels.shape, labels.padding

    def right(logits: jax.Array, examples: Examples) -> jax.Array:
        return (logits.argmax(axis=-1) == examples.y) & (examples.y != labels.unknown)

    def top_k(k: int) -> Metric:
        def found(logits: jax.Array, examples: Examples) -> jax.Array:
            return metrics.is_in_top_k(logits, examples.y, k) & (examples.y != labels.unknown)

        return metrics.per_token(found, padding)

    def loss(logits: jax.Array, examples: Examples) -> jax.Array:
        # Dividing by the example's own tokens would favour the ends of texts, where those are few.
        return metrics.sum_over_tokens(_cross_entropy(logits, examples), examples, padding) / length

    scores = {
        "loss": metrics.per_token(_cross_entropy, padding, higher_is_better=False),
        "accuracy": metrics.per_token(right, padding),
        "perplexity": metrics.per_token(_cross_entropy, padding, np.exp, higher_is_better=False),
    }
    return Objective((length, labels.num_classes), loss, scores, positions=length, top_k=top_k)


OBJECTIVES: dict[str, Callable[[Labels], Objective]] = {
    "multiclass": multiclass,
    "binary": binary,
    "multilabel": multilabel,
    "regression": regression,
    "next_token": next_token,
}
