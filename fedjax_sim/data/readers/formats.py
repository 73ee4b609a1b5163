"""Recognizes a source's format by its files' names, and calls that format's reader."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import catalog
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import TABLE_SETTINGS, DataConfig, NewDataConfig, parse_names
from fedjax_sim.data.files import PART_NAMES, Source, entries, locate, stem, suffix
from fedjax_sim.data.parts import SERVER, TEST
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import idx, leaf_json, roles
from fedjax_sim.data.tables import csv, hdf5, npz, parquet
from fedjax_sim.data.tables.table import Table

_TABLES = (*csv.SUFFIXES, *parquet.SUFFIXES, *npz.SUFFIXES)
_FORMATS: dict[str, Callable[[Path], bool]] = {
    "idx": idx.is_idx,
    "hdf5": lambda file: suffix(file) in hdf5.SUFFIXES,
    "table": lambda file: suffix(file) in _TABLES,
    "json": lambda file: suffix(file) in leaf_json.SUFFIXES,
}
_ADVICE = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV."),
    **dict.fromkeys((".pkl", ".pck", ".pickle", ".pt"), "Pickles are never opened: save .npz."),
}


@dataclass(frozen=True)
class SourceFiles:
    """The files of a source, their format, and a note on neighbouring files of other formats."""

    format: str
    sources: list[Source]
    notes: tuple[str, ...] = ()


def find(path: Path, **own_formats: Callable[[Path], bool]) -> SourceFiles:
    """Finds the source's files at `path`, in a data set's `own_formats` or else a general one."""
    formats = {**own_formats, **_FORMATS}
    sources = locate(path, lambda file: any(is_one(file) for is_one in formats.values()))
    for name, is_one in formats.items():
        if chosen := [source for source in sources if is_one(source.file)]:
            return SourceFiles(name, chosen, _unread(chosen) if path.is_dir() else ())
    if not path.is_dir() and suffix(path) in (".txt", ".data", ".dat", ""):
        return SourceFiles("table", [Source(path, None)])
    files = entries(path) if path.is_dir() else [path]
    advice = next((_ADVICE[suffix(file)] for file in files if suffix(file) in _ADVICE), "")
    raise UsageError(
        f"Found no data at {path}. The formats are CSV, Parquet, .npz, LEAF's JSON, TFF's HDF5 and "
        f"IDX. {advice}".strip()
    )


def _unread(chosen: Sequence[Source]) -> tuple[str, ...]:
    read = {(file.parent, stem(file), suffix(file)) for file, _ in chosen}
    unread = [
        file.name
        for folder in dict.fromkeys(file.parent for file, _ in chosen)
        for file in entries(folder)
        if (folder, stem(file), suffix(file)) not in read
        and (suffix(file) in _ADVICE or any(is_one(file) for is_one in _FORMATS.values()))
    ]
    return (f"Not read, being of another format: {', '.join(unread[:10])}.",) if unread else ()


def read_any(
    path: Path,
    config: DataConfig,
    defaults: roles.DefaultColumns = roles.DefaultColumns(),  # noqa: B008 (it is frozen)
    adapt: Callable[[Pool], Pool] = lambda pool: pool,
) -> Pool:
    """Reads numeric examples in any general format.

    Args:
        path: A file or a folder.
        config: The settings, such as the names of columns.
        defaults: The names of the client and label columns where `config` gives none.
        adapt: Is applied to each piece as it is read, for example to turn floats into bytes.
    """
    found = find(path)
    if found.format in ("idx", "json"):
        refuse_table_settings(config, path)
    if found.format == "idx":
        pool = adapt(idx.read([file for file, _ in found.sources]))
    elif found.format == "json":
        imputing = config.impute is not None
        pool = leaf_json.read(
            found.sources, lambda batch: adapt(leaf_json.numeric(batch, imputing))
        )
    else:
        pool = roles.check_spelling(
            join(_table_pools(found, config, defaults, adapt)), config, defaults
        )
    return pool.with_notes(*found.notes)


def refuse_table_settings(config: DataConfig, path: Path, *allowed: str) -> None:
    """Refuses settings about columns, except those `allowed`, for a source of fixed layout."""
    for name in TABLE_SETTINGS:
        if name not in allowed and getattr(config, name) is not None:
            raise UsageError(f"--{name} has no effect on {path}, whose columns are fixed.")


def tables_in(
    file: Path, config: DataConfig, wanted: Sequence[str], **options: Any
) -> Iterator[Table]:
    """Reads `file` as one or more tables. `wanted` and `options` go to `csv.read_table`."""
    if suffix(file) in hdf5.SUFFIXES:
        yield from hdf5.read_tables(file)
    elif suffix(file) in parquet.SUFFIXES:
        yield parquet.read_table(file, parse_names(config.drop_columns))
    elif suffix(file) in npz.SUFFIXES:
        yield npz.read_table(file)
    else:
        yield csv.read_table(file, wanted, config.encoding, **options)


def _table_pools(
    found: SourceFiles,
    config: DataConfig,
    defaults: roles.DefaultColumns,
    adapt: Callable[[Pool], Pool],
) -> Iterator[tuple[Path, Pool]]:
    if found.format == "hdf5":
        defaults = replace(defaults, label=(*defaults.label, "label"))
    client_names = defaults.overridden_by(config).client
    undropped = dict.fromkeys(parse_names(config.drop_columns))
    is_new = isinstance(config, NewDataConfig)
    by_file = _has_a_file_for_each_client(found.sources)
    files_of_clients: dict[tuple[str, int | None], Path] = {}
    for file, part in found.sources:
        for table in tables_in(file, config, roles.header_names(config, defaults)):
            undropped = {name: None for name in undropped if not table.find(name)}
            if table.clients is None and not table.find(*client_names) and part != SERVER:
                if by_file and (is_new or config.client_column is None):
                    client = _client_of(file, part)
                    if (other := files_of_clients.setdefault((client, part), file)) != file:
                        raise UsageError(f"Both {other} and {file} are client {client!r}.")
                    if not len(table):
                        raise UsageError(f"{file}: client {client!r} has no examples.")
                    table = replace(table, clients=Categorical.runs([client], [len(table)]))
                elif not is_new and (config.client_column or not _can_do_without_clients(config)):
                    table.require(*client_names, flag="client_column, or choose a --partition")
            pool = roles.to_pool(table, config, defaults)
            # TFF's CIFAR-100 reuses the ids of training clients for others in its test file.
            if part == TEST and (pool.clients is None or "coarse_label" in table.columns):
                pool = replace(pool, clients=None).in_part(SERVER)
            else:
                pool = pool.in_part(part)
            yield file, adapt(pool) if len(pool) else pool
    for name in undropped:
        roles.named_column(table, name, "drop_columns", config)


def _client_of(file: Path, part: int | None) -> str:
    """The file's name without the word for its split: a_train and a_test are both client a."""
    words = "|".join(word for word, named in PART_NAMES.items() if named == part)
    plain = re.sub(rf"(?i)[-_. ]*(?<![a-z])({words})(?![a-z])", "", stem(file)).strip("-_. ")
    return plain if words and plain else stem(file)


def _has_a_file_for_each_client(sources: Sequence[Source]) -> bool:
    """Whether files without a client column are clients, and not splits or shards of one table."""
    names = [stem(file) for file, part in sources if not part]
    return len(names) > 1 and not any(re.search(r"\d-of-\d|^part-\d", name) for name in names)


def _can_do_without_clients(config: DataConfig) -> bool:
    return config.partition is not None or catalog.lookup(config.dataset).pooled
