"""Recognizes and parses columns of dates in ISO's form, the only one that is not ambiguous."""

import re
from datetime import UTC, datetime

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.features import column_key
from fedjax_sim.data.tables import cells
from fedjax_sim.data.tables.table import Table

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d([.,]\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?)?")
_SECONDS_A_DAY = 86_400
_DATE_NAME = re.compile(r"(.*_)?(date|datum|dob)(_.*)?|(?!.*per_day)(.*_)?day")
_SERIALS = 10_000, 60_000  # the days since 1900 that a spreadsheet stores, from 1927 to 2064


def holds_dates(table: Table, name: str) -> bool:
    """Whether the first value of a column that is not missing is a date, as 2024-01-31 is."""
    column = table.columns[name]
    if not cells.is_scalar(column) or not len(column):
        return False
    first = str(column[0]).strip()  # which settles most columns of a wide table at little cost
    if first.lower() in (*cells.MISSING_NUMBER, "nat"):
        first = next(iter(cells.categories(table, name, cells.MISSING_NUMBER).names), "")
    return bool(_ISO.fullmatch(first))


def refuse_serials(table: Table, name: str) -> None:
    """Refuses a column that is named as a date, and holds the numbers that spreadsheets store."""
    if not (_DATE_NAME.fullmatch(column_key(name)) and cells.is_scalar(table.columns[name])):
        return
    values = cells.categories(table, name, cells.MISSING_NUMBER).names
    are_serials = (
        re.fullmatch(r"\d{5}([.,]\d+)?", value) and _SERIALS[0] <= int(value[:5]) <= _SERIALS[1]
        for value in values
    )
    if values and all(are_serials):
        raise UsageError(
            f"The column {name!r} of {table.origin} has numbers such as {values[0]}, which may be "
            "a spreadsheet's dates. Save them as 2024-01-31, or else pass --literal_cells."
        )


def days(table: Table, name: str) -> np.ndarray:
    """A column as days since 1970, with NaN where missing. A time without a zone counts as UTC."""
    column = cells.categories(table, name, cells.MISSING_NUMBER)
    values = []
    for code, text in enumerate(column.names):
        try:
            moment = datetime.fromisoformat(text if _ISO.fullmatch(text) else "")
        except ValueError:
            raise UsageError(
                f"{table.where(int(np.argmax(column.codes == code)))}: {text[:80]!r} in {name!r} "
                "is not a date of the form 2024-01-31."
            ) from None
        values.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY)
    return np.array([*values, np.nan])[column.codes]
