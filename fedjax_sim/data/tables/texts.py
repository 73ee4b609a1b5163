"""Reads a table's columns as raw text, for training and for predictions alike."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import open_text, reading, suffix
from fedjax_sim.data.tables import cells, opening, totals
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table


def joined(table: Table, names: Sequence[str], *, trim: bool) -> list[str]:
    """Each row's cells in these columns, with a line break between those that are not empty."""
    for name in names:
        if not cells.is_scalar(table.columns[name]):
            raise UsageError(f"The column {name!r} of {table.origin} holds lists, and not text.")
    columns = [cells.text(table, name, trim=trim).to_pylist() for name in names]
    return ["\n".join(filter(None, row)) for row in zip(*columns, strict=True)]


def read_texts(
    source: Any,
    names: Sequence[str],
    trim: bool,
    encoding: str | None,
    layouts: Sequence[Sequence[str]] | None,
) -> list[str]:
    """The texts in a table's file, a data frame, `{column: values}`, or a .txt file's lines.

    Args:
        source: One of those.
        names: The columns that make up a text.
        trim: Whether the white space around a text is removed.
        encoding: That of the training files.
        layouts: The columns that a file without a header may have.
    """
    if not isinstance(source, str | os.PathLike):
        tables = [opening.from_columns(source)]
    elif suffix(file := Path(source).expanduser()) == ".txt":
        return _lines(file, trim, encoding)
    else:
        expected = Expected(names, layouts or ())
        tables = list(opening.read_tables(file, expected, encoding, scalars_only=True))
    texts: list[str] = []
    for table in tables:
        columns = [table.require(name) for name in names]
        totals.refuse_totals(table, table.find("client"), (), "Remove the row.", columns)
        own = joined(table, columns, trim=trim)
        if blank := [row for row, text in enumerate(own) if not text.strip()]:
            logging.getLogger(__name__).warning(
                f"{len(blank):,} of {len(own):,} texts are empty, as in {table.where(blank[0])}."
            )
        texts += own
    if not texts:
        raise UsageError(f"There is no row in {tables[0].origin}.")
    return texts


def _lines(file: Path, trim: bool, encoding: str | None) -> list[str]:
    with reading(file, UnicodeError), open_text(file, encoding or "utf-8") as stream:
        lines = stream.read().removeprefix("\ufeff").split("\n")
    texts = [line.strip() if trim else line for line in lines if line.strip()]
    if not texts:
        raise UsageError(f"{file} is empty.")
    if any("\0" in text for text in texts):
        raise UsageError(f"{file} is not text in {encoding or 'UTF-8'}. Save it in that encoding.")
    if not all(line.strip() for line in lines[: len(texts)]):
        logging.getLogger(__name__).warning(f"The blank lines of {file} get no prediction.")
    return texts
