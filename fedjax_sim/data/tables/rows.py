"""From rows of text, as a CSV file or a sheet has them, to a Table: the header, and the rest."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.features import column_key
from fedjax_sim.data.tables.table import Table

MAX_HEADER_LINE = 100
MAX_COLUMNS = 100_000
_BATCH_CELLS = 2**18
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Expected:
    """What is known of a table's columns before it is read.

    Attributes:
        names: Names that identify the header. The first is that of the client's column.
        layouts: The columns of a table without a header. The first that fits its width is used.
    """

    names: Sequence[str]
    layouts: Sequence[Sequence[str]] = ()

    def count_in(self, cells: Iterable[str]) -> int:
        """How many of the names are among `cells`."""
        return len(set(map(column_key, self.names)) & set(map(column_key, cells)))


class Line(NamedTuple):
    """One of a table's first lines, cut into stripped cells at `delimiter`."""

    position: int  # counted from 0
    cells: list[str]
    delimiter: str = ""


class Header(NamedTuple):
    """The columns' names, the table's first line, and the position of its first row."""

    names: list[str]
    line: Line
    first_row: int


def find_header(origin: str, lines: Sequence[Line], expected: Expected) -> Header:
    """Takes the first of the fullest lines with most of the expected names for the header."""
    if not (lines := [line for line in lines if any(line.cells)]):
        raise UsageError(f"{origin} is empty.")
    keys = set(map(column_key, expected.names))

    def rank(line: Line) -> tuple[int, int, int, str]:
        found = len(keys.intersection(map(column_key, line.cells)))
        return found, len(line.cells), -line.position, line.delimiter

    best = max(lines, key=rank)
    names, found = best.cells, rank(best)[0]
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"{origin} has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}.")
    if expected.layouts and (found < min(2, len(keys)) or any(map(_NUMBER.fullmatch, names))):
        return _without_header(origin, lines, expected.layouts, best)
    if _is_a_row(best, lines, keys):
        raise UsageError(
            f"The header of {origin} is missing: line {best.position + 1} has values "
            f"({', '.join(names):.60}), and no line has the names {', '.join(expected.names):.60}. "
            "Add a header, or name the columns with --column_names."
        )
    if not found:  # the caller says which column is missing, with the names on the fullest line
        distinct = list(dict.fromkeys(names))
        return Header(distinct + [""] * (len(names) - len(distinct)), best, best.position + 1)
    names = [re.sub(r"^Unnamed: \d+$", "", name) for name in names]
    if repeated := [name for name, times in Counter(filter(None, names)).items() if times > 1]:
        raise UsageError(f"{origin} has two columns named {repeated[0]!r}.")
    return Header(names, best, best.position + 1)


def _without_header(
    origin: str, lines: Sequence[Line], layouts: Sequence[Sequence[str]], fullest: Line
) -> Header:
    # The commonest width is the table's, so that a faulty first row is not taken for a title.
    lines = [line for line in lines if line.delimiter == fullest.delimiter]
    widths = Counter(len(line.cells) for line in lines)
    width = max(widths, key=lambda width: (widths[width], width))
    filled = max(
        len(line.cells) - _trailing_empty(line) for line in lines if len(line.cells) == width
    )
    layout = next((one for one in layouts if filled <= len(one) <= width), None)
    if layout is None:
        raise UsageError(
            f"{origin} does not have the columns {', '.join(layouts[0]):.300}: those are "
            f"{len(layouts[0])}, and its rows have {filled}."
        )
    first = next(line for line in lines if sum(map(bool, line.cells)) >= min(2, filled))
    return Header(list(layout), first, first.position)


def _trailing_empty(line: Line) -> int:
    return next(index for index, cell in enumerate(reversed(line.cells)) if cell)


def _is_a_row(header: Line, lines: Sequence[Line], keys: set[str]) -> bool:
    """Whether the best line for a header holds values like those below it, and not names."""
    below = [
        line.cells
        for line in lines
        if line.position > header.position
        and (line.delimiter, len(line.cells)) == (header.delimiter, len(header.cells))
        and line.cells != header.cells
    ]
    named = {index: cell for index, cell in enumerate(header.cells) if cell}
    recurs = {index for index, cell in named.items() if any(row[index] == cell for row in below)}
    others = [cell for cell in named.values() if column_key(cell) not in keys]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in others)
    if len(others) == len(named):
        return bool(recurs) or 2 * numbers >= len(others)
    # A label such as y or n can be the label column's name. pandas numbers unnamed columns.
    is_label = all(index in recurs for index, cell in named.items() if cell not in others)
    return is_label and numbers == len(others) and others != list(map(str, range(numbers)))


def to_table(
    origin: str, name: str, rows: Iterable[tuple[int, list[str]]], header: Header, client: str
) -> Table:
    """Collects `rows`, each with the number of its line, under `header`.

    `origin` describes the table in errors and `name` in notes. `client` is the clients' column.
    """
    names, numbers = header.names, array("q")
    width = len(names)
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    batches: list[list[pa.Array]] = []
    batch: list[list[str]] = []

    def flush() -> None:
        batches.append([pa.array(cells, pa.large_string()) for cells in zip(*batch, strict=True)])
        batch.clear()

    for line, row in rows:
        # The header comes again where files were pasted together.
        if "".join(row).strip() and row != names:
            if len(row) != width:
                if len(row) < needed or "".join(row[width:]).strip():
                    raise _row_length_error(f"{origin}, line {line}", row, names[:needed], client)
                row = (row + [""] * width)[:width]
            batch.append(row)
            numbers.append(line)
            if len(batch) * width >= _BATCH_CELLS and len(batch) >= 1024:
                flush()
    if batch:
        flush()
    columns = [pa.chunked_array([b[i] for b in batches], pa.large_string()) for i in range(width)]
    # pandas and R write the row numbers under no name, and they are no feature.
    notes = tuple(
        f"Left out column {index + 1} of {name}, which has no name."
        for index, column in enumerate(columns)
        if not names[index] and any(column.unique().to_pylist())
    )
    named = {key: column for key, column in zip(names, columns, strict=True) if key}
    return Table(origin, named, np.array(numbers, np.int64), notes=notes)


def _row_length_error(
    place: str, row: list[str], header: list[str], client_column: str
) -> UsageError:
    cells = {column_key(name): cell for name, cell in zip(header, row, strict=False)}
    if client := cells.get(column_key(client_column)):
        place += f", client {client.strip()[:80]!r}"
    cause = "may be cut short" if len(row) < len(header) else "may have a delimiter inside a value"
    return UsageError(f"{place}: the row has {len(row)} cells, not {len(header)}. It {cause}.")
