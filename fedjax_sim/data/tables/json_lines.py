"""Reads JSON objects as the rows of a table: one on each line, or all in one list."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import open_text, reading
from fedjax_sim.data.tables.csv import MAX_LINE_LENGTH
from fedjax_sim.data.tables.rows import MAX_COLUMNS
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".jsonl", ".ndjson")


def read_table(file: Path, encoding: str | None = None) -> Table:
    """Reads each key as a column. One of lists or objects keeps only the fact that it has those."""
    with reading(file, UnicodeError, RecursionError, pa.ArrowException):
        numbered = list(_records(file, encoding or "utf-8"))
        if not numbered:
            raise UsageError(f"{file} is empty.")
        lines, records = zip(*numbered, strict=True)
        names = dict.fromkeys(name for record in records for name in record)
        if len(names) > min(MAX_COLUMNS, 100 + 10 * max(map(len, records))):
            raise UsageError(
                f"The objects in {file} do not share their keys, as a table's rows do."
            )
        columns = {name: _column([record.get(name) for record in records]) for name in names}
    return Table(str(file), columns, np.array(lines) if all(lines) else None)


def _records(file: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its line, which is 0 for those in a list."""
    with open_text(file, encoding) as stream:
        is_first = True
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH), ""), 1):
            if not (text := line.lstrip("\ufeff")).strip():
                continue
            if len(line) == MAX_LINE_LENGTH:
                raise UsageError(f"{file} has a line of over {MAX_LINE_LENGTH:,} characters.")
            is_list, is_first = is_first and text.lstrip().startswith("["), False
            try:
                records = json.loads(text + stream.read()) if is_list else [json.loads(text)]
            except ValueError as error:
                number += is_list * (getattr(error, "lineno", 1) - 1)
                raise UsageError(
                    f"{file}, line {number}: expected a whole JSON object on each line, or one "
                    f"list of objects ({getattr(error, 'msg', error)})."
                ) from None
            if not all(isinstance(record, dict) for record in records):
                raise UsageError(f"{file}, line {number}: each row must be a JSON object.")
            yield from ((0 if is_list else number, record) for record in records)


def _column(values: list[Any]) -> pa.ChunkedArray:
    if any(isinstance(value, list | dict) for value in values):
        return pa.chunked_array([pa.nulls(len(values), pa.list_(pa.null()))])
    try:
        return pa.chunked_array([pa.array(values)])
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # as where ids are 7 and "7b"
        return pa.chunked_array([[None if value is None else str(value) for value in values]])
