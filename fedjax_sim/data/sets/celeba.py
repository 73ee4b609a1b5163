"""CelebA: each celebrity is a client, and the label is one attribute, by default Smiling."""

import os
import sys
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
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.tables.table import Table

IMAGE_SHAPE = (84, 84, 3)
_IDENTITIES, _ATTRIBUTES = "identity_CelebA.txt", "list_attr_celeba.txt"
_IMAGE_FOLDER = "img_align_celeba"
_PLACES = ("", "raw", "data/raw", "Anno", "Img")  # where LEAF and the authors keep those


def read(path: Path, config: DataConfig) -> Pool:
    """Reads the authors' files, LEAF's JSON beside their pictures, or Hugging Face's Parquet."""
    # LEAF's own output wins over the raw files beside it, since it holds a sample and a split.
    sources = locate(path, lambda file: suffix(file) in (".json", ".parquet", ".npz"))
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
    identities = _find(root, _IDENTITIES)
    rows = _read_rows(identities, 0, 2)
    names, clients = list(rows), [cells[0] for cells in rows.values()]
    table = _read_attributes(_find(root, _ATTRIBUTES), names, clients)
    label = table.require(config.label_column or "Smiling", flag="label_column")
    fields = {"x": _images(root, names), "y": table.columns[label].astype(np.int32)}
    named = {"label_names": (f"not {label}", label)}
    for role in ("group", "sensitive"):
        if wanted := getattr(config, f"{role}_column"):
            name = table.require(wanted, flag=f"{role}_column")
            fields[role] = table.columns[name].astype(np.int32)
            named[f"{role}_names"] = f"not {name}", name
    return Pool(fields, Categorical.of(clients)).with_preprocessing(**named)


def _read_attributes(file: Path, names: list[str], clients: list[str]) -> Table:
    """The attributes of the named pictures, matched by name and not by the files' order."""
    with reading(file, UnicodeError), open_text(file) as stream:
        stream.readline()
        header = stream.readline().split()
    rows = _read_rows(file, 2, len(header) + 1)
    for name, client in zip(names, clients, strict=True):
        if name not in rows or not set(rows[name]) <= {"1", "-1"}:
            raise UsageError(f"{file} has no values of 1 and -1 for {name} of client {client!r}.")
    if len(rows) > len(names):
        raise UsageError(
            f"{file} has {len(rows):,} pictures, and {_IDENTITIES} only {len(names):,}. That may "
            "be cut short."
        )
    present = np.array([[cell == "1" for cell in rows[name]] for name in names], bool)
    return Table(str(file), dict(zip(header, present.reshape(-1, len(header)).T, strict=True)))


def _read_rows(file: Path, skip: int, width: int) -> dict[str, list[str]]:
    """The cells of each line after the first `skip`, by the picture's name that opens it."""
    rows: dict[str, list[str]] = {}
    with reading(file, UnicodeError), open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if number > skip and (cells := line.split()):
                if len(cells) != width or cells[0] in rows:
                    problem = (
                        f"expected {width} values" if len(cells) != width else "it is repeated"
                    )
                    raise UsageError(f"{file}, line {number}, picture {cells[0]}: {problem}.")
                rows[cells[0]] = [sys.intern(cell) for cell in cells[1:]]
    return rows


def _find(root: Path, *names: str) -> Path:
    for name in names:
        for place in _PLACES:
            if (root / place / name).exists():
                return root / place / name
    raise UsageError(
        f"{root} has no {names[0]}. CelebA needs {_IMAGE_FOLDER} (a folder or its zip), "
        f"{_IDENTITIES} and {_ATTRIBUTES}."
    )


def _images(root: Path, names: list[str]) -> Images:
    folder = unpacked(_find(root, _IMAGE_FOLDER, f"{_IMAGE_FOLDER}.zip"))
    if (folder / _IMAGE_FOLDER).is_dir():
        folder /= _IMAGE_FOLDER
    files = np.array([folder / os.path.basename(name) for name in names], object)
    return Images(files, IMAGE_SHAPE, str(folder), resize=True)
