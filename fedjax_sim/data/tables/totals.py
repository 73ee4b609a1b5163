"""Refuses the rows of totals that spreadsheets have below their data."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.tables import cells
from fedjax_sim.data.tables.table import Table

_WORDS = "total[es]?|sum|summe|gesamt|totaal|average|mean|avg|mittelwert"
_LABEL = rf"(?i)^(.*\s)?(sub-?)?({_WORDS})(\s.*|:)?$"
_LAST_ROWS = 3  # there may be a sum, a mean and a count


def refuse_totals(
    table: Table,
    client: str | None,
    categories: Collection[str],
    remedy: str,
    prose: Collection[str | None] = (),
) -> None:
    """Refuses a text file or sheet with a row that is labelled as a total.

    The label is looked for in the first column and in the `client` column. It is none if it is
    among `categories`, or if several rows have it, as they would a category named "total".
    Nor is it looked for in the columns of `prose`, where any word may stand.
    """
    if table.lines is None:
        return
    for name in dict.fromkeys(filter(None, [next(iter(table.columns), None), client])):
        if name in prose:
            continue
        column = cells.text(table, name)
        distinct = column.unique()
        for label in distinct.filter(pc.match_substring_regex(distinct, _LABEL)).to_pylist():
            rows = np.flatnonzero(pc.equal(column, label).to_numpy(zero_copy_only=False))
            if label not in categories and _is_total(label, rows, len(table), distinct):
                raise UsageError(
                    f"{table.where(int(rows[0]))}: this looks like a row of totals, as {name!r} is "
                    f"{label[:80]!r}. {remedy}"
                )


def _is_total(label: str, rows: np.ndarray, count: int, distinct: pa.Array) -> bool:
    if re.fullmatch(r"(?i)(sub-?|grand )totals?:?", label):
        return True
    rest = re.sub(rf"(?i)\b({_WORDS})\b:?", "", label).strip()
    if rest:  # as in Excel's subtotals, "North Total"
        return len(rows) == 1 and pc.index(distinct, rest).as_py() >= 0
    return len(rows) == 1 and rows[0] >= max(2, count - _LAST_ROWS)
