"""Reads delimited text. Every cell stays text, and the module `cells` parses numbers."""

import csv
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.features import column_key
from fedjax_sim.data.files import open_text, reading
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".csv", ".tsv")
MAX_HEADER_LINE = 100
MAX_COLUMNS = 100_000
MAX_LINE_LENGTH = 2**24
_DELIMITERS = ",;\t|"
_BATCH_CELLS = 2**18


def read_table(
    file: Path,
    wanted: Sequence[str],
    encoding: str | None = None,
    *,
    headerless: Sequence[str] | None = None,
    keep_spaces: bool = False,
) -> Table:
    """Reads a file whose header is the first line with most of the `wanted` names.

    Args:
        file: The text file, which may be compressed.
        wanted: Names that identify the header. The first is that of the client's column.
        encoding: The text's encoding. The default is UTF-8.
        headerless: The columns of a data set that is published without a header.
        keep_spaces: Whether the spaces that begin a cell are part of it.
    """
    with reading(file), open_text(file, encoding or "utf-8") as stream:
        try:
            lines = iter(lambda: _line(stream, file), "")
            top = list(itertools.islice(lines, MAX_HEADER_LINE))
            top[:1] = [line.removeprefix("\ufeff") for line in top[:1]]
            first, start, delimiter, header = _find_header(file, top, wanted, headerless)
            rows = csv.reader(
                itertools.chain(top[start:], lines),
                delimiter=delimiter,
                skipinitialspace=not keep_spaces,
                strict=True,
            )
            columns, numbers = _read_rows(file, rows, start, header, wanted)
        except UnicodeError as error:
            raise _encoding_error(file) from error
    named = {name: column for name, column in zip(header, columns, strict=True) if name}
    # pandas and R write the row numbers under no name, and they are no feature.
    notes = [
        f"Left out column {index + 1} of {file.name}, which has no name."
        for index, (name, column) in enumerate(zip(header, columns, strict=True))
        if not name and any(column.unique().to_pylist())
    ]
    # A title is no loss, but what is skipped could also be rows above a wrongly chosen header.
    above = top[:first]
    if any(delimiter in line.strip(f"{delimiter} \n") for line in above):
        notes.append(f"Left out what stands above line {first + 1} of {file.name}.")
    return Table(str(file), named, numbers, semicolons=delimiter == ";", notes=tuple(notes))


def _line(stream: IO[str], file: Path) -> str:
    line = stream.readline(MAX_LINE_LENGTH)
    if len(line) == MAX_LINE_LENGTH:
        raise UsageError(f"{file} has a line past the limit of {MAX_LINE_LENGTH:,} characters.")
    return line


def _encoding_error(file: Path) -> UsageError:
    return UsageError(
        f"{file} is not text in the expected encoding. Save it as CSV in UTF-8, or name its "
        "encoding, as in --encoding=cp1252, utf-16 or utf-8."
    )


def _find_header(
    file: Path, top: list[str], wanted: Sequence[str], headerless: Sequence[str] | None
) -> tuple[int, int, str, list[str]]:
    """The lines before the table and before its first row, the delimiter, and the column names."""
    # UTF-16, or UTF-8's byte-order mark, as another encoding shows them.
    if re.search("\0|^\xef\xbb\xbf", "".join(top[:1])):
        raise _encoding_error(file)
    keys = {column_key(name) for name in wanted}
    candidates = []
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue  # a cell past the module's limit, which a wrong delimiter gives
            if any(names := [cell.strip() for cell in cells]):
                found = len(keys & {column_key(name) for name in names})
                candidates.append((found, len(names), -index, delimiter, names))
    if not candidates:
        raise UsageError(f"{file} is empty.")
    found, _, index, delimiter, names = max(candidates)
    if headerless is not None and found < 2:
        fitting = [candidate for candidate in candidates if candidate[1] == len(headerless)]
        if not fitting:
            raise UsageError(f"{file} does not have the columns {', '.join(headerless)}.")
        _, _, index, delimiter, _ = max(fitting, key=lambda candidate: candidate[2])
        return -index, -index, delimiter, list(headerless)
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"{file} has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}.")
    if not found:  # the caller says which column is missing, with the names on the fullest line
        return -index, -index + 1, delimiter, list(dict.fromkeys(names)) + [""] * _repeats(names)
    names = [re.sub(r"^Unnamed: \d+$", "", name) for name in names]
    if _repeats(named := [name for name in names if name]):
        raise UsageError(f"{file} has two columns named {Counter(named).most_common(1)[0][0]!r}.")
    return -index, -index + 1, delimiter, names


def _repeats(names: Sequence[str]) -> int:
    return len(names) - len(set(names))


def _read_rows(
    file: Path, rows: Any, start: int, header: list[str], wanted: Sequence[str]
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    width, numbers = len(header), array("q")
    needed = max(index for index, name in enumerate(header) if name) + 1
    batches: list[list[pa.Array]] = []
    batch: list[list[str]] = []

    def flush() -> None:
        batches.append([pa.array(cells, pa.large_string()) for cells in zip(*batch, strict=True)])
        batch.clear()

    line = start + 1
    try:
        for row in rows:
            # The header comes again where files were pasted together.
            if "".join(row).strip() and row != header:
                if len(row) != width:
                    if len(row) < needed or "".join(row[width:]).strip():
                        raise _row_length_error(
                            f"{file}, line {line}", row, header[:needed], wanted[0]
                        )
                    row = (row + [""] * width)[:width]
                batch.append(row)
                numbers.append(line)
                if len(batch) * width >= _BATCH_CELLS and len(batch) >= 1024:
                    flush()
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {line}: {error}. A quote may be left open, or the file cut short."
        ) from None
    if batch:
        flush()
    columns = [pa.chunked_array([b[i] for b in batches], pa.large_string()) for i in range(width)]
    return columns, np.array(numbers, np.int64)


def _row_length_error(
    place: str, row: list[str], header: list[str], client_column: str
) -> UsageError:
    cells = {column_key(name): cell for name, cell in zip(header, row, strict=False)}
    if client := cells.get(column_key(client_column)):
        place += f", client {client.strip()[:80]!r}"
    cause = "may be cut short" if len(row) < len(header) else "may have a delimiter inside a value"
    return UsageError(f"{place}: the row has {len(row)} cells, not {len(header)}. It {cause}.")
