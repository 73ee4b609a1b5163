"""Features as numbers: one-hot coding, imputing and scaling, all fitted on the training rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical, has_channels_first
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.features import Feature, FeatureColumns, encode
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare import scaling

MAX_CATEGORIES = 10_000
CHANNELS_NOTE = "The pictures' channels were moved to the last axis; see --nochannels_first."
_UNSCALED = (None, "raw", "none")


def fit(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """Fits encoding, imputing and scaling on the rows `train`, and returns a numeric pool."""
    x, y = pool.fields["x"], pool.fields["y"]
    is_table = isinstance(x, FeatureColumns)
    if not is_table:
        pool = _with_plain_array(pool, train, config)
    if config.dataset == "custom" and config.data is not None:  # the user's own files
        keep = scaling.may_be_ids(x)
        config = scaling.with_defaults(config, pool.fields["x"], y, train, keep_inputs=keep)
    if is_table:
        columns = tuple(
            replace(_fit_column(name, column, train, config), is_date=name in x.dates)
            for name, column in x.columns.items()
        )
        pool = pool.with_fields(x=encode(columns, x)).with_preprocessing(features=columns)
        pool = pool.with_notes(_features_note(columns))
    elif not (config.standardize or x.dtype == np.uint8 or config.pixel_scale in _UNSCALED):
        pool = pool.with_notes("The inputs are not bytes, so they are used as they are, unscaled.")
    fitted = scaling.fit(pool.preprocessing, pool.fields["x"], y, train, config, is_table=is_table)
    return replace(pool, preprocessing=fitted)


def with_channels_last(data: FederatedData, config: DataConfig) -> FederatedData:
    """Moves the channels of PyTorch's pictures in memory last, as reference models take them."""
    fitted = data.preprocessing
    is_per_column = len(fitted.shift or ()) > 1  # the scaling was fitted along the last axis
    if (
        config.channels_first is False
        or is_per_column
        or not has_channels_first(data.splits["train"].fields["x"])
    ):
        return data
    return data.recoded(
        lambda fields: {**fields, "x": np.ascontiguousarray(np.moveaxis(fields["x"][:], 1, -1))},
        preprocessing=replace(fitted, channels_first=True),
        notes=(*data.notes, CHANNELS_NOTE),
    )


def _with_plain_array(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """Imputes an array `x`, and adds the axis that single features and grey pictures lack."""
    x = pool.fields["x"]
    if len(x.shape) == 1:
        x = x[:, None]
    if config.impute is not None and x.dtype.kind == "f":
        if x.ndim != 2:
            raise UsageError("--impute needs each example to be a flat list of features.")
        fill = [_fill(f"feature {j}", x[train, j], config.impute) for j in range(x.shape[1])]
        x = np.where(np.isnan(x), np.array(fill, np.float32), x)
        pool = pool.with_preprocessing(fill=tuple(fill))
    return with_picture_axes(pool, x, config)


def with_picture_axes(pool: Pool, x: Any, config: DataConfig) -> Pool:
    """The pool with the inputs `x`. Pictures get their channels on the last axis."""
    if config.channels_first and len(x.shape) != 4:
        raise UsageError(
            f"--channels_first needs pictures, and an example has shape {x.shape[1:]}."
        )
    is_open = config.channels_first is None and config.data is not None
    if config.channels_first or (is_open and has_channels_first(x)):
        pool = pool.with_notes(CHANNELS_NOTE).with_preprocessing(channels_first=True)
        x = np.moveaxis(x[:], 1, -1)
    if isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 3:
        x = x[..., None]
    return pool.with_fields(x=x)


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
