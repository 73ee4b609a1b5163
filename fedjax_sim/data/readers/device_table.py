"""A user's tables about the clients' devices: their speeds, their times online and their links."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedjax_sim.core.availability import Availability
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.readers import roles
from fedjax_sim.data.tables import cells, opening
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table

CLIENT, DROPOUT = "client", "dropout"
_TIMES, _PERIOD, _ENDS = ("start", "end"), "period", ("source", "target")
_SHORTEST = 1e-3  # seconds online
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
    with _own_advice():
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
    rows = _rows(table, client_ids, needed)
    return {name: np.append(column, np.nan)[rows] for name, column in columns.items()}


def read_trace(file: Path, client_ids: np.ndarray, needed: np.ndarray) -> Availability:
    """Reads a row for each interval in which a client is online. The arguments are as above.

    A client's intervals repeat after its "period", or without that column after the latest end.
    """
    with _own_advice():
        table = _table(file, _TIMES)
        names = [*map(table.require, _TIMES), *filter(None, [table.find(_PERIOD)])]
        near = [name for name in table.columns if re.search("per.?od|cycle|finish", name, re.I)]
        if near and len(names) == len(_TIMES):
            raise UsageError(f"{file} has a column {near[0]!r}. Name it {_PERIOD!r}, or remove it.")
        table = cells.with_plain_numbers(table, names, None)
        starts, ends, *given = (_filled(table, name) for name in names)
    periods = given[0] if given else np.full(len(table), ends.max(initial=0) or 1.0)
    assert table.clients is not None
    firsts = np.unique(table.clients.codes, return_index=True, return_inverse=True)
    for wrong, rule in (
        (starts < 0, "start cannot be negative"),
        (ends < starts, "end cannot be before start"),
        ((starts < ends) & (ends < starts + _SHORTEST), "an interval must last a millisecond"),
        ((periods <= 0) | (periods < ends), "period must be above 0, and at least the end"),
        (periods != periods[firsts[1][firsts[2]]], "a client's rows must have the same period"),
    ):
        if wrong.any():
            raise UsageError(f"{table.where(int(wrong.argmax()))}: {rule}.")
    clients = _indices(table.clients, client_ids)
    known = (clients >= 0) & needed[clients]
    by_client = np.zeros(len(client_ids))
    by_client[clients[known]] = periods[known]
    advice = " Ids must read as in the data, and one that is never online needs an empty interval."
    _check_present(table, client_ids, needed & (by_client == 0), advice)
    if not (starts < ends)[known].any():
        raise UsageError(f"In {table.origin}, no client that trains is ever online.")
    return Availability.of(clients[known], starts[known], ends[known], by_client + ~needed)


def read_edges(file: Path, client_ids: np.ndarray) -> np.ndarray:
    """The clients in the columns "source" and "target" of each row, as indices [rows, 2]."""
    with _own_advice():
        table = opening.read_table(file, Expected(_ENDS, [_ENDS]))
        sides = [roles.with_clients(table, table.require(name)) for name in _ENDS]
    if weights := table.find("weight"):
        raise UsageError(
            f"{table.origin} has a column {weights!r}, and the weights are always Metropolis's. "
            "Remove it."
        )
    columns = []
    for side in sides:
        assert side.clients is not None
        columns.append(_indices(side.clients, client_ids))
        if (unknown := columns[-1] < 0).any():
            raise UsageError(
                f"{side.where(int(unknown.argmax()))}: the data has no such client. Its ids read "
                f"like {str(client_ids[0])!r}, and a header must name source and target."
            )
    return np.stack(columns, axis=1)


@contextmanager
def _own_advice() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(re.sub(_OTHER_FLAGS, ".", str(error))) from None


def _indices(clients: Categorical, client_ids: np.ndarray) -> np.ndarray:
    """Each row's index among the data's clients, or -1."""
    index_of = {str(name): index for index, name in enumerate(client_ids.tolist())}
    return np.array([index_of.get(name, -1) for name in clients.names], np.int64)[clients.codes]


def _filled(table: Table, name: str) -> np.ndarray:
    values = cells.numbers(table, name)
    cells.require_values(table, name, values, "Fill it in.")
    return values


def _table(file: Path, speeds: Sequence[str]) -> Table:
    table = opening.read_table(file, Expected([CLIENT, *speeds]))
    return roles.with_clients(table, table.require(CLIENT))


def _column(table: Table, name: str, is_chance: bool) -> np.ndarray:
    values = _filled(table, name)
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
    _check_present(table, client_ids, needed & (rows < 0))
    return rows


def _check_present(table: Table, ids: np.ndarray, missing: np.ndarray, advice: str = "") -> None:
    if missing.any():
        raise UsageError(
            f"{table.origin} has no row for {missing.sum():,} of the clients that train, such as "
            f"{str(ids[missing.argmax()])!r}.{advice}"
        )
