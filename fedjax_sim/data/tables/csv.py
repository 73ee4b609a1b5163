"""Reads delimited text. Every cell stays text, and the module `cells` parses numbers."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import open_text, reading, suffix
from fedjax_sim.data.tables import rows
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".data", ".dat", ".tab")  # which a table may have, but need not
DELIMITERS = ",;\t|"
MAX_LINE_LENGTH = 2**24


def read_table(
    file: Path, expected: rows.Expected, encoding: str | None = None, *, keep_spaces: bool = False
) -> Table:
    """Reads a text file, which may be compressed.

    Args:
        file: The file.
        expected: What tells its header.
        encoding: The text's encoding. The default is UTF-8.
        keep_spaces: Whether the spaces that begin a cell are part of it.
    """
    with reading(file), open_text(file, encoding or "utf-8") as stream:
        try:
            lines = iter(lambda: _line(stream, file), "")
            top = list(itertools.islice(lines, rows.MAX_HEADER_LINE))
            top[:1] = [line.removeprefix("\ufeff") for line in top[:1]]
            # UTF-16, or UTF-8's byte-order mark, as another encoding shows them.
            if re.search("\0|^\xef\xbb\xbf", "".join(top[:1])):
                raise _encoding_error(file)
            header = rows.find_header(str(file), list(_cut_every_way(file, top)), expected)
            delimiter, start = header.line.delimiter, header.first_row
            reader = csv.reader(
                itertools.chain(top[start:], lines),
                delimiter=delimiter,
                skipinitialspace=delimiter == " " or not keep_spaces,
                strict=True,
            )
            numbered = _numbered(file, reader, start)
            table = rows.to_table(str(file), file.name, numbered, header, expected.names[0])
        except UnicodeError as error:
            raise _encoding_error(file) from error
    # A title is no loss, but what is skipped could also be rows above a wrongly chosen header.
    notes, first = table.notes, header.line.position
    if any(delimiter in line.strip(f"{delimiter} \n") for line in top[:first]):
        notes += (f"Left out what stands above line {first + 1} of {file.name}.",)
    return replace(table, semicolons=delimiter == ";", notes=notes)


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


def _cut_every_way(file: Path, top: list[str]) -> Iterator[rows.Line]:
    """Each line as each delimiter cuts it. Spaces are one in a text file that has no other."""
    marked = sum(any(mark in line for mark in DELIMITERS) for line in top)
    by_spaces = suffix(file) in TEXT_SUFFIXES and 2 * marked < sum(bool(x.strip()) for x in top)
    for position, line in enumerate(top):
        for delimiter in DELIMITERS + " " * by_spaces:
            with suppress(csv.Error):  # a cell past the module's limit, from a wrong delimiter
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                yield rows.Line(position, [cell.strip() for cell in cells], delimiter)


def _numbered(file: Path, reader: Any, start: int) -> Iterator[tuple[int, list[str]]]:
    line = start + 1
    try:
        for row in reader:
            yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {line}: {error}. A quote may be left open, or the file cut short."
        ) from None
