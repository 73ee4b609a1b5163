"""Reading and writing CSV files of results, which a spreadsheet may open and save again."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedjax_sim.core.errors import UsageError

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"


def as_text(name: str) -> str:
    """Adds a leading apostrophe to text that a spreadsheet would run as a formula."""
    name = name.replace("\r", r"\r")  # older Pythons leave it unquoted, and it would end the row
    return f"'{name}" if re.match(r"\s*[=+\-@]", name) and not re.fullmatch(r"-\d+", name) else name


def read_text(path: Path) -> str:
    """Reads a UTF-8 file. Any failure is a UsageError that names the file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None


def parse(
    text: str,
    path: Path,
    key: str,
    texts: Collection[str] = (),
    default_header: Sequence[str] | None = None,
) -> pa.Table:
    """A table of float64 columns, in which an empty cell is null. Columns of words are left out.

    Args:
        text, path: The file's content, and its name for messages.
        key: A column of whole numbers that every row must have. It also marks the header.
        texts: The columns that stay text.
        default_header: The columns of a file that may come without a header.
    """
    names, delimiter, skipped = _header(text, key)
    if not names:
        if default_header is None:
            raise UsageError(f"{path} has no header with the column {key}.")
        first = _row(text.partition("\n")[0], delimiter)
        # A spreadsheet may end each row with empty cells.
        names = [*default_header, *(cell for cell in first[len(default_header) :] if not cell)]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]}.")
    lines = text.split("\n", skipped)  # up to the header, and then all the rest in one
    cells = _cells(lines[skipped:], path, names, delimiter)
    numeric = {name: pc.utf8_trim_whitespace(c) for name, c in cells.items() if name not in texts}
    for name in [name for name in numeric if name != key and _is_words(numeric[name])]:
        del numeric[name], cells[name]  # someone's remarks beside the results
    if skipped and f"{delimiter} " in lines[skipped - 1]:
        cells = {name: pc.utf8_ltrim(column, " ") for name, column in cells.items()}
    # Where commas separate the cells, a comma in a number can only be a thousands separator.
    comma = delimiter != "," and any(
        pc.any(pc.match_substring(column, ",")).as_py() for column in numeric.values()
    )
    columns = cells | {name: _numbers(c, path, name, comma) for name, c in numeric.items()}
    whole = pc.fill_null(pc.equal(pc.floor(columns[key]), columns[key]), False)
    whole = pc.and_(whole, pc.fill_null(pc.less(pc.abs(columns[key]), 2.0**53), False))
    _require(whole, cells[key], path, key, "a whole number")
    return pa.table(columns | {key: columns[key].cast(pa.int64())})


def has_header(text: str, key: str) -> bool:
    """Whether one of the first lines of a CSV file is a header with the column `key`."""
    return bool(_header(text, key)[0])


def _header(text: str, key: str) -> tuple[list[str], str, int]:
    """The names, the delimiter, and the number of lines up to the first row."""
    lines = text.split("\n", 10)[:10]  # a title may stand above the header
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            names = [name.strip() for name in _row(line, delimiter)] if key in line else []
            if key in names:
                return names, delimiter, number
    return [], max(",;\t", key=lambda mark: lines[0].count(mark) * (1 + (mark != ","))), 0


def _row(line: str, delimiter: str) -> list[str]:
    """A line's cells, or none if the delimiter leaves a cell too long for any table."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _cells(
    body: list[str], path: Path, names: list[str], delimiter: str
) -> dict[str, pa.ChunkedArray]:
    """The named columns as text, without empty rows."""
    places = [str(place) for place in range(len(names))]
    content = "".join(body).encode() + b"\n"
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            # A block must hold a whole row, and a run may have a column for each of its classes.
            pyarrow.csv.ReadOptions(
                column_names=places, block_size=max(2**20, 2**10 * len(places))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f" {delimiter}") else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    filled = pc.not_equal(pc.binary_join_element_wise(*table.columns, ""), "")
    columns = zip(names, table.filter(filled).columns, strict=True)
    return {name: column for name, column in columns if name}


def _is_words(cells: pa.ChunkedArray) -> bool:
    """Whether a column has text, and nothing that begins like a number."""
    numeric = pc.match_substring_regex(cells, r"(?i)^[-+]?([.,]?\d|nan$|inf$)")
    return bool(pc.any(pc.not_equal(cells, "")).as_py() and not pc.any(numeric).as_py())


def _numbers(cells: pa.ChunkedArray, path: Path, name: str, comma: bool) -> pa.ChunkedArray:
    plain = pc.if_else(pc.equal(cells, ""), None, cells)
    if comma:
        dotted = pc.match_substring(cells, ".")
        _require(pc.invert(dotted), cells, path, name, "a number with a decimal comma, as others")
        plain = pc.replace_substring(plain, ",", ".")
    try:
        return plain.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.fill_null(pc.match_substring_regex(plain, _NUMBER), True)
        _require(valid, cells, path, name, "a plain number")
        raise


def _require(
    valid: pa.ChunkedArray, cells: pa.ChunkedArray, path: Path, name: str, what: str
) -> None:
    """Refuses the first cell of the column `name` that is not `valid`, as not being `what`."""
    if (row := pc.index(valid, False).as_py()) >= 0:
        raise UsageError(
            f"{path}, row {row + 1} of the table: {name} is {cells[row].as_py()!r}, which is not "
            f"{what}."
        )
