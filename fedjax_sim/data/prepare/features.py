"""Features as numbers: one-hot coding, imputing and scaling, all fitted on the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig
from fedjax_sim.data.features import Feature, FeatureColumns, encode
from fedjax_sim.data.pool import Pool

MAX_CATEGORIES = 10_000
_BLOCK_VALUES = 2**22


def fit(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """Fits encoding, imputing and scaling on the rows `train`, and returns a numeric pool."""
    x = pool.fields["x"]
    if isinstance(x, FeatureColumns):
        fitted = tuple(_fit_column(k, v, train, config) for k, v in x.columns.items())
        pool = pool.with_fields(x=encode(fitted, x)).with_preprocessing(features=fitted)
        return pool.with_notes(_features_note(fitted))
    if len(x.shape) == 1:
        x = x[:, None]
    if config.impute is not None and x.dtype.kind == "f":
        if x.ndim != 2:
            raise UsageError("--impute needs each example to be a flat list of features.")
        fill = [_fill(f"feature {j}", x[train, j], config.impute) for j in range(x.shape[1])]
        x = np.where(np.isnan(x), np.array(fill, np.float32), x)
        pool = pool.with_preprocessing(fill=tuple(fill))
    if isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 3:
        x = x[..., None]
    pool = pool.with_fields(x=x)
    if config.standardize:
        mean, std = _moments(x, train)
        scale, shift = (1 / std).tolist(), (-mean / std).tolist()
        return pool.with_preprocessing(scale=tuple(scale), shift=tuple(shift))
    if x.dtype == np.uint8 and (config.pixel_scale or pool.preprocessing.scale is None):
        factor, offset = PIXEL_SCALES[config.pixel_scale or "raw"]
        return pool.with_preprocessing(scale=(factor,), shift=(offset,))
    if config.pixel_scale not in (None, "raw"):
        return pool.with_notes("The inputs are not bytes, so they are used as they are, unscaled.")
    return pool


def _features_note(features: Sequence[Feature]) -> str:
    """Lists the features, since a column that is not dropped becomes one unasked."""
    shown = [
        feature.column
        + ("" if feature.categories is None else f" ({len(feature.categories)} categories)")
        for feature in features[:20]
    ]
    more = len(features) - len(shown)
    return f"Features: {', '.join(shown)}{f', and {more:,} more' if more else ''}."


def _fit_column(
    name: str, column: np.ndarray | Categorical, train: np.ndarray, config: DataConfig
) -> Feature:
    if isinstance(column, Categorical):
        seen = [column.names[code] for code in np.unique(column.codes[train]) if code >= 0]
        if len(seen) > MAX_CATEGORIES:
            raise UsageError(
                f"The column {name!r} has {len(seen):,} categories, past the limit of "
                f"{MAX_CATEGORIES:,}. Leave it out with --drop_columns."
            )
        return Feature(name, categories=tuple(sorted(seen)))
    values, fill = column[train], None
    if config.impute is not None:
        fill = _fill(f"the column {name!r}", values, config.impute)
        values = np.nan_to_num(values, nan=fill)
    if not config.standardize:
        return Feature(name, fill=fill)
    std = float(values.std()) if values.min() < values.max() else 1.0
    return Feature(name, fill=fill, mean=float(values.mean()), std=std)


def _fill(what: str, values: np.ndarray, method: str) -> float:
    known = values[~np.isnan(values)].astype(np.float64)
    if method == "zero":
        return 0.0
    if not len(known):
        raise UsageError(f"--impute={method}: no training row has a value for {what}.")
    return float(known.mean() if method == "mean" else np.median(known))


def _moments(x: Any, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation for each index of the last axis, a block at a time."""
    width = x.shape[-1]
    step = max(1, _BLOCK_VALUES // int(np.prod(x.shape[1:])))
    # Sums are taken around one real value, or a large mean would cancel a small deviation.
    origin = x[train[:1]].reshape(-1, width)[0].astype(np.float64)
    count, total, squares = 0, np.zeros(width), np.zeros(width)
    for start in range(0, len(train), step):
        block = x[train[start : start + step]].reshape(-1, width) - origin
        count += len(block)
        total += block.sum(axis=0)
        squares += np.square(block).sum(axis=0)
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return origin + total / count, np.where(std > 0, std, 1.0)
