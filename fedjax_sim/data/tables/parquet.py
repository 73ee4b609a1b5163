"""Parquet, with the image columns and class names that Hugging Face writes."""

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
from fedjax_sim.data.files import check_size, reading
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".parquet", ".pq")


def read_table(file: Path, dropped: Collection[str] = ()) -> Table:
    """Reads the file's columns. Those in `dropped` are not converted, so may be of any type."""
    skipped = {column_key(name) for name in dropped}
    with reading(file, pa.ArrowException, ValueError), pq.ParquetFile(file) as opened:
        groups = map(opened.metadata.row_group, range(opened.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        check_size(
            file, sum(max(chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        )
        arrow = opened.read()
        described = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    if len(set(arrow.column_names)) < arrow.num_columns:
        raise UsageError(f"{file} has two columns of one name.")
    columns = {
        name: column if column_key(name) in skipped else _convert(column, name, file)
        for name, column in zip(arrow.column_names, arrow.columns, strict=True)
        if not name.startswith("__index_level_")  # pandas' row numbers
    }
    class_names = {
        name: tuple(feature["names"])
        for name, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and "names" in feature
    }
    return Table(str(file), columns, class_names=class_names)


def _convert(column: pa.ChunkedArray, name: str, file: Path) -> Any:
    kind = column.type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        encoded = pc.struct_field(column, "bytes")
        if encoded.null_count:
            row = pc.index(encoded.is_null(), True).as_py()
            raise UsageError(f"{file}, row {row + 1}: {name!r} holds no image, or only its path.")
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
