"""Finding and opening the files of a source."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.disk import MAX_FOLDER_DEPTH, cache_folder
from fedjax_sim.data.parts import SERVER, TEST, TRAIN, VAL

MAX_BYTES = 32 * 10**9  # of the arrays in one file
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE: tuple[type[Exception], ...] = (
    *(OSError, EOFError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)
PART_NAMES = {
    **dict.fromkeys(("train", "training", "mytrain"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "heldout"), VAL),
    **dict.fromkeys(("test", "testing", "mytest"), TEST),
    "servertest": SERVER,
}
# The folders that LEAF's scripts fill before they split, latest stage first.
LEAF_FOLDERS = ("rem_user_data", "sampled_data", "all_data", "data")
# One of these marks a run, a sweep or a store, which users often keep beside their data.
_OUTPUT_MARKS = {"preprocessing.json", "sweep.json", "store.json"}


class SeveralFoldersError(UsageError):
    """A folder has data in several subfolders, and none of its own."""


class Source(NamedTuple):
    file: Path
    part: int | None  # the split that the file's or its folder's name gives


def suffix(file: Path) -> str:
    """The suffix that names the format: ".csv" for both a.CSV and a.csv.gz."""
    plain = Path(file.stem) if file.suffix.lower() in _DECOMPRESSORS else file
    return plain.suffix.lower()


def stem(file: Path) -> str:
    """The file's name without the suffixes of its format and its compression."""
    return Path(file.stem).stem if file.suffix.lower() in _DECOMPRESSORS else file.stem


def folder_part(name: str) -> int | None:
    """The split that a folder's or a sheet's name is that of, if any."""
    return PART_NAMES.get(name.lower().replace("_", ""))


def name_part(file: Path) -> int | None:
    """The one split that a word in the file's name tells, as in a_test.h5, if any."""
    name = stem(file).lower().replace("held_out", "heldout").replace("server_test", "servertest")
    parts = {PART_NAMES[word] for word in re.split("[^a-z]+", name) if word in PART_NAMES}
    return parts.pop() if len(parts) == 1 else None


def entries(folder: Path) -> list[Path]:
    """Lists `folder` in natural order (2 before 10), without hidden and temporary files."""

    def natural_order(path: Path) -> list[Any]:
        pieces = re.split(r"([0-9]+)", path.name)
        return [(int(piece), piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    with reading(folder):
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__"))]
    return sorted(found, key=natural_order)


def walk(root: Path) -> list[Path]:
    """Every file below `root`, without hidden files and without this program's own output."""
    cache = cache_folder().resolve()

    def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        real, found = folder.resolve(), entries(folder)
        is_output = real == cache or any(entry.name in _OUTPUT_MARKS for entry in found)
        if real in above or (above and is_output):
            return
        if len(above) > MAX_FOLDER_DEPTH:
            yield folder  # stands for its files, so that it is named among what was not read
            return
        for entry in found:
            yield from visit(entry, (*above, real)) if entry.is_dir() else (entry,)

    return list(visit(root, ()))


def locate(path: Path, wanted: Callable[[Path], bool], depth: int = 0) -> list[Source]:
    """Finds the files at `path` that `wanted` accepts, training files first.

    The search stops at the first of these places that has any: the subfolders train, val and
    test; `path` itself; LEAF's folders; the only subfolder with such files.
    """
    if not path.is_dir():
        return [Source(path, None)] if wanted(path) else []
    folders = [entry for entry in entries(path) if entry.is_dir()]
    split = [
        Source(file, part)
        for folder in folders
        if (part := folder_part(folder.name)) is not None
        for file in _files(folder, wanted)
    ]
    if not any(part == TRAIN for _, part in split):
        split = _split_by_name(_files(path, wanted))
    if len({part for _, part in split}) == 1:
        return [Source(file, None) for file, _ in split]
    if split or depth == MAX_FOLDER_DEPTH:
        return sorted(split, key=lambda source: source.part or 0)
    for name in LEAF_FOLDERS:
        if (path / name).is_dir() and (found := locate(path / name, wanted, depth + 1)):
            return found
    inner = {folder: found for folder in folders if (found := locate(folder, wanted, depth + 1))}
    if len(inner) > 1:
        names = ", ".join(folder.name for folder in list(inner)[:5])
        raise SeveralFoldersError(
            f"{path} has data in several folders ({names}). Give one with --data."
        )
    return next(iter(inner.values()), [])


def _files(folder: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    files = [entry for entry in entries(folder) if not entry.is_dir() and wanted(entry)]
    # A file that was unpacked beside its compressed copy must not count twice.
    plain = set(files)
    return [f for f in files if f.suffix not in _DECOMPRESSORS or f.with_suffix("") not in plain]


def _split_by_name(files: Sequence[Path]) -> list[Source]:
    """Takes each file's split from a name such as a_test.h5, if several splits occur."""
    parts = [name_part(file) for file in files]
    if TRAIN not in parts or len(set(parts) - {None}) < 2:
        return [Source(file, None) for file in files]
    if None in parts:
        raise UsageError(
            f"{files[parts.index(None)]} lies beside files named train and test, and its name "
            "tells no split. Move it away, or name it train, val or test."
        )
    return [Source(file, part) for file, part in zip(files, parts, strict=True)]


@contextmanager
def reading(file: Path | str, *format_errors: type[Exception]) -> Iterator[None]:
    """Turns I/O errors, and a format library's `format_errors`, into a UsageError naming `file`."""
    damage = _DAMAGE + format_errors
    try:
        yield
    except UsageError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
    except damage as e:
        cause = str(e).strip().splitlines()[0][:300] if str(e).strip() else type(e).__name__
        raise UsageError(f"Cannot read {file}, which may be cut short or damaged: {cause}") from e


def check_size(what: Path | str, declared_bytes: int) -> None:
    """Refuses the file `what` before it is read, if its header declares over MAX_BYTES."""
    if declared_bytes > MAX_BYTES:
        raise UsageError(f"{what} holds {declared_bytes:,} bytes, past the limit of {MAX_BYTES:,}.")


def open_bytes(file: Path) -> IO[bytes]:
    """Opens `file` for reading, and decompresses it if it ends in .gz, .bz2 or .xz."""
    return _DECOMPRESSORS.get(file.suffix.lower(), open)(file, "rb")


def open_text(file: Path, encoding: str = "utf-8-sig") -> IO[str]:
    """Like `open_bytes`, but decodes the content as text."""
    return io.TextIOWrapper(open_bytes(file), encoding)


def read_json_object(file: Path) -> dict[str, Any]:
    """Reads a small file of settings, such as a checkpoint's config.json."""
    with reading(file, ValueError, RecursionError), open_text(file) as stream:
        if not isinstance(content := json.load(stream), dict):
            raise ValueError("it holds no JSON object")
    return content
