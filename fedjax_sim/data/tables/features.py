"""Reads the feature columns that were fitted on the training data from a further table."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.features import (
    Feature,
    FeatureColumns,
    encode,
    spelling_key,
    unknown_categories,
    without_zero_decimals,
)
from fedjax_sim.data.tables import cells, dates, opening, totals
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table

_log = logging.getLogger(__name__)


def encode_rows(
    rows: Any,
    features: Sequence[Feature],
    decimal: str | None,
    encoding: str | None,
    layouts: Sequence[Sequence[str]] | None = None,
) -> np.ndarray:
    """Encodes a table's file, a data frame or `{column: values}` as [rows, features].

    `decimal` and `encoding` are those of the training files, and `layouts` are the columns that a
    file without a header may have. Unknown categories log a warning.
    """
    if not isinstance(rows, str | os.PathLike):
        table = opening.from_columns(rows)
    else:
        expected = Expected([feature.column for feature in features], layouts or ())
        table = opening.read_table(Path(rows).expanduser(), expected, encoding)
        known = {category for feature in features for category in feature.known}
        totals.refuse_totals(table, table.find("client"), known, "Remove the row.")
    table = cells.with_plain_numbers(table, numeric_columns(table, features), None, decimal)
    columns = read_features(table, features)
    for note in unknown_categories(features, columns):
        _log.warning(note)
    return encode(features, columns)


def numeric_columns(table: Table, features: Sequence[Feature]) -> list[str]:
    """The table's names for the features that are numbers."""
    return [table.require(one.column) for one in features if one.categories is None]


def read_features(table: Table, features: Sequence[Feature]) -> FeatureColumns:
    """Parses each feature's column as in training: as categories, or as numbers."""
    columns: dict[str, np.ndarray | Categorical] = {}
    for feature in features:
        name = table.require(feature.column)
        if feature.categories is not None:
            columns[feature.column] = _as_in_training(table, name, feature.known)
            continue
        if feature.is_date:
            columns[feature.column] = dates.days(table, name)
        else:
            columns[feature.column] = cells.numbers(table, name, "It was a number in training.")
        if feature.fill is None:
            remedy = "The training data was not imputed, so there is nothing to put in its place."
            cells.require_values(table, name, columns[feature.column], remedy)
    return FeatureColumns(columns, table.origin)


def _as_in_training(table: Table, name: str, categories: Sequence[str]) -> Categorical:
    """Reads a column of categories, and spells each as its look-alike in `categories` is."""
    column, known, by_key = cells.categories(table, name), set(categories), defaultdict(list)
    for category in categories:
        by_key[_loose_key(category)].append(category)
    spelled = {}
    for code, value in enumerate(column.names):
        alike = [value] if value in known else by_key.get(_loose_key(value), [value])
        if len(alike) > 1:
            raise UsageError(
                f"{table.where(int(np.argmax(column.codes == code)))}: {value[:80]!r} in {name!r} "
                f"could be {alike[0]!r} or {alike[1]!r}, which differ in training."
            )
        spelled[value] = alike[0]
    index = {value: code for code, value in enumerate(dict.fromkeys(spelled.values()))}
    return Categorical(column.lookup({k: index[v] for k, v in spelled.items()}), tuple(index))


def _loose_key(category: str) -> str:
    return without_zero_decimals(spelling_key(category))
