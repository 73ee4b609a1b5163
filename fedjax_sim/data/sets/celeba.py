"""CelebA: each celebrity is a client, and the label is one attribute, by default Smiling."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.archives import unpacked
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import locate, open_text, reading, suffix
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.readers import formats, leaf_json
from fedjax_sim.data.readers.roles import DefaultColumns
from fedjax_sim.data.tables import arrow, cells, csv
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.tables.rows import Expected
from fedjax_sim.data.tables.table import Table

IMAGE_SHAPE = (84, 84, 3)
# The authors publish text files, and Kaggle has them as CSV.
_IDENTITIES = "identity_CelebA.txt", "identity_CelebA.csv"
_ATTRIBUTES = "list_attr_celeba.txt", "list_attr_celeba.csv"
_PICTURE = "image_id"
_IMAGE_FOLDER = "img_align_celeba"
_PLACES = ("", "raw", "data/raw", "Anno", "Img")  # where LEAF and the authors keep those


def read(path: Path, config: DataConfig) -> Pool:
    """Reads the authors' files, LEAF's JSON beside their pictures, or Hugging Face's tables."""
    return _read(path, config).with_preprocessing(image_size=IMAGE_SHAPE[:2])


def _read(path: Path, config: DataConfig) -> Pool:
    # LEAF's own output wins over the raw files beside it, since it holds a sample and a split.
    sources = locate(
        path,
        lambda file: (
            suffix(file) in (".json", ".parquet", ".npz", ".arrow")
            and file.name not in arrow.HUGGING_FACE_FILES
        ),
    )
    if not sources:
        return _from_annotations(path, config)
    if suffix(sources[0].file) == ".json":
        formats.refuse_table_settings(config, path)
        return leaf_json.read(sources, lambda batch: _from_json(batch, sources[0].file))
    pool = formats.read_any(
        path, config, DefaultColumns(("client", "celeb_id"), ("y", "Smiling")), _resize
    )
    # Hugging Face's splits hold different celebrities, and LEAF splits each one's pictures.
    published = any("-of-" in file.name for file, _ in sources)
    return replace(pool, parts=None) if published else pool


def _resize(pool: Pool) -> Pool:
    x = pool.fields["x"]
    if isinstance(x, Images):
        # Decoded file by file, since the encoded pictures are three times as large.
        return pool.with_fields(x=replace(x, image_shape=IMAGE_SHAPE, resize=True)[:])
    if getattr(x, "shape", ())[1:] != IMAGE_SHAPE:
        raise UsageError(f"CelebA's inputs must be images, or arrays of shape {IMAGE_SHAPE}.")
    return pool


def _from_json(batch: leaf_json.Batch, file: Path) -> Pool:
    names = leaf_json.values(batch, "x")
    if not isinstance(names[0], str):  # an export, which holds the pixels as k/255
        pool = leaf_json.numeric(batch)
        pixels = np.rint(pool.fields["x"] * 255).astype(np.uint8)
        return pool.with_fields(x=pixels.reshape(len(names), *IMAGE_SHAPE))
    labels = np.array(leaf_json.values(batch, "y"), np.float32)
    pictures = _images(file.resolve().parent.parent, names)
    return Pool({"x": pictures, "y": labels}, leaf_json.owners(batch))


def _from_annotations(root: Path, config: DataConfig) -> Pool:
    formats.refuse_table_settings(config, root, "label_column", "sensitive_column", "group_column")
    identities = csv.read_table(
        _find(root, *_IDENTITIES), Expected([_PICTURE], [(_PICTURE, "identity")])
    )
    if len(identities.columns) != 2:
        raise UsageError(f"{identities.origin} must have two columns: a picture and its identity.")
    names, clients = (cells.text(identities, name).to_pylist() for name in identities.columns)
    _rows_by_name(identities, names)
    if "" in clients:
        raise UsageError(f"{identities.where(clients.index(''))}: the identity is missing.")
    table = _attributes(_find(root, *_ATTRIBUTES), names, clients)
    label = table.require(config.label_column or "Smiling", flag="label_column")
    fields = {"x": _images(root, names), "y": table.columns[label].astype(np.int32)}
    named = {"label_names": (f"not {label}", label)}
    for role in ("group", "sensitive"):
        if wanted := getattr(config, f"{role}_column"):
            name = table.require(wanted, flag=f"{role}_column")
            fields[role] = table.columns[name].astype(np.int32)
            named[f"{role}_names"] = f"not {name}", name
    return Pool(fields, Categorical.of(clients)).with_preprocessing(**named)


def _attributes(file: Path, names: list[str], clients: list[str]) -> Table:
    """The attributes of the named pictures, matched by name and not by the files' order."""
    table = csv.read_table(file, Expected([_PICTURE])) if suffix(file) == ".csv" else _as_text(file)
    picture = table.require(_PICTURE)
    row_of = _rows_by_name(table, cells.text(table, picture).to_pylist())
    for name, client in zip(names, clients, strict=True):
        if name not in row_of:
            raise UsageError(f"{file} has no values for {name} of client {client!r}.")
    if len(row_of) > len(names):
        raise UsageError(
            f"{file} has {len(row_of):,} pictures, and the file of identities only {len(names):,}. "
            "That may be cut short."
        )
    columns, rows = {}, np.array([row_of[name] for name in names], int)
    for name in (name for name in table.columns if name != picture):
        values = cells.numbers(table, name, "It must be 1 or -1.")
        if (wrong := np.abs(values) != 1).any():
            raise UsageError(f"{table.where(int(wrong.argmax()))}: {name!r} must be 1 or -1.")
        columns[name] = values[rows] == 1
    return Table(str(file), columns)


def _as_text(file: Path) -> Table:
    """The authors' layout: a count, the attributes' names, and then a line for each picture."""
    with reading(file, ValueError), open_text(file) as stream:
        stream.readline()
        header = [(name, "i1") for name in stream.readline().split()]
        with warnings.catch_warnings(action="ignore"):  # of a file without rows
            rows = np.loadtxt(stream, [(_PICTURE, "O"), *header], ndmin=1)
    return Table(str(file), {name: rows[name] for name in rows.dtype.names or ()})


def _rows_by_name(table: Table, names: list[str]) -> dict[str, int]:
    row_of: dict[str, int] = {}
    for row, name in enumerate(names):
        if row_of.setdefault(name, row) != row:
            raise UsageError(f"{table.where(row)}: the picture {name} is repeated.")
    return row_of


def _find(root: Path, *names: str) -> Path:
    for name in names:
        for place in _PLACES:
            if (root / place / name).exists():
                return root / place / name
    raise UsageError(
        f"{root} has no {names[0]}. CelebA needs {_IMAGE_FOLDER} (a folder or its zip), "
        f"{_IDENTITIES[0]} and {_ATTRIBUTES[0]}, either of which may be a .csv."
    )


def _images(root: Path, names: list[str]) -> Images:
    folder = unpacked(_find(root, _IMAGE_FOLDER, f"{_IMAGE_FOLDER}.zip"))
    if (folder / _IMAGE_FOLDER).is_dir():
        folder /= _IMAGE_FOLDER
    files = np.array([folder / os.path.basename(name) for name in names], object)
    return Images(files, IMAGE_SHAPE, str(folder), resize=True)
