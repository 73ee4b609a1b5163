"""Reads inputs without labels from files, for a model that was trained on arrays or pictures."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import Source, suffix, walk
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.readers import leaf_json
from fedjax_sim.data.tables import arrow, cells, hdf5, images, npz, opening
from fedjax_sim.data.tables.rows import Expected

_ARRAY_SUFFIXES = (*npz.SUFFIXES, *hdf5.SUFFIXES, *arrow.PARQUET_SUFFIXES, *arrow.ARROW_SUFFIXES)


def read_inputs(paths: Any, shape: tuple[int, ...], fitted: Preprocessing) -> np.ndarray:
    """The inputs in a file, a folder or a list of those, in order. `shape` is one input's."""
    files = _files(paths)
    pieces = [_read(file, shape, fitted) for file in files]
    for file, piece in zip(files, pieces, strict=True):
        if (piece.shape[1:], piece.dtype == np.uint8) != (
            pieces[0].shape[1:],
            pieces[0].dtype == np.uint8,
        ):
            raise UsageError(f"The inputs in {file} and {files[0]} differ in shape or type.")
    return np.concatenate(pieces)


def processed_pictures(paths: Any, fitted: Preprocessing, batch_size: int) -> Iterator[np.ndarray]:
    """Those inputs as a checkpoint takes them, in batches. The pictures may be of any size."""
    assert fitted.resizing is not None and fitted.scale is not None
    channels, resized = len(fitted.scale), replace(fitted, resizing=None)

    def each() -> Iterator[np.ndarray]:
        for file in _files(paths):
            if suffix(file) in images.SUFFIXES:
                columns = [images.Images.like_first(np.array([file]), str(file))]
            else:
                columns = _columns(file)
            for x in columns:
                how = fitted
                if isinstance(x, images.Images) and fitted.image_size:
                    x = x.resized(*fitted.image_size)
                elif isinstance(x, images.Images) and fitted.stored_resized and fitted.resizing:
                    x, how = x.processed(fitted.resizing, channels), resized
                if x.dtype != np.uint8:
                    raise UsageError(f"The model takes pictures in bytes, and {file} has others.")
                yield from (how.apply(x[row : row + 1])[0] for row in range(len(x)))

    pictures = each()
    while batch := list(itertools.islice(pictures, batch_size)):
        yield np.stack(batch)


def _files(paths: Any) -> list[Path]:
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        files += walk(path) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{paths} has no files.")
    return files


def _read(file: Path, shape: tuple[int, ...], fitted: Preprocessing) -> np.ndarray:
    if suffix(file) in images.SUFFIXES:
        if len(shape) != 3 or shape[2] not in (1, 3):
            raise UsageError(f"{file} is a picture, and the model takes rows of shape {shape}.")
        size = (shape[0], shape[1], shape[2])
        return images.Images(np.array([file]), size, str(file), fitted.image_size is not None)[:]
    if suffix(file) in leaf_json.SUFFIXES:
        pool = leaf_json.read([Source(file, None)], _unlabelled)
        in_order_of_users = np.argsort(pool.clients.codes if pool.clients else [], kind="stable")
        return pool.fields["x"][in_order_of_users]
    pieces = []
    for x in _columns(file):
        if isinstance(x, images.Images) and fitted.image_size:
            x = x.resized(*fitted.image_size)
        pieces.append(np.asarray(x[:]))
    return np.concatenate(pieces)


def _columns(file: Path) -> list[Any]:
    """The inputs of each table in a file of arrays."""
    if suffix(file) not in _ARRAY_SUFFIXES:
        raise UsageError(
            f"The model was trained on arrays, and {file} is no picture, .npz, Parquet, Arrow, "
            "HDF5 or LEAF's JSON."
        )
    columns = []
    for table in opening.read_tables(file, Expected(["x"])):
        arrays = [name for name, column in table.columns.items() if not cells.is_scalar(column)]
        name = table.require("x", "image", "pixels", *arrays[: len(arrays) == 1])
        columns.append(table.columns[name])
    return columns


def _unlabelled(batch: leaf_json.Batch) -> Pool:
    """The labels may be anything, such as null."""
    blank = {client: {"x": own["x"], "y": [0] * len(own["x"])} for client, own in batch.items()}
    return leaf_json.numeric(blank, allow_missing=True)
