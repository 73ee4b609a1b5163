"""Keeps the copies of one picture on one side of a split.

LEAF's FEMNIST holds each writer's first image twice, and collections of photographs have copies
too. A picture does not recur by chance, so a copy in training makes it no test. The rows of tables
and texts do recur, and a test without their common rows would be biased, so they are left alone.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.data.columns import Windows
from fedjax_sim.data.files import reading
from fedjax_sim.data.prepare.splits import LEFT_OUT, ranks
from fedjax_sim.data.preprocessing import Preprocessing

_MIN_SIDE = 8  # smaller grids, such as a game's positions, recur by chance
_MIN_FLAT_SIDE = 16  # a narrower matrix is more likely a table
_BLOCK_BYTES = 2**22


def find_originals(x: Any, rows: np.ndarray, fitted: Preprocessing) -> np.ndarray:
    """For each of these rows of the inputs `x`, the index in `rows` of its picture's first copy.

    A row that repeats no earlier picture, or is no picture, has its own index.
    """
    originals = np.arange(len(rows))
    if fitted.tokenizer or fitted.features or isinstance(x, Windows):
        return originals
    first: dict[bytes, int] = {}
    if hasattr(x, "sources"):  # image files, which need no decoding to be compared
        for index, source in enumerate(x.sources[rows]):
            originals[index] = first.setdefault(_digest(source), index)
    elif isinstance(x, np.ndarray) and _has_shape_of_pictures(x):
        _, group, sizes = np.unique(_checksums(x, rows), return_inverse=True, return_counts=True)
        for index in np.flatnonzero(sizes[group] > 1).tolist():
            picture = x[rows[index]]
            # Blank pictures, masks and one-hot codes recur by chance.
            if picture.min() != picture.max() and ((picture != 0) & (picture != 1)).any():
                originals[index] = first.setdefault(_digest(picture.tobytes()), index)
    return originals


def reunite(
    parts: np.ndarray, originals: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Mends a split by example: a picture's copies move to the earliest part that has one.

    For each, a random example without copies moves the other way within the stratum (the client,
    or the client and the class), so that the parts keep their sizes. Where there are too few such
    examples, the copies join the first of them instead, which keeps the sizes on average.
    """
    kept = np.flatnonzero(parts != LEFT_OUT)
    _, first, group, sizes = np.unique(
        originals[kept], return_index=True, return_inverse=True, return_counts=True
    )
    drawn = parts[kept]
    mended = _earliest(drawn, group)
    cells = strata[kept].astype(np.int64) * (int(parts.max()) + 1) + mended
    moved = np.flatnonzero(mended != drawn)
    single = np.flatnonzero((sizes[group] == 1) & np.isin(cells, cells[moved]))
    single = single[np.lexsort((rng.random(len(single)), cells[single]))]
    place = np.searchsorted(cells[single], cells[moved]) + ranks(cells[moved])
    lacks_partner = place >= np.searchsorted(cells[single], cells[moved], side="right")
    follows_first = np.isin(group, group[moved[lacks_partner]])
    swaps = ~follows_first[moved]
    mended[single[place[swaps]]] = drawn[moved[swaps]]
    result = parts.copy()
    result[kept] = np.where(follows_first, drawn[first][group], mended)
    return result


def leave_out(parts: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Mends a split in which no example may move: a picture stays only in its earliest part."""
    earliest = _earliest(np.where(parts == LEFT_OUT, parts.max(), parts), originals)
    return np.where(parts == earliest, parts, LEFT_OUT).astype(np.int8)


def _earliest(parts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each example, the earliest part that holds an example of its group."""
    earliest = np.full_like(parts, parts.max(initial=0))
    np.minimum.at(earliest, groups, parts)
    return earliest[groups]


def _has_shape_of_pictures(x: np.ndarray) -> bool:
    """Whether each row is a grid, or could be a flattened square of one or three channels."""
    if x.ndim != 2:
        return x.dtype.kind in "iuf" and sum(side >= _MIN_SIDE for side in x.shape[1:]) >= 2
    sides = (math.sqrt(x.shape[1] / channels) for channels in (1, 3))
    may_be_pixels = x.dtype == np.uint8 or x.dtype.kind == "f"  # other integers are token ids
    return may_be_pixels and any(side.is_integer() and side >= _MIN_FLAT_SIDE for side in sides)


def _checksums(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A number for each row that is equal for equal rows, and seldom for others."""
    size = x[0].nbytes
    width = math.gcd(size, 8)
    weights = np.random.default_rng(0).integers(2**63, size=size // width, dtype=np.uint64) * 2 + 1
    blocks = np.array_split(rows, 1 + len(rows) * size // _BLOCK_BYTES)
    words = (np.frombuffer(np.ascontiguousarray(x[block]), f"u{width}") for block in blocks)
    return np.concatenate([block.reshape(-1, len(weights)) @ weights for block in words])


def _digest(source: Path | bytes) -> bytes:
    if isinstance(source, Path):
        with reading(source):
            source = source.read_bytes()
    return hashlib.sha256(source).digest()
