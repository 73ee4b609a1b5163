"""Parses a table's cells as numbers, categories or missing values, and refuses ambiguous ones."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.files import reading
from fedjax_sim.data.tables.table import Table

# Any of these may be a real category, as NA is for North America. So they are missing unless the
# column is declared categorical.
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
_SHEET_ERRORS = ("#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!", "#spill!", "#calc!")
_MARKERS = (*_SHEET_ERRORS, ".", "-", "--", "\u2013", "\u2014")
MISSING_NUMBER = (*_MISSING, *_MARKERS, "none")
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_LIKE_A_NUMBER = r"(?i)^([-+(<>~$€£¥ ]*[.,]?\d|[-+]?inf(inity)?$)"  # also 12%, 70 kg, 2024-01-31
# A range of values, such as <30, 65+, 20-29 or [0-10), is a category.
_BAND = (
    r"^([<>≤≥]=? ?\d[\d.,]*|\d[\d.,]*\+|[\[(]?\d{1,3}(\.\d+)? ?(-|\x{2013}|to) ?\d[\d.]*[\])]?"
    r"|[\[(]-?[\d.]+, ?-?[\d.]+[\])])$"
)
_NOT_A_NUMBER = (
    "Correct it, list the column in --categorical_columns if its values are categories, or leave "
    "it out with --drop_columns."
)
_MARKS = {"point": ".", "comma": ","}
_SPACERS = " \u00a0\u202f'\u2019"


def is_scalar(column: Any) -> bool:
    """Whether each cell is one value, and not a list or an image."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return not pa.types.is_nested(column.type)
    return len(column.shape) == 1


def text(table: Table, name: str, trim: bool = True) -> pa.Array:
    """A column's cells as text, with "" for none."""
    try:
        column = _arrow(table, name)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        column = column.cast(pa.large_string())
    except pa.ArrowException:
        raise UsageError(f"The column {name!r} of {table.origin} is not text or numbers.") from None
    return (pc.utf8_trim_whitespace(column) if trim else column).fill_null("")


def categories(table: Table, name: str, missing: Sequence[str] = ("",)) -> Categorical:
    """Parses a column as text, so that 007 and 7 differ. Cells in `missing` get the code -1.

    Texts that differ only in white space or Unicode composition are one category.
    """
    cells = text(table, name)
    if (broken := _mask(pc.match_substring(cells, "\0"))).any():
        raise UsageError(f"{table.where(int(broken.argmax()))}: {name!r} has a NUL character.")
    coded = pc.if_else(_is_in(cells, missing), None, cells).dictionary_encode()
    names = [
        unicodedata.normalize("NFC", " ".join(v.split())) for v in coded.dictionary.to_pylist()
    ]
    spelled = Categorical(coded.indices.fill_null(-1).to_numpy(), tuple(names))
    index = {value: code for code, value in enumerate(dict.fromkeys(names))}
    return Categorical(spelled.lookup(index), tuple(index))


def numbers(table: Table, name: str, remedy: str = _NOT_A_NUMBER) -> np.ndarray:
    """A column as float64, with NaN where a value is missing. `remedy` ends the error for text."""
    values, invalid = _parse(table, name)
    if invalid.any():
        raise _not_a_number(table, name, int(invalid.argmax()), remedy)
    return values


def numbers_or_categories(
    table: Table, name: str, *, literal: bool = False, is_label: bool = False
) -> np.ndarray | Categorical:
    """Parses a column as numbers, or as categories if no cell is a number and few resemble one.

    With `literal`, marks such as - and #REF! are categories, and not missing. With `is_label`,
    numbers may stand beside ranges, as in the classes 0, 1 and 2+.
    """
    values, invalid = _parse(table, name)
    if not invalid.any():
        return values
    cells = text(table, name)
    words = invalid & ~_mask(_matches(cells, _BAND))
    near_misses = words & _mask(_matches(cells, _LIKE_A_NUMBER))
    has_numbers = not np.isnan(values).all() and (words.any() or not is_label)
    if has_numbers or near_misses.sum() > invalid.sum() / 2:
        raise _not_a_number(table, name, int((words if words.any() else invalid).argmax()))
    is_signs = pc.any(pc.match_like(cells, "+%")).as_py()  # as a test's results are + and -
    markers = () if literal else _SHEET_ERRORS if is_signs else _MARKERS
    return categories(table, name, (*_MISSING, *markers))


def require_values(table: Table, name: str, column: np.ndarray | Categorical, remedy: str) -> None:
    """Refuses the parsed `column` if a value is missing. `remedy` ends the message."""
    missing = column.codes < 0 if isinstance(column, Categorical) else np.isnan(column)
    if missing.any():
        row = int(np.argwhere(missing)[0, 0])
        if isinstance(column, Categorical) and (cell := text(table, name)[row].as_py()):
            remedy += f" If {cell!r} is a category, list the column in --categorical_columns."
        raise UsageError(f"{table.where(row)}: a value of {name!r} is missing. {remedy}")


def with_plain_numbers(
    table: Table, names: Sequence[str], decimal: str | None, usual: str | None = None
) -> Table:
    """Rewrites numbers such as 1.234,5 and 1,234.5 in the columns `names` as 1234.5.

    `decimal` is "point" or "comma". With None the mark is inferred from the numbers, and a file
    with only ambiguous ones, such as 1,234, has the `usual` mark or is refused.
    """
    marked = f"[.,\u2212{_SPACERS}]"
    cells = {
        name: pc.replace_substring(text(table, name), "\u2212", "-")
        for name in names
        if _is_text(raw := _arrow(table, name)) and pc.any(_matches(raw.unique(), marked)).as_py()
    }
    exact = {
        k: (table.stored_as_numbers[k], v) for k, v in cells.items() if table.stored_as_numbers
    }
    cells |= {name: pc.if_else(stored, "", column) for name, (stored, column) in exact.items()}
    decimal = decimal or _infer_decimal(table, cells, usual)
    mark = _MARKS[decimal or "point"]
    for name, column in cells.items():
        if pc.any(_matches(column, rf"[,{_SPACERS}]" if mark == "." else r"\d")).as_py():
            plain = pc.replace_substring_regex(column, f"[{_thousands_mark(mark)}{_SPACERS}]", "")
            plain = pc.replace_substring(plain, mark, ".")
            valid = _matches(column, _number_pattern(mark))
            if (invalid := _mask(pc.and_not(_matches(column, _NUMBER), valid))).any():
                raise _not_a_number(table, name, int(invalid.argmax()))
            cells[name] = pc.if_else(valid, plain, column)
    cells |= {k: pc.if_else(stored, column, cells[k]) for k, (stored, column) in exact.items()}
    return replace(table, columns={**table.columns, **cells}, decimal=decimal)


def _infer_decimal(table: Table, cells: dict[str, pa.Array], usual: str | None) -> str | None:
    first: dict[str, str] = {}  # for each reading, the first cell that allows only that one
    for name, column in cells.items():
        if "." in first and not pc.any(pc.match_substring(column, ",")).as_py():
            continue
        point, comma = (_mask(_matches(column, _number_pattern(mark))) for mark in ".,")
        # Where commas part the cells, 1.234 is what it seems to be.
        doubt = _mask(_matches(column, "[.,]" if table.semicolons else ","))
        kinds = {".": point & ~comma, ",": comma & ~point, "?": point & comma & doubt}
        for kind, found in kinds.items():
            if kind not in first and found.any():
                row = int(found.argmax())
                first[kind] = f"{table.where(row)} has {column[row].as_py()!r} in {name!r}"
    if "." in first and "," in first:
        raise UsageError(f"The decimal mark is not the same: {first['.']}, and {first[',']}.")
    if set(first) == {"?"} and usual is None:
        raise UsageError(
            f"{first['?']}, whose mark could be for decimals or for thousands. Say what the "
            "decimal mark is with --decimal=point or --decimal=comma."
        )
    return "comma" if "," in first else "point" if "." in first else usual


def _number_pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_thousands_mark(mark)}{_SPACERS}]\d{{3}})+"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _thousands_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _parse(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in a column, NaN elsewhere, and where a cell is neither a number nor missing."""
    column = _arrow(table, name)
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        invalid = np.zeros(len(column), bool)
    else:
        cells = text(table, name)
        valid = pc.ascii_is_decimal(cells)  # several times faster than the pattern
        if not pc.all(valid).as_py():
            valid = _matches(cells, _NUMBER)
        invalid = ~_mask(valid)
        if invalid.any():
            invalid &= ~_mask(_is_in(cells, MISSING_NUMBER))
            if (truth := _mask(_is_in(cells, ("true", "false")))).any() and (
                truth == invalid
            ).all():
                cells = pc.replace_substring(pc.utf8_lower(cells), "true", "1")
                cells = pc.replace_substring(cells, "false", "0")
                valid, invalid = _matches(cells, _NUMBER), invalid & ~truth
        column = pc.if_else(valid, cells, None)
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (huge := np.abs(values) > np.finfo(np.float32).max).any():
        raise UsageError(
            f"{table.where(int(huge.argmax()))}: {name!r} is infinite, or too large for float32."
        )
    return values, invalid


def _not_a_number(table: Table, name: str, row: int, remedy: str = _NOT_A_NUMBER) -> UsageError:
    return UsageError(
        f"{table.where(row)}: {text(table, name)[row].as_py()[:80]!r} in {name!r} is not a plain "
        f"number. {remedy}"
    )


def _arrow(table: Table, name: str) -> pa.Array:
    column = table.columns[name]
    if not is_scalar(column):
        raise UsageError(f"The column {name!r} of {table.origin} must have one value in each row.")
    if isinstance(column, np.ndarray):
        with reading(f"the column {name!r} of {table.origin}", UnicodeError, pa.ArrowException):
            column = pa.array(column)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _is_in(cells: pa.Array, words: Sequence[str]) -> pa.Array:
    return pc.is_in(pc.utf8_lower(cells), pa.array(words, pa.large_string()))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)
