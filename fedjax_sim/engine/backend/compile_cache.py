"""The files of JAX's persistent compilation cache, in the folder that this package chooses.

JAX's own file cache lists the whole folder at each write once it has a bound. It also writes in
place and never replaces an entry, so one that was cut short is warned about in every later run.
"""

import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from jax._src import compilation_cache

_MOST_BYTES = 2 * 10**9
_BYTES_BETWEEN_TRIMS = 5 * 10**7  # on average
_BLOCK_BYTES = 4096  # the least that a file takes


class CompiledPrograms:
    """JAX's `get` and `put`, with atomic writes and a checksum at the end of each file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this attribute

    def get(self, key: str) -> bytes | None:
        """The entry, or None if it is absent or damaged."""
        path = self._path / f"{key}-cache"
        try:
            content = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # the time of its last use
        value = content[:-4]
        return value if value and content[-4:] == zlib.crc32(value).to_bytes(4) else None

    def put(self, key: str, value: bytes) -> None:
        checksum = zlib.crc32(value)
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=self._path)
        with suppress(FileNotFoundError):  # the cache is being cleared
            with open(descriptor, "wb") as file:
                file.writelines((value, checksum.to_bytes(4)))
            os.replace(draft, self._path / f"{key}-cache")
        # The checksum serves as a random draw, so processes need no shared count of their bytes.
        if checksum % _BYTES_BETWEEN_TRIMS < max(len(value), _BLOCK_BYTES):
            self._trim()

    def _trim(self) -> None:
        """Removes the entries that were used longest ago, down to the bound."""
        found, total = [], 0
        for path in self._path.iterdir():
            with suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
        for _, size, path in sorted(found, reverse=True):
            total += size
            if total > _MOST_BYTES:
                with suppress(OSError):
                    path.unlink()


def serve(folder: Path) -> None:
    """Makes JAX use CompiledPrograms whenever its cache is this folder. It has no public way."""
    for_others = compilation_cache.get_file_cache

    def get_file_cache(path: str) -> Any:
        return (CompiledPrograms(folder), path) if path == str(folder) else for_others(path)

    compilation_cache.get_file_cache = get_file_cache
