"""Finds values of a table that are spelled differently, and may mean the same."""

from collections.abc import Callable
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, parse_names
from fedjax_sim.data.features import column_key, spelling_key, without_zero_decimals
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.readers.roles import DefaultColumns


def check(pool: Pool, config: DataConfig, defaults: DefaultColumns) -> Pool:
    """Refuses categories such as Male and male, and ids such as 1 and 1.0, in all files' pool."""
    declared = {column_key(name) for name in parse_names(config.categorical_columns)}
    columns = dict(getattr(pool.fields["x"], "columns", {}))
    columns[defaults.overridden_by(config).label[0]] = pool.fields["y"]
    for name, column in columns.items():
        if column_key(name) not in declared and (pair := _alike(column, spelling_key)):
            raise UsageError(
                f"The column {name!r} of {config.data} has both {pair}. Spell them alike, or list "
                "the column in --categorical_columns if they do differ."
            )
    others = {"client": pool.clients, **{k: pool.fields.get(k) for k in ("group", "sensitive")}}
    others[str(config.split_by)] = None if pool.keys_are_days else pool.split_keys
    for name, column in {**pool.ids, **others}.items():
        if not config.literal_cells and (pair := _alike(column, without_zero_decimals)):
            raise UsageError(
                f"{config.data} has both {pair} as values of {name!r}, which may be one id or two. "
                "Spell them alike, or pass --literal_cells if they do differ."
            )
    for name, column in others.items():
        if pair := _alike(column, spelling_key):
            pool = pool.with_notes(f"The {name} values {pair} look alike, and are kept apart.")
    return pool


def _alike(column: Any, key: Callable[[str], str]) -> str | None:
    seen: dict[str, str] = {}
    for value in column.names if isinstance(column, Categorical) else ():
        if (other := seen.setdefault(key(value), value)) != value:
            return f"{other!r} and {value!r}"
    return None
