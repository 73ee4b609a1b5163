"""The cache folder, cache keys that follow a source's files, and atomic writing."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError

MAX_FOLDER_DEPTH = 6
KEY_LENGTH = 24
_PARTIAL, _DRAFT, _LOCK = ".partial-", "draft", ".lock"


def cache_folder() -> Path:
    """FEDJAX_SIM_CACHE, or else the system's usual place for a user's caches."""
    if chosen := os.environ.get("FEDJAX_SIM_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs  # late, since `make check-gpu` must run without it

    return platformdirs.user_cache_path("fedjax_sim")


def download_folder(dataset: str, source: str | None = None) -> Path:
    """The folder in the cache that holds the downloaded files of `dataset`.

    A `source` that was asked for has its own, so that later runs do not get that copy unasked.
    """
    return cache_folder() / "downloads" / (f"{dataset}-{source}" if source else dataset)


def key_of(*parts: Any) -> str:
    """Hashes JSON values into a cache key. A Path counts as its files' names, sizes and times."""
    cache = cache_folder().resolve()
    states = [
        [str(part.resolve()), *_file_states(part.resolve(), cache)]
        if isinstance(part, Path)
        else part
        for part in parts
    ]
    return hashlib.sha256(json.dumps(states, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def _file_states(path: Path | os.DirEntry[str], cache: Path, depth: int = 0) -> Iterator[Any]:
    try:
        if not path.is_dir():
            # The change time catches an edit that keeps the size and restores the modified time.
            status = path.stat()
            yield os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif depth <= MAX_FOLDER_DEPTH and os.fspath(path) != str(cache):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if not entry.name.startswith((".", "__")):
                    yield from _file_states(entry, cache, depth + 1)
    except OSError as error:  # a reader that needs this file will say what is wrong with it
        yield os.fspath(path), error.errno


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, and renames it to `target` on success.

    Refuses a `target` that is a file, or a folder with more than hidden files such as .gitkeep.
    """
    target = target.expanduser()
    try:
        if target.exists() and (not target.is_dir() or any(target.glob("[!.]*"))):
            raise UsageError(f"{target} exists already. Remove it, or choose another place.")
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(target.parent)
        with _scratch(target.parent) as scratch:
            yield (draft := scratch / _DRAFT)
            if target.is_dir() and draft.is_dir() and os.listdir(target):
                if any(target.glob("[!.]*")):
                    raise FileExistsError(errno.EEXIST, "Another process has written it")
                for path in list(draft.iterdir()):
                    path.rename(target / path.name)
                return
            if target.is_dir():
                target.rmdir()
            draft.rename(target)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror or error}.") from error


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes what `staged` left in a folder when its process was killed."""
    for scratch in folder.glob(f"{_PARTIAL}*/"):
        with suppress(OSError):  # it is in use, or another user's
            if set(os.listdir(scratch)) <= {_DRAFT, _LOCK}:
                with open(scratch / _LOCK, "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(scratch)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder with a lock, which tells other processes that its owner is alive."""
    scratch = Path(tempfile.mkdtemp(prefix=".new-", dir=parent))
    try:
        with open(scratch / _LOCK, "ab") as lock:
            with suppress(OSError):  # where there are no locks, nobody takes it for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
            scratch = scratch.rename(parent / scratch.name.replace(".new-", _PARTIAL))
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
