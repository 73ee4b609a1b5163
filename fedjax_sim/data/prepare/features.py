"""Features as numbers: one-hot coding, imputing and scaling, all fitted on the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig
from fedjax_sim.data.prepare.pool import Coded, Pool
from fedjax_sim.data.preprocessing import Feature

MAX_CATEGORIES = 10_000
MAX_VALUES = 2**31  # rows x features, once categories are one-hot
_BLOCK_VALUES = 2**22


def column_key(name: str) -> str:
    """What a column is matched by: neither letter case nor spacing tells two columns apart."""
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


@dataclass(frozen=True, eq=False)
class Columns:
    """A table's features by name. Each is float64 with NaN where missing, or `Coded` categories."""

    columns: Mapping[str, np.ndarray | Coded]
    origin: str  # the file, for messages

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @classmethod
    def concatenate(cls, tables: Sequence["Columns"]) -> "Columns":
        first = tables[0]
        keyed = [{column_key(k): v for k, v in table.columns.items()} for table in tables]
        for table, own in zip(tables, keyed, strict=True):
            if odd := sorted(set(own) ^ set(keyed[0])):
                has, lacks = (table, first) if odd[0] in own else (first, table)
                raise UsageError(
                    f"{has.origin} has the column {odd[0]!r} and {lacks.origin} does not. Rename "
                    "it, or leave it out with --drop_columns."
                )
        origins = [table.origin for table in tables]
        joined = {
            name: _concatenate(name, [own[column_key(name)] for own in keyed], origins)
            for name in first.columns
        }
        return cls(joined, first.origin)


def _concatenate(name: str, pieces: list[Any], origins: list[str]) -> np.ndarray | Coded:
    coded = [isinstance(piece, Coded) for piece in pieces]
    if not any(coded):
        return np.concatenate(pieces)
    for index, piece in enumerate(pieces):
        if not coded[index]:
            if not np.isnan(piece).all():
                raise UsageError(
                    f"The column {name!r} holds numbers in {origins[index]} and text in "
                    f"{origins[coded.index(True)]}. If they are categories, list it in "
                    "--categorical_columns."
                )
            pieces[index] = Coded(np.full(len(piece), -1, np.int32), ())
    return Coded.concatenate(pieces)


def fit(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """The pool with an `x` that gives numbers when indexed, and with what was fitted for that."""
    x = pool.fields["x"]
    if isinstance(x, Columns):
        fitted = tuple(_fit_column(k, v, train, config) for k, v in x.columns.items())
        pool = pool.with_fields(x=encode(fitted, x)).with_preprocessing(features=fitted)
        return pool.noting(_listing(fitted))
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
        return pool.noting("The inputs are not bytes, so they are used as they are, unscaled.")
    return pool


def encode(features: Sequence[Feature], table: Columns) -> np.ndarray:
    """The table as float32 [rows, features]."""
    widths = [1 if one.categories is None else len(one.categories) for one in features]
    if len(table) * sum(widths) > MAX_VALUES:
        raise UsageError(
            f"{len(table):,} rows of {sum(widths):,} features are past the limit of {MAX_VALUES:,} "
            f"values. The widest column is {features[int(np.argmax(widths))].column!r}."
        )
    x = np.zeros((len(table), sum(widths)), np.float32)
    for feature, start in zip(features, np.cumsum([0, *widths]), strict=False):
        column = table.columns[feature.column]
        if isinstance(column, Coded):
            codes = column.lookup({name: i for i, name in enumerate(feature.categories or ())})
            known = np.flatnonzero(codes >= 0)
            x[known, start + codes[known]] = 1
        else:
            filled = column if feature.fill is None else np.nan_to_num(column, nan=feature.fill)
            x[:, start] = (filled - feature.mean) / feature.std
    return x


def _listing(features: Sequence[Feature]) -> str:
    """Every column is a feature unless it is left out, so a user should see which they are."""
    shown = [
        one.column + ("" if one.categories is None else f" ({len(one.categories)} categories)")
        for one in features[:20]
    ]
    more = len(features) - len(shown)
    return f"Features: {', '.join(shown)}{f', and {more:,} more' if more else ''}."


def _fit_column(
    name: str, column: np.ndarray | Coded, train: np.ndarray, config: DataConfig
) -> Feature:
    if isinstance(column, Coded):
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
