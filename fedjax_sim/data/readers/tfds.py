"""Any data set of tensorflow-datasets, read without TensorFlow."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, parse_names
from fedjax_sim.data.files import PART_NAMES, reading
from fedjax_sim.data.parts import SERVER, TEST, TRAIN
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import roles
from fedjax_sim.data.tables.table import Table


def read(path: Path | None, config: DataConfig) -> Pool:
    """Reads from TFDS's data folder or one prepared version at `path`, or TFDS's default."""
    name = config.dataset.removeprefix("tfds:")
    try:
        builder = _prepared(name, path)
        parts = {split: PART_NAMES.get(split) for split in builder.info.splits}
        if TRAIN not in parts.values():
            if len(parts) > 1:
                raise UsageError(f"{config.dataset} has no train split, only {', '.join(parts)}.")
            parts = dict.fromkeys(parts, TRAIN)
        used = sorted((part, split) for split, part in parts.items() if part is not None)
        pools = ((split, _read_split(builder, split, part, config)) for part, split in used)
        pool = join(pools)
    except ImportError as error:
        package = "TensorFlow" if "tensorflow" in str(error).lower() else "another package"
        raise UsageError(
            f"tensorflow-datasets needs {package} to prepare or decode {name}, and it is not "
            f"installed ({str(error).splitlines()[-1]}). Install it, or prepare the set elsewhere "
            "and give its folder with --data."
        ) from error
    unused = [split for split, part in parts.items() if part is None]
    return pool.with_notes(f"Splits not used: {', '.join(unused)}.") if unused else pool


def _prepared(name: str, path: Path | None) -> Any:
    import tensorflow_datasets as tfds

    try:
        if path is not None and (path / "dataset_info.json").exists():
            return tfds.builder_from_directory(path)
        builder = tfds.builder(name, data_dir=path)
        if not builder.is_prepared():
            settings = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=settings, file_format="array_record")
    except ImportError:
        raise
    except tfds.core.registered.DatasetNotFoundError:
        raise UsageError(f"tensorflow-datasets has no data set {name!r}.") from None
    except Exception as error:  # each builder is a program of its own, and may raise anything
        raise UsageError(
            f"tensorflow-datasets could not prepare {name}: {str(error).strip()[:600]}\n"
            f"Offline, run `tfds build {name}` elsewhere and give its data folder with --data."
        ) from error
    return builder


def _read_split(builder: Any, split: str, part: int, config: DataConfig) -> Pool:
    origin = f"{config.dataset} ({split})"
    features, keys = builder.info.features, builder.info.supervised_keys
    if keys and all(isinstance(key, str) for key in keys):
        config = replace(config, columns=config.columns or keys[0])
    defaults = roles.DefaultColumns(
        label=(keys[1],) if keys and isinstance(keys[1], str) else ("label", "y")
    )
    # A table without rows, to find the features by name before any is decoded.
    schema = Table(origin, dict.fromkeys(features.keys(), ()))
    if config.client_column:
        roles.named_column(schema, config.client_column, "client_column", config)
    named = [*roles.header_names(config, defaults), config.group_column, config.sensitive_column]
    names = {schema.find(name) for name in (*named, config.split_by)}
    if not config.columns:
        names = {*schema.columns, None} - {schema.find(n) for n in parse_names(config.drop_columns)}
    rows: dict[str, list[Any]] = {name: [] for name in schema.columns if name in names}
    with reading(origin, ValueError, RuntimeError, struct.error):
        for example in _examples(builder, split):
            for name, values in rows.items():
                values.append(example[name])
    table = Table(
        origin,
        {name: _stack(values, name, origin) for name, values in rows.items()},
        class_names={k: tuple(features[k].names) for k in rows if hasattr(features[k], "names")},
    )
    pool = roles.to_pool(table, config, defaults)
    if part != TRAIN and isinstance(y := pool.fields["y"], np.ndarray) and (y == -1).all():
        withheld = Pool({"x": y[:0], "y": y[:0]}, pool.clients and Categorical.runs([], []))
        return withheld.with_notes(
            f"The split {split} is not used, because its labels are withheld."
        )
    return pool.in_part(SERVER if part == TEST else part)


def _examples(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    if getattr(builder.info.file_format, "value", "tfrecord") != "tfrecord":
        yield from builder.as_data_source(split)
        return
    # TFDS reads this format only through TensorFlow. Each record is its length, a checksum, an
    # example and another checksum.
    for file in builder.info.splits[split].filepaths:
        with open(file, "rb") as stream:
            while head := stream.read(12):
                (length,) = struct.unpack("<Q4x", head)
                if length >= 2**31 or len(record := stream.read(length + 4)) < length + 4:
                    raise UsageError(f"{file} is cut short or damaged.")
                yield builder.info.features.deserialize_example_np(record[:-4])


def _stack(values: list[Any], name: str, origin: str) -> np.ndarray:
    if values and isinstance(values[0], bytes):
        return np.array(values, object)
    if len({np.shape(value) for value in values}) > 1 or (values and isinstance(values[0], dict)):
        raise UsageError(
            f"The feature {name!r} of {origin} is nested or varies in shape. Choose features of a "
            "fixed shape with --columns and --label_column."
        )
    return np.array(values)
