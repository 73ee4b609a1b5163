"""Finds files that repeat others in a folder, whose rows would land on both sides of a split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pyarrow as pa

from fedjax_sim.data.files import open_bytes, reading
from fedjax_sim.data.tables.table import Table

_FEWEST_ROWS = 5  # smaller files may be equal by chance


def digest(file: Path) -> bytes:
    """A hash of a file's content, once it is decompressed."""
    with reading(file), open_bytes(file) as stream:
        return hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]


def find_copy(rows: Mapping[Path, int], read: Callable[[Path], Iterable[Table]]) -> str | None:
    """A sentence about a file that equals another, or that is all the others merged, if any.

    Args:
        rows: The number of rows in each file of one split.
        read: Gives a file's tables again.
    """
    filled, alike = [file for file in rows if rows[file]], defaultdict(list)
    for file in (file for file in filled if rows[file] >= _FEWEST_ROWS):
        alike[rows[file], file.stat().st_size].append(file)
    seen: dict[bytes, Path] = {}
    for file in (file for files in alike.values() if len(files) > 1 for file in files):
        if (first := seen.setdefault(digest(file), file)) != file:
            return f"{first} and {file} have the same content."
    largest = max(filled, key=rows.__getitem__, default=None)
    if largest is None or len(filled) < 3 or 2 * rows[largest] != sum(rows.values()):
        return None
    merged, others = _values(read(largest)), (t for f in filled if f != largest for t in read(f))
    if (own := _values(others)) and all(merged.get(name) == cells for name, cells in own.items()):
        return f"{largest} holds the rows of all the other files again."
    return None


def _values(tables: Iterable[Table]) -> dict[str, Counter[int]]:
    """For each column, how often each value occurs."""
    found: dict[str, Counter[int]] = defaultdict(Counter)
    for table in tables:
        for name, column in table.columns.items():
            is_cells = isinstance(column, pa.Array | pa.ChunkedArray)
            cells = (
                map(str, column.to_pylist()) if is_cells else (row.tobytes() for row in column[:])
            )
            found[name].update(map(hash, cells))
    return found
