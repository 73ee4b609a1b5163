"""Unpacks zip and tar archives into the cache. Refuses links, and paths that leave the folder."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from fedjax_sim.core import checksums
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import cache
from fedjax_sim.data.files import entries, reading

MAX_BYTES = 100 * 10**9
MAX_FILES = 2_000_000
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DESCRIPTIONS = ("readme", "licen")


def unpacked(path: Path) -> Path:
    """Returns a cache folder with the contents of the archive `path`, or `path` if it is none.

    A folder that holds nothing but one archive and its description stands for that archive.
    """
    if path.is_dir():
        found = [one for one in entries(path) if not one.name.lower().startswith(_DESCRIPTIONS)]
        return unpacked(found[0]) if len(found) == 1 and is_archive(found[0]) else path
    if not is_archive(path):
        return path
    key = cache.key(cache.UNPACKED, path.name[:80], [path])
    if cache.use(key):
        try:
            checksums.check(key.folder)
            return key.folder / path.name
        except UsageError:
            cache.discard(key.folder)
    try:
        with cache.adding(key) as draft:
            (draft / path.name).mkdir()
            _unpack(path, draft / path.name)
            checksums.write_for_all(draft)
    except UsageError:
        if not cache.use(key):  # else another process has just unpacked it
            raise
    return key.folder / path.name


def is_archive(path: Path) -> bool:
    """Whether `path` is named like a zip or tar archive."""
    return path.name.lower().endswith(_SUFFIXES) and not path.is_dir()


def _unpack(archive: Path, folder: Path) -> None:
    total = 0
    with reading(archive, tarfile.TarError, RuntimeError, NotImplementedError):
        for count, (name, size, source) in enumerate(_members(archive), 1):
            inside = PureWindowsPath(name)  # it knows both kinds of slash, and drives
            if inside.anchor or ".." in inside.parts:
                raise UsageError(f"{archive} would write {name!r}, outside its own folder.")
            total += size
            if total > MAX_BYTES or count > MAX_FILES:
                raise UsageError(
                    f"{archive} is past the limit of {MAX_BYTES:,} bytes or {MAX_FILES:,} files."
                )
            target = folder.joinpath(*inside.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                shutil.copyfileobj(source, file)


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as source:
                        yield entry.filename, entry.file_size, source
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.isfile() and (content := tarred.extractfile(member)):
                yield member.name, member.size, content
            elif not member.isdir():
                raise UsageError(f"{archive} holds {member.name!r}, which is not a plain file.")
