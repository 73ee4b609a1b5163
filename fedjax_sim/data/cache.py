"""The cache's copies of users' data: private, removed once superseded, and bounded in size.

An entry is a folder in `stores/` or `unpacked/`, named LABEL-STATE-VARIANT. STATE is a hash of the
names, sizes and times of its source files, and VARIANT of how it was made from them.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_sim.core import resources
from fedjax_sim.data.disk import KEY_LENGTH, cache_folder, key_of, remove_abandoned_drafts, staged

STORES, UNPACKED, DOWNLOADS, COMPILED = "stores", "unpacked", "downloads", "compiled"
VERIFIED = "verified"  # notes of when large stores were last found sound
_MOST_GIGABYTES = 20
_SOURCES = ".sources.json"  # in each entry; its time of change is that of the entry's last use
_REMOVED = ".removed-"
_MOST_HELD = 64  # each takes a file descriptor

_held: dict[Path, int] = {}  # the entries that this process uses, each with its lock


class Key(NamedTuple):
    """Where the copy of some files belongs."""

    folder: Path
    sources: list[str]


class Entry(NamedTuple):
    """A file or folder in the cache."""

    path: Path
    size: int
    last_used: float
    sources: list[str]


def key(kind: str, label: str, sources: Sequence[Path], *variant: Any) -> Key:
    """The key of a copy of `sources` as they are now. `variant` is as for `key_of`."""
    paths = [str(path.resolve()) for path in sources]
    name = f"{label}-{key_of(*sources)}-{key_of(*variant)}"
    return Key(cache_folder() / kind / name, paths)


def use(key: Key) -> bool:
    """Whether the cache has this entry. If so, no other process removes it while this one runs."""
    with suppress(OSError):  # there is no entry, or the file system has no locks
        _release(key.folder)
        _held[key.folder] = os.open(key.folder / _SOURCES, os.O_RDONLY)
        fcntl.lockf(_held[key.folder], fcntl.LOCK_SH)
    with suppress(OSError):  # a cache may be read-only
        os.utime(key.folder / _SOURCES)
    if len(_held) > _MOST_HELD:
        _release(next(iter(_held)))
    return os.path.isdir(key.folder)


@contextmanager
def adding(key: Key) -> Iterator[Path]:
    """Yields an empty folder to fill, which becomes an entry that only its owner can read."""
    most = most_bytes()
    with suppress(OSError):  # `staged` reports a cache that cannot be written to
        make_private_folder(key.folder.parent.name)
    with staged(key.folder) as draft:
        draft.mkdir()
        yield draft
        (draft / _SOURCES).write_text(json.dumps(key.sources), encoding="ascii")
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o700 if path.is_dir() else 0o600)
    use(key)
    _trim(key, most)


def make_private_folder(kind: str) -> None:
    """Makes a folder of the cache, or closes one that is open to others."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    (cache_folder() / kind).mkdir(mode=0o700, exist_ok=True)
    (cache_folder() / kind).chmod(0o700)


def most_bytes() -> float:
    """The bound on stores and unpacked archives together."""
    return 1e9 * (resources.from_environment("FEDJAX_SIM_CACHE_GB") or _MOST_GIGABYTES)


def entries(*kinds: str) -> list[Entry]:
    """What these folders of the cache hold, the least recently used first."""
    found = []
    for kind in kinds:
        # Nothing that a user has put beside the entries counts, so nothing of that is removed.
        pattern = "*-" + "[0-9a-f]" * KEY_LENGTH if kind in (STORES, UNPACKED) else "[!.]*"
        for path in (cache_folder() / kind).glob(pattern):
            if not path.name.startswith(_REMOVED):
                with suppress(OSError):  # another process has just removed it
                    found.append(measure(path))
    return sorted(found, key=lambda entry: entry.last_used)


def measure(path: Path) -> Entry:
    """The Entry of any file or folder."""
    size = sum(one.stat().st_size for one in (path, *path.rglob("*")) if one.is_file())
    # Closing a file drops the process's lock on it, so a held one is read by its descriptor.
    with suppress(OSError, ValueError):
        record = path / _SOURCES
        text = os.pread(_held[path], 2**16, 0) if path in _held else record.read_bytes()
        return Entry(path, size, record.stat().st_mtime, list(json.loads(text)))
    return Entry(path, size, path.stat().st_mtime, [])


def remove(path: Path) -> bool:
    """Removes an entry, unless another process uses it. Returns whether it is gone.

    On a network's file system, a process would crash if a store that it has mapped were removed.
    """
    _release(path)
    try:
        with open(path / _SOURCES, "r+b") as record:
            fcntl.lockf(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # it has no such file, or the file system has no locks
        pass
    return discard(path)


def discard(path: Path) -> bool:
    """Removes an entry whoever uses it, and so that no half of it stays under its name."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path.rename(path.with_name(_REMOVED + path.name)))
        else:
            path.unlink()
    return not path.exists()


def sweep_up(kind: str) -> None:
    """Removes what processes left behind that were killed while they added or removed an entry."""
    remove_abandoned_drafts(cache_folder() / kind)
    for path in (cache_folder() / kind).glob(f"{_REMOVED}*"):
        shutil.rmtree(path, ignore_errors=True)


def _trim(new: Key, most: float) -> None:
    """Removes the copies of files that have changed or gone, and then those unused for longest."""
    state, kept = new.folder.name.split("-")[-2], []
    for kind in (STORES, UNPACKED):
        sweep_up(kind)
    for entry in entries(STORES, UNPACKED):
        has_changed = entry.sources == new.sources and state not in entry.path.name
        is_orphan = not all(map(os.path.exists, entry.sources))
        if entry.path == new.folder or not ((has_changed or is_orphan) and remove(entry.path)):
            kept.append(entry)
    excess = sum(entry.size for entry in kept) - most
    for entry in kept:
        if excess > 0 and entry.path != new.folder and remove(entry.path):
            excess -= entry.size


def _release(folder: Path) -> None:
    if folder in _held:
        os.close(_held.pop(folder))
