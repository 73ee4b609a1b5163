"""The default rate of SGD on the clients, from the curvature that the training inputs give."""

import math
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.task import Task
from fedjax_sim.core.training import USUAL_RATE
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.prepare.scaling import blocks

_USUAL_COHORT = 10
_SAMPLE_VALUES = 2**22


def default_client_lr(
    task: Task, data: FederatedData, batch_size: int, cohort: int | None
) -> float:
    """The usual rate, or a lower one where SGD on the training inputs would be unstable at that.

    A linear model's curvature on a batch is at most that of the loss, times the largest eigenvalue
    of the inputs' second moment plus a row's squared norm over the batch size.

    Args:
        task: Gives the kind of loss, and whether the model is linear.
        data: Only its training inputs and the clients' sizes are read.
        batch_size: The examples in a batch; 0 is a client's whole set.
        cohort: The number of clients whose updates are averaged, if it is stated.
    """
    train = data.splits["train"]
    x, sizes = train.fields["x"], train.sizes[train.sizes > 0]
    if not len(x):
        return USUAL_RATE
    cohort = min(cohort or _USUAL_COHORT, len(sizes))
    width, size = math.prod(x.shape[1:]), batch_size or sizes.min()
    params = jax.eval_shape(task.init, jax.random.key(0)).params.values()
    is_linear = len(params) <= 2 and any(array.shape[:1] == (width,) for array in params)
    if not is_linear and len(x.shape) == 2 and _may_be_token_ids(data):
        return USUAL_RATE  # the size of an id says nothing
    sample = _inputs(data, x[:: math.ceil(len(x) * width / _SAMPLE_VALUES)])
    mean_square = np.square(sample).sum(axis=1).mean()
    if task.kind != "regression":
        # These losses have bounded gradients, so a rare long row does no lasting harm.
        curvature = _top_eigenvalue(sample) + mean_square / size
        rate = 4 / curvature if is_linear else 4 * USUAL_RATE * (width + 1) / mean_square
        return _rounded(min(USUAL_RATE, rate))
    rows = np.arange(len(x))
    longest = max(np.square(_inputs(data, block)).sum(axis=1).max() for block in blocks(x, rows))
    # The last batch of a round is the shortest, and only the average over the cohort damps it.
    shares = np.minimum(1, sizes / (sizes.mean() * cohort))
    last = (sizes - 1) % batch_size + 1 if batch_size else sizes
    rate = min(
        2 * USUAL_RATE,
        0.5 / (_top_eigenvalue(sample) + longest / size),
        0.1 / (mean_square * (shares / last).max()),
    )
    if is_linear:  # each target has weights of its own, and a share of the loss
        return _rounded(rate * math.prod(train.fields["y"].shape[1:]))
    return _rounded(min(rate, USUAL_RATE, 0.5 / mean_square))


def _may_be_token_ids(data: FederatedData) -> bool:
    stored = data.splits["train"].fields["x"]
    x: Any = getattr(stored, "tokens", stored)  # windows of text share their tokens
    return bool(data.vocab_size or (not data.scaling and x.dtype.kind in "iu" and x.min() >= 0))


def _inputs(data: FederatedData, stored: np.ndarray) -> np.ndarray:
    """Stored rows as the model gets them, flat, and with a 1 for the bias."""
    x = stored.astype(np.float64)
    if data.scaling is not None:
        scale = data.scaling.scale
        x = (x @ scale if np.ndim(scale) == 2 else x * scale) + data.scaling.shift
    return np.column_stack([x.reshape(len(x), -1), np.ones(len(x))])


def _top_eigenvalue(rows: np.ndarray) -> float:
    """That of the rows' second moment, by power iteration."""
    vector = np.random.default_rng(0).normal(size=rows.shape[1])
    for _ in range(20):
        vector = rows.T @ (rows @ (vector / np.linalg.norm(vector))) / len(rows)
    return float(np.linalg.norm(vector))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
