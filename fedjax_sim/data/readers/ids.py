"""Recognizes the columns of a table that identify a person or a record."""

import re
from collections.abc import Sequence
from contextlib import suppress

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, NewDataConfig, parse_names
from fedjax_sim.data.tables import cells
from fedjax_sim.data.tables.table import Table

_PEOPLE = "patient|subject|participant|person|user|customer|member|student|employee|account"
_RECORDS = "record|case|sample|row|visit|encounter|session|device|passenger"
# A whole word "id" at either end, so that lipid and paid are none.
_ID_NAME = re.compile(
    rf"(.* )?(id|uid|uuid|guid|identifier|mrn)( (no|nr|number|\d+))?|id .+"
    rf"|({_PEOPLE}|{_RECORDS})id|({_PEOPLE}) ?(no|nr|nbr|num|number|key)"
)


def is_id_name(name: str) -> bool:
    """Whether a column's name says that its values are ids.

    >>> [is_id_name(name) for name in ("PatientID", "subject_no", "lipid")]
    [True, True, False]
    """
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return bool(_ID_NAME.fullmatch(" ".join(words)))


def id_columns(table: Table, config: DataConfig) -> list[str]:
    """The columns that `id_columns` lists, or by default those of a user's table named like ids."""
    if config.id_columns == "none" or config.dataset != "custom":
        return []
    if config.id_columns is None:
        names = [name for name in table.columns if is_id_name(name)]
    elif isinstance(config, NewDataConfig):
        names = [found for name in parse_names(config.id_columns) if (found := table.find(name))]
    else:
        names = [table.require(one, flag="id_columns") for one in parse_names(config.id_columns)]
    return [name for name in names if cells.is_scalar(table.columns[name])]


def read_ids(table: Table, names: Sequence[str]) -> dict[str, Categorical]:
    """The values of these columns. One that holds neither text nor numbers is left out."""
    ids = {}
    for name in names:
        with suppress(UsageError):
            ids[name] = cells.categories(table, name)
    return ids
