"""FEMNIST, MNIST, Fashion-MNIST and CIFAR: small images of one fixed shape."""

import re
import string
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.features import FeatureColumns
from fedjax_sim.data.files import locate, reading
from fedjax_sim.data.parts import SERVER, TRAIN
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import formats
from fedjax_sim.data.readers.roles import DefaultColumns

_GREY, _COLOUR = (28, 28, 1), (32, 32, 3)
_CHARACTERS = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_LABELLED = DefaultColumns(label=("y", "label", "fine_label"))


def read_femnist(path: Path, config: DataConfig) -> Pool:
    """Reads any general format. Ink is stored as 0 on 255, as in LEAF, TFF and Hugging Face."""
    defaults = DefaultColumns(("client", "writer_id"), ("y", "character", "label"))
    pool = _read(path, config, defaults, _GREY, _CHARACTERS)
    x = pool.fields["x"]
    if len(x) and x.dtype == np.uint8 and x[:: 1 + len(x) // 100].mean() < 128:
        pool = pool.with_fields(x=255 - x[:])
        return pool.with_notes(
            "These images had a black background, and were inverted to FEMNIST's."
        )
    return pool


def read_mnist(path: Path, config: DataConfig) -> Pool:
    """Reads IDX files, or any other general format."""
    return _read(path, config, _LABELLED, _GREY, tuple(string.digits))


def read_fashion_mnist(path: Path, config: DataConfig) -> Pool:
    """Reads IDX files, or any other general format."""
    return _read(path, config, _LABELLED, _GREY, tuple(_CLOTHES.split(",")))


def read_cifar(path: Path, config: DataConfig) -> Pool:
    """Reads the binary version, or any general format."""
    fine = config.dataset == "cifar100"
    pattern = r"(train|test)" if fine else r"(data_batch_\d|test_batch)"
    sources = locate(path, lambda file: bool(re.fullmatch(pattern + r"(\.bin)?", file.name)))
    files = sorted((file for file, _ in sources if file.suffix), key=lambda f: "test" in f.name)
    if sources and not files:
        raise UsageError(
            f"{path} is CIFAR's Python version: pickles, which can run code and are never opened. "
            "Give its binary version, or leave --data out to download that."
        )
    if not files:
        pool = _read(path, config, _LABELLED, _COLOUR, None)
    else:
        formats.refuse_table_settings(config, path)
        pool = join((file, _read_cifar_file(file, label_bytes=1 + fine)) for file in files)
        names_file = files[0].with_name("fine_label_names.txt" if fine else "batches.meta.txt")
        if names_file.exists():
            with reading(names_file, UnicodeError):
                names = tuple(names_file.read_text(encoding="utf-8").split())
            pool = pool.with_preprocessing(label_names=names)
    return replace(pool, num_classes=None if config.label_column else 100 if fine else 10)


def _read_cifar_file(file: Path, label_bytes: int) -> Pool:
    """Each record is its labels, the finest last, and then a red, a green and a blue plane."""
    with reading(file):
        raw = np.fromfile(file, np.uint8)
    width = label_bytes + 3 * 32 * 32
    if not len(raw) or len(raw) % width:
        raise UsageError(f"{file} is cut short: it is not made of records of {width} bytes.")
    records = raw.reshape(-1, width)
    x = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    pool = Pool({"x": np.ascontiguousarray(x), "y": records[:, label_bytes - 1]})
    return pool.in_part(SERVER if "test" in file.name else TRAIN)


def _read(
    path: Path,
    config: DataConfig,
    defaults: DefaultColumns,
    shape: tuple[int, int, int],
    names: tuple[str, ...] | None,
) -> Pool:
    pool = formats.read_any(path, config, defaults, partial(_as_images, shape=shape, path=path))
    standard = config.label_column is None or config.label_column in defaults.label
    return pool.with_preprocessing(label_names=names) if names and standard else pool


def _as_images(pool: Pool, shape: tuple[int, int, int], path: Path) -> Pool:
    x = pool.fields["x"]
    if isinstance(x, FeatureColumns):
        numbers = [column for column in x.columns.values() if not isinstance(column, Categorical)]
        x = np.stack(numbers, axis=1) if numbers else np.empty((len(pool), 0))
    flat = (shape[0] * shape[1] * shape[2],)
    if x.shape[1:] == (shape[2], *shape[:2]):
        x, pool = np.moveaxis(x, 1, -1), pool.with_preprocessing(channels_first=True)
    if x.shape[1:] not in (shape, *((shape[:2], flat) if shape == _GREY else ())):
        raise UsageError(
            f"{path} has inputs of shape {x.shape[1:]}, and this data set's are {shape}. For "
            "other data use --dataset=custom."
        )
    if not isinstance(x, np.ndarray):
        return pool
    return pool.with_fields(x=_as_bytes(x).reshape(-1, *shape))


def _as_bytes(x: np.ndarray) -> np.ndarray:
    """Pixels from 0 to 1 or 0 to 255 as uint8. Others, such as FedProx's MNIST, stay floats."""
    if x.dtype == np.uint8:
        return x
    low, high = x.min(), x.max()
    if low >= 0 and high <= 1:
        return np.rint(x * np.float32(255)).astype(np.uint8)
    if low >= 0 and high <= 255 and (x == np.rint(x)).all():
        return x.astype(np.uint8)
    return x.astype(np.float32)
