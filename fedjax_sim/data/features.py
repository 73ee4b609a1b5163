"""A table's feature columns, and their encoding as the matrix `x`."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical

MAX_VALUES = 2**31  # rows x features, once categories are one-hot


@dataclass(frozen=True)
class Feature:
    """How one column of a table becomes part of `x`.

    A column with `categories` is one-hot, and all zeros where its value is missing or new. Any
    other is a number: `(value - mean) / std`, with `fill` in place of a missing value. The value
    of a date is its days since 1970. A `reference` is a known category that is all zeros.
    """

    column: str
    categories: tuple[str, ...] | None = None
    fill: float | None = None
    mean: float = 0.0
    std: float = 1.0
    is_date: bool = False
    reference: str | None = None

    @property
    def known(self) -> tuple[str, ...]:
        """All categories of the training data."""
        return (*(self.categories or ()), *filter(None, [self.reference]))


def column_key(name: str) -> str:
    """Normalizes a column's name for matching: case, spaces, hyphens and underscores."""
    return "_".join(name.casefold().replace("-", " ").replace("_", " ").split())


def spelling_key(category: str) -> str:
    """Equal for categories that look alike, as Male and male do."""
    return unicodedata.normalize("NFKC", category).casefold().rstrip(".")


def without_zero_decimals(text: str) -> str:
    """Turns 2.0 into 2, which is how pandas or a spreadsheet may have written that number."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) if text.endswith("0") else text


@dataclass(frozen=True, eq=False)
class FeatureColumns:
    """A table's features by name. Each is float64 with NaN where missing, or a Categorical."""

    columns: Mapping[str, np.ndarray | Categorical]
    origin: str  # the file, for messages
    dates: frozenset[str] = frozenset()  # the columns whose numbers are days since 1970

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @classmethod
    def concatenate(cls, tables: Sequence["FeatureColumns"]) -> "FeatureColumns":
        """Joins the rows of tables that have the same columns, in any order."""
        first = tables[0]
        keyed = [{column_key(k): v for k, v in table.columns.items()} for table in tables]
        for table, by_key in zip(tables, keyed, strict=True):
            if unshared := sorted(set(by_key) ^ set(keyed[0])):
                has, lacks = (table, first) if unshared[0] in by_key else (first, table)
                raise UsageError(
                    f"{has.origin} has the column {unshared[0]!r} and {lacks.origin} does not. "
                    "Rename it, or leave it out with --drop_columns."
                )
        origins = [table.origin for table in tables]
        joined = {
            name: _concatenate(name, [by_key[column_key(name)] for by_key in keyed], origins)
            for name in first.columns
        }
        return cls(joined, first.origin, first.dates)


def _concatenate(name: str, pieces: list[Any], origins: list[str]) -> np.ndarray | Categorical:
    coded = [isinstance(piece, Categorical) for piece in pieces]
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
            pieces[index] = Categorical(np.full(len(piece), -1, np.int32), ())
    return Categorical.concatenate(pieces)


def encode(features: Sequence[Feature], table: FeatureColumns) -> np.ndarray:
    """One-hot encodes, imputes and standardizes `table` into float32 [rows, width]."""
    widths = [1 if feature.categories is None else len(feature.categories) for feature in features]
    if len(table) * sum(widths) > MAX_VALUES:
        raise UsageError(
            f"{len(table):,} rows of {sum(widths):,} features are past the limit of {MAX_VALUES:,} "
            f"values. The widest column is {features[int(np.argmax(widths))].column!r}."
        )
    x = np.zeros((len(table), sum(widths)), np.float32)
    for feature, start in zip(features, np.cumsum([0, *widths]), strict=False):
        column = table.columns[feature.column]
        if isinstance(column, Categorical):
            codes = column.lookup({name: i for i, name in enumerate(feature.categories or ())})
            known = np.flatnonzero(codes >= 0)
            x[known, start + codes[known]] = 1
        else:
            filled = column if feature.fill is None else np.nan_to_num(column, nan=feature.fill)
            x[:, start] = (filled - feature.mean) / feature.std
    return x


def unknown_categories(features: Sequence[Feature], table: FeatureColumns) -> Iterator[str]:
    """A note for each column of `table` in which `encode` turns some values into all zeros."""
    for feature in features:
        if isinstance(column := table.columns[feature.column], Categorical):
            unknown = column.lookup(dict.fromkeys(feature.known, 0)) < 0
            if unknown.any():
                first = (*column.names, "")[column.codes[unknown.argmax()]]
                yield (
                    f"In {unknown.sum():,} of the {len(column):,} rows of {table.origin}, "
                    f"{feature.column!r} is encoded as all zeros: training has no category such "
                    f"as {first[:40]!r}."
                )
