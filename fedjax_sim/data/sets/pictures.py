"""FEMNIST, MNIST, Fashion-MNIST and CIFAR: small pictures of one fixed shape."""

import math
import string
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.readers.formats import read_any

_GREY = (28, 28, 1)
_CHARACTERS = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def read_femnist(path: Path, config: DataConfig) -> Pool:
    return _named(_shaped(read_any(path, config), _GREY, config), _CHARACTERS)


def read_mnist(path: Path, config: DataConfig) -> Pool:
    return _named(_shaped(read_any(path, config), _GREY, config), tuple(string.digits))


def read_fashion_mnist(path: Path, config: DataConfig) -> Pool:
    return _named(_shaped(read_any(path, config), _GREY, config), tuple(_CLOTHES.split(",")))


def _shaped(pool: Pool, shape: tuple[int, ...], config: DataConfig) -> Pool:
    x = pool.fields["x"]
    if not isinstance(x, np.ndarray) or math.prod(x.shape[1:]) != math.prod(shape):
        raise UsageError(f"--dataset={config.dataset} needs images of shape {shape}.")
    return pool.with_fields(x=x.reshape(-1, *shape))


def _named(pool: Pool, names: tuple[str, ...]) -> Pool:
    return replace(pool, preprocessing=replace(pool.preprocessing, label_names=names))
