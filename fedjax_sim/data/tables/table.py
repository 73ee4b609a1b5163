"""Table: one file's named columns, whatever its format."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.features import column_key


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length.

    Attributes:
        origin: The file, for messages.
        columns: By name: an Arrow array, a NumPy array or `Images`.
        lines: Each row's line in a text file.
        clients: Each row's client, once that is known.
        class_names: The names that the file gives to the numbers in a column, by column.
        semicolons: Whether it is a text file as saved where the decimal mark is a comma.
        stored_as_numbers: By column, the cells of a sheet that were numbers and not text. Their
            decimal mark is a point, whatever that of the other cells is.
        sheet: The sheet's name, if the workbook has several that are read.
        decimal: "point" or "comma", once a setting or the numbers have shown the decimal mark.
        notes: What the user should be told about the reading.
    """

    origin: str
    columns: Mapping[str, Any]
    lines: np.ndarray | None = None
    clients: Categorical | None = None
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    semicolons: bool = False
    stored_as_numbers: Mapping[str, np.ndarray] = field(default_factory=dict)
    sheet: str | None = None
    decimal: str | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"The columns of {self.origin} differ in length: {lengths}.")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in self.columns:
            by_key.setdefault(column_key(name), []).append(name)
        return by_key

    def find(self, *names: str | None) -> str | None:
        """The table's spelling of the first of `names` that is a column, or None."""
        for name in filter(None, names):
            if name in self.columns:
                return name
            matches = self._by_key.get(column_key(name), [])
            if len(matches) > 1:
                raise UsageError(
                    f"In {self.origin}, {name!r} could be any of the columns {matches}."
                )
            if matches:
                return matches[0]
        return None

    def require(self, *names: str, flag: str | None = None) -> str:
        """Like `find`, for a column that must be there. `flag` is the setting that names it."""
        if (found := self.find(*names)) is not None:
            return found
        nearest = difflib.get_close_matches(names[0], self.columns, n=1)
        shown = ", ".join(name[:40] for name in list(self.columns)[:30])
        raise UsageError(
            f"{self.origin} has no column {names[0]!r}."
            + (f" Did you mean {nearest[0]!r}?" if nearest else "")
            + (f" Check --{flag}." if flag else "")
            + f" Its columns are: {shown}{', ...' if len(self.columns) > 30 else '.'}"
        )

    def where(self, row: int) -> str:
        """Describes a row for a message: the file, the line or row number, and the client."""
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        if self.clients is not None:
            place += f", client {self.clients.names[self.clients.codes[row]]!r}"
        return f"{self.origin}, {place}"
