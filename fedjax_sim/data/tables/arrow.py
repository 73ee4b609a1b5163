"""Parquet and Arrow files, with the image columns and class names that Hugging Face writes."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.features import column_key
from fedjax_sim.data.files import check_size, reading, suffix
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.tables.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
HUGGING_FACE_FILES = ("dataset_dict.json", "dataset_info.json", "state.json")  # of save_to_disk


def read_table(file: Path, dropped: Collection[str] = (), scalars_only: bool = False) -> Table:
    """Reads the file's columns. None is converted if `scalars_only`, nor are those `dropped`."""
    skipped = {column_key(name) for name in dropped}
    with reading(file, pa.ArrowException, ValueError, AttributeError, TypeError):
        arrow = _read_arrow(file) if suffix(file) in ARROW_SUFFIXES else _read_parquet(file)
        arrow.validate(full=True)  # computing on a damaged array can crash the process
        described = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = {
            name: tuple(map(str, feature["names"]))
            for name, feature in described.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and "names" in feature
        }
    if len(set(arrow.column_names)) < arrow.num_columns:
        raise UsageError(f"{file} has two columns of one name.")
    columns = {
        name: column
        if scalars_only or column_key(name) in skipped
        else _convert(column, name, file)
        for name, column in zip(arrow.column_names, arrow.columns, strict=True)
        if not name.startswith("__index_level_")  # pandas' row numbers
    }
    return Table(str(file), columns, class_names=class_names)


def _read_parquet(file: Path) -> pa.Table:
    with pq.ParquetFile(file) as opened:
        groups = map(opened.metadata.row_group, range(opened.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        check_size(
            file, sum(max(chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        )
        return opened.read()


def _read_arrow(file: Path) -> pa.Table:
    """Hugging Face writes Arrow's streams, and pandas and Polars its files, under one suffix."""
    check_size(file, file.stat().st_size)
    content = file.read_bytes()
    open_as = pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream
    return open_as(content).read_all()


def _convert(column: pa.ChunkedArray, name: str, file: Path) -> Any:
    if pa.types.is_nested(storage := getattr(column.type, "storage_type", column.type)):
        column = column.cast(storage)  # Hugging Face's arrays have a type of their own
    kind = column.type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        encoded = pc.struct_field(column, "bytes")
        if encoded.null_count:
            row = pc.index(encoded.is_null(), True).as_py()
            raise UsageError(f"{file}, row {row + 1}: {name!r} holds no image, or only its path.")
        if len(encoded) and bytes(encoded[0].as_py()[8:12]) == b"WAVE":
            raise UsageError(f"{file}: {name!r} holds recordings. Name it in --audio_column.")
        return Images.like_first(encoded.to_numpy(), str(file))
    if not pa.types.is_nested(kind):
        return column
    values, shape = column, [len(column)]
    while hasattr(values.type, "value_type") and pa.types.is_nested(values.type):
        lengths = pc.list_value_length(values).fill_null(-1).to_numpy()
        if (invalid := (lengths != lengths[:1]) | (lengths < 0)).any():
            row = int(invalid.argmax()) * len(column) // len(lengths)
            raise UsageError(
                f"{file}, row {row + 1}: {name!r} is missing or differs in length from the first "
                "row's. Pad it, or leave it out with --drop_columns."
            )
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = pc.list_flatten(values)
    if pa.types.is_nested(values.type):
        raise UsageError(f"{file}: {name!r} holds records. Leave it out with --drop_columns.")
    return np.asarray(values.to_numpy()).reshape(shape)
