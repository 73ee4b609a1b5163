"""checksums.json: the size and CRC-32 of a folder's files, by which damage to them is found."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fedjax_sim.core.errors import UsageError

FILE = "checksums.json"
_BLOCK_BYTES = 2**18


class Checksum(NamedTuple):
    size: int = 0
    crc32: int = 0


def of_file(path: Path, known: Checksum | None = None, most: float = math.inf) -> Checksum:
    """The checksum of a file's first `most` bytes. `known` is that of a part already read."""
    size, crc = known or Checksum()
    with path.open("rb", buffering=0) as file:
        file.seek(size)
        while block := file.read(int(min(_BLOCK_BYTES, most - size))):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Checksum(size, crc)


def write(path: Path, listed: Mapping[str, Checksum]) -> None:
    """Writes checksums by their files' relative paths, and flushes them to the disk."""
    lines = (f"{json.dumps(name)}: {list(one)}" for name, one in sorted(listed.items()))
    with path.open("w", encoding="ascii") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
        file.flush()
        os.fsync(file.fileno())


def write_for_all(folder: Path) -> None:
    """Gives a folder that will not change again the checksums of all its files."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    write(folder / FILE, {path.relative_to(folder).as_posix(): of_file(path) for path in paths})


def read(folder: Path) -> dict[str, Checksum]:
    """A folder's checksums by their files' relative paths. It may have none."""
    path = folder / FILE
    try:
        listed = {
            name: Checksum(*map(int, one)) for name, one in json.loads(path.read_bytes()).items()
        }
        if any({"", ".."} & set(name.split("/")) or "\0" in name for name in listed):
            raise ValueError("it names a file outside its folder")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is damaged. Delete it to go on without checks.") from error
    return listed


def damage(path: Path, expected: Checksum, *, may_grow: bool = False) -> str | None:
    """A sentence that says how a file differs from its checksum, if it does."""
    try:
        found = of_file(path, most=expected.size + (not may_grow))
    except (FileNotFoundError, NotADirectoryError):
        return f"{path} is missing."
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if found.size < expected.size:
        return f"{path} is no longer as it was written: it is shorter."
    return None if found == expected else f"{path} is no longer as it was written."


def check(folder: Path, names: Iterable[str] | None = None, advice: str = "") -> None:
    """Refuses a folder in which a listed file has changed: any, or one of those with `names`."""
    listed = read(folder)
    for name in listed if names is None else listed.keys() & names:
        if found := damage(folder / name, listed[name]):
            raise UsageError(f"{found} {advice}".strip())
