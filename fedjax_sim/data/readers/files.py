"""Finding and opening the files of a source."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.pool import TEST, TRAIN, VAL

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PARTS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}


def suffix(file: Path) -> str:
    """The suffix that tells the format: ".csv" for both a.CSV and a.csv.gz."""
    plain = Path(file.stem) if file.suffix.lower() in _DECOMPRESSORS else file
    return plain.suffix.lower()


def stem(file: Path) -> str:
    """The name without its format and compression."""
    return Path(file.stem).stem if file.suffix.lower() in _DECOMPRESSORS else file.stem


def files_in(path: Path, recursive: bool = False) -> list[Path]:
    """`path` itself, or the files in it in natural order, less those that systems leave behind."""
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in (path.rglob("*") if recursive else path.iterdir())
        if not any(
            part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(path).parts
        )
        and not file.is_dir()
    ]
    return sorted(found, key=_natural_order)


def _natural_order(file: Path) -> list[Any]:
    pieces = re.split(r"([0-9]+)", str(file))
    return [(int(piece), piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def part_of(name: str) -> int | None:
    """The split that a folder's or a file's name tells, as in "val" or "train-00001"."""
    words = re.split(r"[^a-z]+", name.lower().replace("held_out", "val"))
    parts = {_PARTS[word] for word in words if word in _PARTS}
    return parts.pop() if len(parts) == 1 else None


def parts_by_name(files: Sequence[Path]) -> list[int | None]:
    """The split of each file, if their names tell several, and otherwise None for each."""
    parts = [part_of(stem(file)) for file in files]
    if TRAIN not in parts or len(set(parts) - {None}) < 2:
        return [None] * len(files)
    if None in parts:
        raise UsageError(
            f"{files[parts.index(None)]} lies beside files named train and test, and its name "
            "tells no split. Move it away, or name it train, val or test."
        )
    return parts


@contextmanager
def reading(file: Path, *format_errors: type[Exception]) -> Iterator[None]:
    """Reports a damaged or unreadable file by name, given the errors of its format's library."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, *format_errors) as e:
        cause = str(e).strip().splitlines()[0][:300] if str(e).strip() else type(e).__name__
        raise UsageError(f"Cannot read {file}, which may be cut short or damaged: {cause}") from e


def open_bytes(file: Path) -> IO[bytes]:
    return _DECOMPRESSORS.get(file.suffix.lower(), open)(file, "rb")
