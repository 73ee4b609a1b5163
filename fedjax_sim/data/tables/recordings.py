"""Reads a table's column of WAV files, and finds the recordings that a model is to predict on."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import wav
from fedjax_sim.data.files import suffix, walk
from fedjax_sim.data.tables import cells, opening
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table
from fedjax_sim.data.wav import Recordings

USUAL_NAMES = ("path", "file", "file_name", "filename", "audio")


def read_column(table: Table, name: str, folder: Path) -> Recordings:
    """A column of paths, which may be relative to `folder`, or of Hugging Face's audio."""
    column = table.columns[name]
    values: list[Any]
    if isinstance(column, pa.ChunkedArray) and pa.types.is_struct(column.type):
        values = [one and (one.get("bytes") or one.get("path")) for one in column.to_pylist()]
    elif isinstance(column, pa.ChunkedArray) and column.type in (pa.binary(), pa.large_binary()):
        values = column.to_pylist()
    elif cells.is_scalar(column):
        values = cells.text(table, name).to_pylist()
    else:
        raise UsageError(f"The column {name!r} of {table.origin} holds lists, and not WAV files.")
    sources = [
        value if isinstance(value, bytes) else _file(table, row, name, value, folder)
        for row, value in enumerate(values)
    ]
    names = [
        str(source) if isinstance(source, Path) else f"the recording in {table.where(row)}"
        for row, source in enumerate(sources)
    ]
    return Recordings(sources, names)


def _file(table: Table, row: int, name: str, path: Any, folder: Path) -> Path:
    if not path or not isinstance(path, str):
        raise UsageError(f"{table.where(row)}: {name!r} is empty. Fill it in, or remove the row.")
    # A table from Windows has backslashes.
    if not os.path.isfile(file := folder / os.path.expanduser(path.replace("\\", "/"))):
        raise UsageError(
            f"{table.where(row)}: there is no file {path[:200]!r}. A path in {name!r} must be "
            f"absolute, or relative to {folder.absolute()}."
        )
    return file


@contextmanager
def suggesting_audio(table: Table, audio_column: str | None) -> Iterator[None]:
    """Adds the missing setting to a refusal of a table that lists WAV files."""
    try:
        yield
    except UsageError as error:
        for name, column in () if audio_column or not len(table) else table.columns.items():
            is_listed = isinstance(column, pa.Array | pa.ChunkedArray) and cells.is_scalar(column)
            if is_listed and str(column[0]).strip().lower().endswith(".wav"):
                hint = (
                    f"To train on the files that it lists, give --audio_column={shlex.quote(name)}."
                )
                raise UsageError(f"{error} {hint}") from error
        raise


def read_recordings(
    sources: Sequence[Any],
    column: str | None,
    encoding: str | None,
    layouts: Sequence[Sequence[str]] | None,
) -> Recordings:
    """The recordings in WAV files, folders, tables' files, data frames or `{column: paths}`.

    Args:
        sources: Any of those.
        column: The column of recordings in training, if that read a table.
        encoding: That of the training files.
        layouts: The columns that a file without a header may have.
    """
    names, found = (column,) if column else USUAL_NAMES, []
    for source in sources:
        if isinstance(source, Mapping):
            source = {key: _plain(values) for key, values in source.items()}
        if not isinstance(source, str | os.PathLike):
            table = opening.from_columns(source)
            found.append(read_column(table, table.require(*names), Path()))
        elif (path := Path(source).expanduser()).is_dir():
            if not (files := [file for file in walk(path) if suffix(file) in wav.SUFFIXES]):
                raise UsageError(f"{path} has no WAV files.")
            found.append(Recordings.of_files(files))
        elif suffix(path) in (*wav.SUFFIXES, ""):
            found.append(Recordings.of_files([path]))
        else:
            expected = Expected(names, layouts or ())
            tables = opening.read_tables(path, expected, encoding, scalars_only=True)
            found += [read_column(one, one.require(*names), path.parent) for one in tables]
    if sources and not any(found):
        raise UsageError("There is no row in the table of recordings.")
    return Recordings.concatenate(found)


def _plain(values: Any) -> Any:
    """Arrow takes no Path."""
    if not isinstance(values, list | tuple):
        return values
    return [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
