"""Reads a file as tables, with the reader that its name calls for."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import suffix
from fedjax_sim.data.tables import arrow, csv, hdf5, json_lines, npz, workbook
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table


def read_tables(
    file: Path,
    expected: Expected,
    encoding: str | None = None,
    *,
    dropped: Sequence[str] = (),
    scalars_only: bool = False,
    sheets: Sequence[str] = (),
    keep_spaces: bool = False,
) -> Iterator[Table]:
    """Yields the table in `file`, a workbook's sheets, or batches of an HDF5 file's clients.

    The columns `dropped` may be of any type, and so may all if the caller uses `scalars_only`.
    """
    if suffix(file) in hdf5.SUFFIXES:
        yield from hdf5.read_tables(file)
    elif suffix(file) in (*arrow.PARQUET_SUFFIXES, *arrow.ARROW_SUFFIXES):
        yield arrow.read_table(file, dropped, scalars_only)
    elif suffix(file) in (*json_lines.SUFFIXES, ".json"):
        yield json_lines.read_table(file, encoding)
    elif suffix(file) in npz.SUFFIXES:
        yield npz.read_table(file)
    elif suffix(file) in workbook.SUFFIXES:
        yield from workbook.read_tables(file, expected, sheets)
    else:
        yield csv.read_table(file, expected, encoding, keep_spaces=keep_spaces)


def read_table(file: Path, expected: Expected, encoding: str | None = None) -> Table:
    """Like `read_tables`, for a file that must hold one table."""
    first, *others = read_tables(file, expected, encoding)
    if others:
        raise UsageError(f"Both {first.origin} and {others[0].origin} fit. Keep one of them.")
    return first


def from_columns(rows: Any) -> Table:
    """A data frame or `{column: values}` as a table."""
    try:
        given = pa.table(rows)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UsageError(f"Expected a file or {{column: values}}: {error}") from None
    return Table("the given rows", dict(zip(given.column_names, given.columns, strict=True)))
