"""Scales inputs and regression targets, with statistics of the training rows only."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Windows, are_indicators, are_pixels
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig
from fedjax_sim.data.features import FeatureColumns
from fedjax_sim.data.federated import FederatedData, Scaling
from fedjax_sim.data.preprocessing import Preprocessing

MAX_WHITENED = 512  # features; the matrix has the square of this many entries
_WHITENING_VALUES = 2**24  # of a larger table, evenly spaced rows stand for all
_BLOCK_VALUES = 2**22
_TABLE_WIDTH = 256  # wider arrays are taken for pictures or embeddings, which have one scale
_UNIT_SCALE = (0.05, 10.0)  # the least deviation and greatest magnitude of inputs left as they are


def may_be_ids(x: Any) -> bool:
    """Whether the inputs are rows of integers. Only a model tells if those are token ids."""
    return not isinstance(x, FeatureColumns) and len(x.shape) <= 2 and x.dtype.kind in "iu"


def with_defaults(
    config: DataConfig, x: Any, y: Any, train: np.ndarray, *, keep_inputs: bool = False
) -> DataConfig:
    """Chooses the scaling of a user's own inputs `x` and targets `y`, where `config` has none.

    With `keep_inputs`, inputs other than pictures are not standardized.
    """
    is_table, is_regression = isinstance(x, FeatureColumns), config.task == "regression"
    is_flat = is_table or len(x.shape) <= 2
    chosen: dict[str, Any] = {"standardize": False, "standardize_targets": is_regression}
    if not is_table and are_pixels(x, y):
        chosen["pixel_scale"] = "unit"
    elif not keep_inputs and config.standardize is None and not _keeps_bytes(x, config):
        chosen["standardize"] = is_table or (is_regression and is_flat) or _is_off_scale(x, train)
    return replace(config, **{k: v for k, v in chosen.items() if getattr(config, k) is None})


def _keeps_bytes(x: Any, config: DataConfig) -> bool:
    return config.pixel_scale is not None and getattr(x, "dtype", None) == np.uint8


def _is_off_scale(x: Any, train: np.ndarray) -> bool:
    mean, std = _moments(x, train)
    if not std.any():
        return False
    spread = std[std > 0].min() if math.prod(x.shape[1:]) <= _TABLE_WIDTH else std.max()
    return bool(spread < _UNIT_SCALE[0] or np.hypot(mean, std).max() > _UNIT_SCALE[1])


def fit(
    fitted: Preprocessing, x: Any, y: Any, train: np.ndarray, config: DataConfig, *, is_table: bool
) -> Preprocessing:
    """Returns `fitted` with the scaling that `config` asks for, fitted on the rows `train`.

    With `is_table`, the encoding of the columns has standardized them already.
    """
    if config.standardize_targets:
        fitted = fit_targets(fitted, y, train, config)
    if _whitens(x, train, config):
        return fitted.with_scaling(*_whitening(x, train))
    if config.standardize and not is_table:
        mean, std = _moments(x, train)
        std = np.where(std > 0, std, 1.0)
        return fitted.with_scaling(1 / std, -mean / std)
    if x.dtype == np.uint8 and (config.pixel_scale or fitted.scale is None):
        return fitted.with_scaling(*PIXEL_SCALES[config.pixel_scale or "raw"])
    return fitted


def fit_targets(
    fitted: Preprocessing, y: Any, train: np.ndarray, config: DataConfig
) -> Preprocessing:
    """Returns `fitted` with the mean and the deviation of each target in the rows `train`."""
    if config.task != "regression":
        raise UsageError("--standardize_targets needs --task=regression.")
    mean, std = _moments(y.reshape(len(y), -1), train)
    std = np.where(std > 0, std, 1.0)
    return replace(fitted, target_mean=tuple(mean.tolist()), target_std=tuple(std.tolist()))


def scaling_of(fitted: Preprocessing) -> Scaling | None:
    """The step of `fitted` that the device applies to each batch."""
    if fitted.scale is None or fitted.shift is None:
        return None
    scale, shift = np.array(fitted.scale), np.array(fitted.shift)
    if scale.shape == (1,):
        return Scaling(scale.item(), shift.item(), fitted.batch_resizing)
    return Scaling(scale.astype(np.float32), shift.astype(np.float32), fitted.batch_resizing)


def with_default_scaling(data: FederatedData, config: DataConfig) -> FederatedData:
    """Scales arrays whose scaling is still open, for a model that takes no token ids."""
    fields, fitted = data.splits["train"].fields, data.preprocessing
    x, y = fields["x"], fields["y"]
    if fitted.scaling_chosen or isinstance(x, Windows):
        return data
    x, train = (x[:, None] if x.ndim == 1 else x), np.arange(len(x))
    if config.task is None and data.num_classes is None and not are_indicators(y):
        config = replace(config, task="regression")
    chosen = fit(fitted, x, y, train, with_defaults(config, x, y, train), is_table=False)
    chosen = replace(chosen, scaling_chosen=True)
    # Whitening takes the place of a standardization. Any other scaling that the data has stays.
    whitens_anew = np.ndim(chosen.scale or ()) == 2
    is_chosen = fitted.is_standardized or are_pixels(x, y) or _keeps_bytes(x, config)
    is_own = data.scaling is not None and fitted.scale is None
    if is_own or (is_chosen and not whitens_anew):
        return replace(data, preprocessing=replace(chosen, scale=fitted.scale, shift=fitted.shift))
    return replace(data, scaling=scaling_of(chosen), preprocessing=chosen)


def _whitens(x: Any, train: np.ndarray, config: DataConfig) -> bool:
    width = x.shape[1] if len(x.shape) == 2 else math.inf
    if config.whiten and width > MAX_WHITENED:
        raise UsageError(f"--whiten needs each example to be at most {MAX_WHITENED} features.")
    if config.whiten is not None:
        return config.whiten and width > 1
    # With few rows for each feature, the directions of least variance hold mostly noise.
    is_determined = 1 < width <= min(MAX_WHITENED, len(train) / 2)
    return bool(config.standardize and config.standardize_targets and is_determined)


def _whitening(x: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and a shift that decorrelate the features, and keep every row's norm moderate.

    The matrix is the inverse square root of the covariance. A rare column would give its few rows
    a huge norm, and one batch with such a row would then limit the rate of all. So long rows get
    more weight in the covariance, which shrinks their directions.
    """
    mean, std = _moments(x, train)
    inverse = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    sample = train[:: math.ceil(len(train) * x.shape[1] / _WHITENING_VALUES)]
    rows = (_finite(x[sample]) - mean) * inverse
    limit, weights = 3 * x.shape[1] + 50, np.ones(len(rows))
    for _ in range(10):
        variances, directions = np.linalg.eigh((rows.T * weights) @ rows / len(rows))
        # Below this lies rounding, as where one-hot columns sum to 1. Such directions are dropped.
        real = variances > 1e-9
        matrix = (directions[:, real] / np.sqrt(variances[real])) @ directions[:, real].T
        squared_norms = np.square(rows @ matrix).sum(axis=1)
        if squared_norms.max() <= 1.2 * limit:
            break
        weights *= np.maximum(1, squared_norms / limit)
    matrix = inverse[:, None] * matrix
    return matrix, -mean @ matrix


def _moments(x: Any, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation for each index of the last axis."""
    # Sums are taken around one real value, or a large mean would cancel a small deviation.
    origin = _finite(x[train[:1]]).reshape(-1, x.shape[-1])[0].astype(np.float64)
    count, total, squares = 0, np.zeros_like(origin), np.zeros_like(origin)
    for stored in blocks(x, train):
        block = _finite(stored).reshape(-1, len(origin)) - origin
        count += len(block)
        total += block.sum(axis=0)
        squares += np.square(block).sum(axis=0)
    return origin + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))


def _finite(values: np.ndarray) -> np.ndarray:
    """Puts 0 for missing and infinite values, which FederatedData later refuses."""
    return np.nan_to_num(values, posinf=0, neginf=0) if values.dtype.kind == "f" else values


def blocks(x: Any, rows: np.ndarray) -> Iterator[np.ndarray]:
    """These rows of `x`, a few million values at a time."""
    step = max(1, _BLOCK_VALUES // math.prod(x.shape[1:]))
    return (x[rows[start : start + step]] for start in range(0, len(rows), step))
