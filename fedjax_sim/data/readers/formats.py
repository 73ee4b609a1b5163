"""Reads a source in any general format as a Pool."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import catalog
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import (
    TABLE_SETTINGS,
    DataConfig,
    NewDataConfig,
    parse_image_size,
    parse_names,
)
from fedjax_sim.data.files import PART_NAMES, Source, folder_part, stem, suffix
from fedjax_sim.data.parts import SERVER, TEST, TRAIN
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import class_folders, copies, idx, leaf_json, roles, spelling
from fedjax_sim.data.readers.discovery import FOLDER_FORMATS, SourceFiles, find
from fedjax_sim.data.tables import arrow, opening, recordings, workbook
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table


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
    found = find(path, config)
    if config.reads_raw_column and found.format == "json":
        found = replace(found, format="table")
    if config.reads_text and found.format not in ("table", "hdf5"):
        raise UsageError(f"A model of text needs a table or JSON lines, and {path} has none.")
    if found.format in ("idx", "json"):
        refuse_table_settings(config, path)
    has_workbook = any(suffix(file) in workbook.SUFFIXES for file, _ in found.sources)
    if config.sheets and not (has_workbook or isinstance(config, NewDataConfig)):
        raise UsageError(f"--sheets has no effect on {path}, which has no workbook.")
    if found.format == "idx":
        pool = adapt(idx.read([file for file, _ in found.sources]))
    elif found.format in FOLDER_FORMATS:
        if not isinstance(config, NewDataConfig):
            refuse_table_settings(config, path, "image_size")
        pool = adapt(_resized(class_folders.read(found.sources, path, found.format), config))
    elif found.format == "json":
        imputing = config.impute is not None
        pool = leaf_json.read(
            found.sources, lambda batch: adapt(leaf_json.numeric(batch, imputing))
        )
    else:
        pool = join(_table_pools(found, config, defaults, adapt))
        pool = spelling.check(pool, config, defaults)
    return pool.with_notes(*found.notes)


def refuse_table_settings(config: DataConfig, path: Path, *allowed: str) -> None:
    """Refuses settings about columns, except those `allowed`, for a source of fixed layout."""
    for name in TABLE_SETTINGS:
        if name not in allowed and getattr(config, name) is not None:
            raise UsageError(f"--{name} has no effect on {path}, whose columns are fixed.")


def tables_in(
    file: Path,
    config: DataConfig,
    wanted: Sequence[str],
    *,
    headerless: Sequence[str] = (),
    keep_spaces: bool = False,
) -> Iterator[Table]:
    """Reads `file` as one or more tables.

    Args:
        file: The file.
        config: The settings.
        wanted: Names that identify the header. The first is that of the client's column.
        headerless: The columns of a data set that is published without a header.
        keep_spaces: Whether the spaces that begin a cell are part of it.
    """
    given = parse_names(config.column_names)
    expected = Expected([*wanted, *given], [names for names in (given, headerless) if names])
    return opening.read_tables(
        file,
        expected,
        config.encoding,
        dropped=parse_names(config.drop_columns),
        scalars_only=config.reads_raw_column,
        sheets=() if isinstance(config, NewDataConfig) else parse_names(config.sheets),
        keep_spaces=keep_spaces,
    )


def _resized(pool: Pool, config: DataConfig) -> Pool:
    size, x = parse_image_size(config.image_size), pool.fields["x"]
    if size and isinstance(x, Images):
        return pool.with_fields(x=x.resized(*size)).with_preprocessing(image_size=size)
    if size and not isinstance(config, NewDataConfig):
        raise UsageError(f"--image_size scales picture files, and {config.data} has none.")
    return pool


def _table_pools(
    found: SourceFiles,
    config: DataConfig,
    defaults: roles.DefaultColumns,
    adapt: Callable[[Pool], Pool],
) -> Iterator[tuple[str, Pool]]:
    if found.format == "hdf5" or suffix(found.sources[0].file) in arrow.ARROW_SUFFIXES:
        defaults = replace(defaults, label=(*defaults.label, "label"))
    if config.audio_column:
        speakers = (*defaults.client, "speaker", "speaker_id")
        defaults = roles.DefaultColumns(speakers, (*defaults.label, "label"))
    client_names = defaults.overridden_by(config).client
    undropped = dict.fromkeys(parse_names(config.drop_columns))
    is_new = isinstance(config, NewDataConfig)
    by_file = _has_a_file_for_each_client(found.sources)
    files: dict[tuple[str, int | None], Path] = {}
    places: dict[tuple[str, int | None], str] = {}
    wanted = roles.header_names(config, defaults)
    rows: dict[int | None, Counter[Path]] = defaultdict(Counter)
    for table, file, part in _tables(found, config, wanted):
        rows[part][file] += len(table)
        undropped = {name: None for name in undropped if not table.find(name)}
        folder = found.folder_names.get(file)
        named = folder or (_client_of(file, part) if by_file else table.sheet)
        with recordings.suggesting_audio(table, config.audio_column):
            if table.clients is None and not table.find(*client_names) and part != SERVER:
                if named and (is_new or config.client_column is None):
                    if not folder and (other := files.setdefault((named, part), file)) != file:
                        raise UsageError(
                            f"Both {other} and {file} are client {named!r}. Rename one."
                        )
                    table = replace(table, clients=Categorical.runs([named], [len(table)]))
                elif not is_new and (config.client_column or not _can_do_without_clients(config)):
                    table.require(*client_names, flag="client_column, or choose a --partition")
            pool = _resized(roles.to_pool(table, config, defaults, file.parent), config)
        if folder and config.other_files != "read":
            place = f"the folder {folder}"
            _refuse_copies(pool, part, place, places, "--other_files=read, or give one folder")
        elif table.sheet and config.sheets is None:
            _refuse_copies(
                pool, part, table.origin, places, "--sheets with those that are to be read"
            )
        # TFF's CIFAR-100 reuses the ids of training clients for others in its test file.
        if part == TEST and (pool.clients is None or "coarse_label" in table.columns):
            pool = replace(pool, clients=None).in_part(SERVER)
        else:
            pool = pool.in_part(part)
        yield table.origin, adapt(pool) if len(pool) else pool
    for name in undropped:
        roles.named_column(table, name, "drop_columns", config)
    for own in rows.values() if config.data and config.other_files is None and not is_new else ():
        if copy := copies.find_copy(own, lambda file: tables_in(file, config, wanted)):
            raise UsageError(f"{copy} Remove the copy, or pass --other_files=read to read all.")


def _tables(
    found: SourceFiles, config: DataConfig, wanted: Sequence[str]
) -> Iterator[tuple[Table, Path, int | None]]:
    """Each table with its file and its split. Sheets named train and test are those splits."""
    for file, part in found.sources:
        tables = tables_in(file, config, wanted)
        if suffix(file) in workbook.SUFFIXES and part is None:
            sheets = list(tables)
            parts = [folder_part(table.sheet or "") for table in sheets]
            if TRAIN in parts and None not in parts:
                for index in sorted(range(len(sheets)), key=lambda index: parts[index] or 0):
                    yield replace(sheets[index], sheet=None), file, parts[index]
                continue
            tables = iter(sheets)
        yield from ((table, file, part) for table in tables)


def _refuse_copies(
    pool: Pool, part: int | None, place: str, places: dict[tuple[str, int | None], str], remedy: str
) -> None:
    """Refuses a client that is also in another folder or sheet, which may hold the same rows."""
    for client in pool.clients.names if pool.clients else ():
        if (other := places.setdefault((client, part), place)) != place:
            raise UsageError(
                f"Client {client!r} is in both {other} and {place}, so one may be a copy of the "
                f"other. Pass {remedy}."
            )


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
