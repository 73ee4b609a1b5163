"""A user's table of the clients' devices: a row for each client, and a number in each cell."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.readers import roles
from fedjax_sim.data.tables import cells, opening
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table

CLIENT, DROPOUT = "client", "dropout"
# The readers end some messages with flags that apply to the examples' table and not to this one.
_OTHER_FLAGS = r", list the column in --.*|, or name its encoding.*|\. Say what the decimal mark.*"
_OTHER_FLAGS += r"|, or name the columns with.*"


def read_devices(
    file: Path, speeds: Sequence[str], client_ids: np.ndarray, needed: np.ndarray
) -> dict[str, np.ndarray]:
    """Reads the columns `speeds`, and "dropout" if there is one, in the order of `client_ids`.

    Args:
        file: A table with a column "client".
        speeds: The names of the columns that must be there, with positive numbers.
        client_ids: The data's clients.
        needed: Whether each client must have a row. Any other client without a row gets NaN.
    """
    try:
        table = _table(file, speeds)
        names = {name: table.require(name) for name in speeds}
        if found := table.find(DROPOUT):
            names[DROPOUT] = found
        elif near := [name for name in table.columns if "drop" in name.casefold()]:
            raise UsageError(f"{file} has a column {near[0]!r}. Name it {DROPOUT!r}, or remove it.")
        table = cells.with_plain_numbers(table, list(names.values()), None)
        columns = {
            name: _column(table, spelled, name == DROPOUT) for name, spelled in names.items()
        }
    except UsageError as error:
        raise UsageError(re.sub(_OTHER_FLAGS, ".", str(error))) from None
    rows = _rows(table, client_ids, needed)
    return {name: np.append(column, np.nan)[rows] for name, column in columns.items()}


def _table(file: Path, speeds: Sequence[str]) -> Table:
    table = opening.read_table(file, Expected([CLIENT, *speeds]))
    return roles.with_clients(table, table.require(CLIENT))


def _column(table: Table, name: str, is_chance: bool) -> np.ndarray:
    values = cells.numbers(table, name)
    cells.require_values(table, name, values, "Fill it in.")
    if (wrong := (values < 0) | (values > 1) if is_chance else values <= 0).any():
        row, bounds = int(wrong.argmax()), "from 0 to 1" if is_chance else "above 0"
        raise UsageError(f"{table.where(row)}: {name!r} must be {bounds}, not {values[row]:g}.")
    return values


def _rows(table: Table, client_ids: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """Each client's row, or -1. Rows of unknown clients are allowed: the data may be a sample."""
    assert isinstance(table.clients, Categorical)
    row_of: dict[str, int] = {}
    for row, code in enumerate(table.clients.codes.tolist()):
        if row_of.setdefault(table.clients.names[code], row) != row:
            raise UsageError(f"{table.where(row)}: this client has a row already.")
    rows = np.array([row_of.get(str(name), -1) for name in client_ids.tolist()])
    if (missing := needed & (rows < 0)).any():
        raise UsageError(
            f"{table.origin} has no row for {missing.sum():,} of the clients that train, such as "
            f"{str(client_ids[missing.argmax()])!r}."
        )
    return rows
