"""Reads the feature columns that were fitted on the training data from a further table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.features import Feature, FeatureColumns, encode
from fedjax_sim.data.files import suffix
from fedjax_sim.data.tables import cells, csv, parquet
from fedjax_sim.data.tables.table import Table


def encode_rows(rows: Any, features: Sequence[Feature]) -> np.ndarray:
    """Encodes a CSV or Parquet file, a data frame or `{column: values}` as [rows, features]."""
    if not isinstance(rows, str | os.PathLike):
        try:
            arrow = pa.table(rows)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise UsageError(f"Expected a file or {{column: values}}: {error}") from None
        table = Table("the given rows", dict(zip(arrow.column_names, arrow.columns, strict=True)))
    elif suffix(Path(rows)) in parquet.SUFFIXES:
        table = parquet.read_table(Path(rows))
    else:
        table = csv.read_table(Path(rows), [feature.column for feature in features])
    table = cells.with_plain_numbers(table, numeric_columns(table, features), None)
    return encode(features, read_features(table, features))


def numeric_columns(table: Table, features: Sequence[Feature]) -> list[str]:
    """The table's names for the features that are numbers."""
    return [table.require(feature.column) for feature in features if feature.categories is None]


def read_features(table: Table, features: Sequence[Feature]) -> FeatureColumns:
    """Parses each feature's column as in training: as categories, or as numbers."""
    columns: dict[str, np.ndarray | Categorical] = {}
    for feature in features:
        name = table.require(feature.column)
        if feature.categories is not None:
            columns[feature.column] = cells.categories(table, name)
            continue
        columns[feature.column] = cells.numbers(table, name, "It was a number in training.")
        if feature.fill is None:
            remedy = "The training data was not imputed, so there is nothing to put in its place."
            cells.require_values(table, name, columns[feature.column], remedy)
    return FeatureColumns(columns, table.origin)
