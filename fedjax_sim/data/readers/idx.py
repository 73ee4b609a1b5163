"""IDX, the format of MNIST and its relatives."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import check_size, open_bytes, reading
from fedjax_sim.data.parts import SERVER, TRAIN
from fedjax_sim.data.pool import Pool, join

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(file: Path) -> bool:
    """Whether the file is named like MNIST's, as in train-images-idx3-ubyte.gz."""
    return bool(re.search(r"idx\d-ubyte(\.gz)?$", file.name))


def read(files: list[Path]) -> Pool:
    """Pairs each file of images with its labels. Files named t10k or test are the server's."""
    # Downloaders leave each file both packed and unpacked.
    by_name = {file.name.removesuffix(".gz").replace(".idx", "-idx"): file for file in files}
    pools = []
    for name in sorted({name.replace("labels-idx1", "images-idx3") for name in by_name})[::-1]:
        wanted = name, name.replace("images-idx3", "labels-idx1")
        if missing := [file_name for file_name in wanted if file_name not in by_name]:
            raise UsageError(
                f"{missing[0]} is missing. --data must be a folder with both images and labels."
            )
        images, labels = (by_name[file_name] for file_name in wanted)
        x, y = _read_array(images), _read_array(labels)
        if len(x) != len(y):
            raise UsageError(f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
        part = SERVER if re.search("t10k|test", name) else TRAIN
        pools.append((images, Pool({"x": x, "y": y}).in_part(part)))
    return join(pools)


def _read_array(file: Path) -> np.ndarray:
    with reading(file, struct.error), open_bytes(file) as stream:
        zero, code, ndim = struct.unpack(">HBB", stream.read(4))
        if zero or code not in _TYPES or not ndim:
            raise UsageError(f"{file} is not an IDX file.")
        shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
        dtype = np.dtype(_TYPES[code])
        size = math.prod(shape) * dtype.itemsize
        check_size(file, size)
        body = bytearray()  # grown as it is read, since a damaged header can declare any size
        while len(body) <= size and (block := stream.read(2**24)):
            body += block
    if len(body) != size:
        problem = "is cut short" if len(body) < size else "goes on past its end"
        raise UsageError(f"{file} {problem}: its header declares an array of shape {shape}.")
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
