"""The standard metrics of classification, regression and next-token prediction."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.task import Examples, Metric
from fedjax_sim.models.spec import PADDING

Statistic = Callable[[jax.Array, Examples], jax.Array]


def accuracy(predict: Callable[[jax.Array], jax.Array]) -> Metric:
    """The share of examples whose label is `predict(outputs)`."""
    return Metric.of_means(lambda outputs, examples: predict(outputs) == examples.y)


def f1(predict: Callable[[jax.Array], jax.Array]) -> Metric:
    """F1 of class 1. Undefined where that class is neither present nor predicted."""

    def counts(outputs: jax.Array, examples: Examples) -> jax.Array:
        predicted, actual = predict(outputs) == 1, examples.y == 1
        return jnp.stack([predicted & actual, predicted, actual], axis=1)

    return Metric.of_means(counts, lambda means: 2 * means[:, 0] / (means[:, 1] + means[:, 2]))


def auroc(score: Callable[[jax.Array], jax.Array]) -> Metric:
    """The exact area under the ROC curve of `score(outputs)`. Undefined with only one class."""
    return Metric(
        lambda outputs, examples: jnp.stack([score(outputs), examples.y == 1], axis=1), _auroc
    )


def _auroc(pairs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The Mann-Whitney statistic of every group at once; tied scores share their mean rank."""
    sizes = np.diff(offsets)
    group = np.repeat(np.arange(len(sizes)), sizes)
    score, positive = pairs[np.lexsort((pairs[:, 0], group))].T
    opens = np.ones(len(score), bool)
    opens[1:] = (score[1:] != score[:-1]) | (group[1:] != group[:-1])
    edges = np.append(np.flatnonzero(opens), len(score))
    rank = np.repeat((edges[:-1] + edges[1:] + 1) / 2, np.diff(edges)) - offsets[group]
    positives = np.bincount(group, positive, len(sizes))
    wins = np.bincount(group, rank * positive, len(sizes)) - positives * (positives + 1) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        return wins / (positives * (sizes - positives))


def sum_over_tokens(values: jax.Array, examples: Examples) -> jax.Array:
    """Each example's sum of `values`, [rows, length], where its target is not padding."""
    return jnp.where(examples.y != PADDING, values, 0).sum(axis=1)


def per_token(values: Statistic, *, higher_is_better: bool = True) -> Metric:
    """The mean of `values`, [rows, length], in which each target but padding counts once."""

    def sums(outputs: jax.Array, examples: Examples) -> jax.Array:
        terms = (values(outputs, examples), jnp.ones(examples.y.shape))
        return jnp.stack([sum_over_tokens(term, examples) for term in terms], axis=1)

    return Metric.of_means(
        sums, lambda means: means[:, 0] / means[:, 1], higher_is_better=higher_is_better
    )


def _errors(outputs: jax.Array, examples: Examples) -> jax.Array:
    return (outputs - examples.y).reshape(len(outputs), -1)


def squared_error(outputs: jax.Array, examples: Examples) -> jax.Array:
    """Each example's squared error, averaged over its targets."""
    return jnp.square(_errors(outputs, examples)).mean(axis=1)


RMSE = Metric.of_means(squared_error, np.sqrt, higher_is_better=False)
MAE = Metric.of_means(
    lambda outputs, examples: jnp.abs(_errors(outputs, examples)).mean(axis=1),
    higher_is_better=False,
)
