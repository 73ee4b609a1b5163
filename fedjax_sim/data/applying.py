"""Applies a fitted Preprocessing to rows that it was not fitted on."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import checks
from fedjax_sim.data.prepare import features, text
from fedjax_sim.data.preprocessing import Feature, Preprocessing
from fedjax_sim.data.readers import cells, csv, parquet
from fedjax_sim.data.readers.files import suffix
from fedjax_sim.data.readers.table import Table


def apply(fitted: Preprocessing, raw: Any) -> np.ndarray:
    """See `Preprocessing.apply`."""
    if fitted.tokenizer is not None:
        return _from_text(fitted, [raw] if isinstance(raw, str) else raw)
    x = _from_table(fitted.features, raw) if fitted.features else checks.as_numbers(raw, "x")
    if x.ndim == 1 or (x.dtype == np.uint8 and x.ndim == 3):
        x = x[..., None]
    if fitted.fill is not None:
        x = np.where(np.isnan(x), np.array(fitted.fill, np.float32), x)
    if fitted.scale is not None and fitted.shift is not None:
        scale, shift = np.array([fitted.scale, fitted.shift], np.float32)
        x = x.astype(np.float32) * scale + shift
    return x


def _from_table(fitted: Sequence[Feature], raw: Any) -> np.ndarray:
    names = [feature.column for feature in fitted]
    if not isinstance(raw, str | os.PathLike):
        try:
            arrow = pa.table(raw)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise UsageError(f"Expected a file or {{column: values}}: {error}") from None
        table = Table("the given rows", dict(zip(arrow.column_names, arrow.columns, strict=True)))
    elif suffix(Path(raw)) in parquet.SUFFIXES:
        table = parquet.read_table(Path(raw))
    else:
        table = csv.read_table(Path(raw), names)
    numeric = [table.require(one.column) for one in fitted if one.categories is None]
    table = cells.with_plain_numbers(table, numeric, None)
    columns: dict[str, Any] = {}
    for feature in fitted:
        name = table.require(feature.column)
        if feature.categories is not None:
            columns[feature.column] = cells.categories(table, name)
            continue
        columns[feature.column] = cells.numbers(table, name)
        if feature.fill is None:
            remedy = "The training data was not imputed, so there is nothing to put in its place."
            cells.require_values(table, name, columns[feature.column], remedy)
    return features.encode(fitted, features.Columns(columns, table.origin))


def _from_text(fitted: Preprocessing, texts: Sequence[str]) -> np.ndarray:
    """One row for each text: the end of it where the next token is predicted, else its start."""
    length = fitted.sequence_length
    assert length is not None and fitted.vocabulary is not None
    if fitted.tokenizer == "characters":
        ends = "".join(one[-length:].rjust(length) for one in texts)
        return text.character_ids(ends).reshape(-1, length)
    if fitted.tokenizer == "tweet":
        words = [text.tweet_words(one) for one in texts]
    else:
        words = [[text.BOS, *text.comment_words(one)][-length:] for one in texts]
    return text.word_ids(text.code_words(words, length), fitted.vocabulary)
