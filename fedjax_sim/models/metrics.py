"""The standard metrics of classification, regression and next-token prediction."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.task import Examples, Metric

Statistic = Callable[[jax.Array, Examples], jax.Array]


def accuracy(predict: Callable[[jax.Array], jax.Array]) -> Metric:
    """The share of examples whose label is `predict(outputs)`."""
    return Metric.of_means(lambda outputs, examples: predict(outputs) == examples.y)


def f1(predict: Callable[[jax.Array], jax.Array], positive: int = 1) -> Metric:
    """F1 of the class `positive`. Undefined where that class is neither present nor predicted."""

    def counts(outputs: jax.Array, examples: Examples) -> jax.Array:
        predicted, actual = predict(outputs) == positive, examples.y == positive
        return jnp.stack([predicted & actual, predicted, actual], axis=1)

    return Metric.of_means(counts, lambda means: 2 * means[:, 0] / (means[:, 1] + means[:, 2]))


def macro_f1(predict: Callable[[jax.Array], jax.Array]) -> Metric:
    """The mean F1 of the classes that are present or predicted."""
    return _mean_over_classes(
        predict, lambda right, predicted, actual: 2 * right / (predicted + actual)
    )


def balanced_accuracy(predict: Callable[[jax.Array], jax.Array]) -> Metric:
    """The mean recall of the classes that are present."""
    return _mean_over_classes(predict, lambda right, predicted, actual: right / actual)


def _mean_over_classes(
    predict: Callable[[jax.Array], jax.Array], score: Callable[..., np.ndarray]
) -> Metric:
    """The mean of `score(right, predicted, actual)`, a class's counts, where that is defined."""

    def value(pairs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        groups, classes = len(offsets) - 1, int(pairs.max(initial=0)) + 1
        group = np.repeat(np.arange(groups), np.diff(offsets))
        # Only the pairs of a group and a class that occur are counted: both may be millions.
        keys = group[:, None] * classes + pairs.astype(np.int64)
        cells, index = np.unique(keys, return_inverse=True)
        predicted, actual = index.reshape(-1, 2).T
        counted = (actual[predicted == actual], predicted, actual)
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = score(*(np.bincount(one, minlength=len(cells)) for one in counted))
            owners, scores = (cells // classes)[~np.isnan(scores)], scores[~np.isnan(scores)]
            return np.bincount(owners, scores, groups) / np.bincount(owners, minlength=groups)

    return Metric(lambda outputs, examples: jnp.stack([predict(outputs), examples.y], 1), value)


def is_in_top_k(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    """Whether each label has one of the `k` largest logits. The first of a tie wins."""
    classes, labels = jnp.arange(logits.shape[-1]), labels[..., None]
    own = jnp.take_along_axis(logits, labels, axis=-1)
    ahead = (logits > own) | ((logits == own) & (classes < labels))
    return ahead.sum(axis=-1) < k


def _label_counts(logits: jax.Array, examples: Examples) -> jax.Array:
    """[rows, 3 * labels]: for each label, whether it is rightly predicted, predicted, present."""
    predicted, actual = logits >= 0, examples.y == 1
    return jnp.concatenate([predicted & actual, predicted, actual], axis=1)


def _micro_f1(means: np.ndarray) -> np.ndarray:
    right, predicted, actual = (part.sum(axis=1) for part in np.split(means, 3, axis=1))
    return 2 * right / (predicted + actual)


def _macro_f1(means: np.ndarray) -> np.ndarray:
    right, predicted, actual = np.split(means, 3, axis=1)
    scores = 2 * right / (predicted + actual)
    return np.nansum(scores, axis=1) / np.isfinite(scores).sum(axis=1)


MULTILABEL_MICRO_F1 = Metric.of_means(_label_counts, _micro_f1)
MULTILABEL_MACRO_F1 = Metric.of_means(_label_counts, _macro_f1)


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


def sum_over_tokens(values: jax.Array, examples: Examples, padding: int) -> jax.Array:
    """Each example's sum of `values`, [rows, length], where its target is not the id `padding`."""
    return jnp.where(examples.y != padding, values, 0).sum(axis=1)


def per_token(
    values: Statistic,
    padding: int,
    finish: Callable[[np.ndarray], np.ndarray] = lambda means: means,
    *,
    higher_is_better: bool = True,
) -> Metric:
    """`finish` of the mean of `values`, [rows, length], over the targets that are not `padding`."""

    def sums(outputs: jax.Array, examples: Examples) -> jax.Array:
        terms = (values(outputs, examples), jnp.ones(examples.y.shape))
        return jnp.stack([sum_over_tokens(term, examples, padding) for term in terms], axis=1)

    return Metric.of_means(
        sums, lambda means: finish(means[:, 0] / means[:, 1]), higher_is_better=higher_is_better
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
