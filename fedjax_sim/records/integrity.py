"""Keeps a run folder's checksums.json true while the run writes, and checks files against it.

The file never lists anything that a kill could leave different: it is removed before a listed
file is replaced, and of rounds.csv, which only grows, it covers the rows so far.
"""

import logging
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from fedjax_sim.core import checksums
from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import files

_ROUND = "[0-9]" * 9
CLIENT_TABLES = f"{files.CLIENTS}/rounds-{_ROUND}-{_ROUND}.parquet"  # and no copy of one
# What a resumed run builds on, and what a run writes anew whenever it ends.
HISTORY = (files.ROUNDS, CLIENT_TABLES, files.INITIAL_PARAMS, files.PREPROCESSING)
RESULTS = (files.SUMMARY, files.PARAMS, f"{files.CLIENT_PARAMS}/[!.]*")


class Listing:
    """The writing process's side of checksums.json."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[str, checksums.Checksum] = {}

    def withdraw(self) -> None:
        """Must come before a listed file is replaced or removed."""
        (self._folder / checksums.FILE).unlink(missing_ok=True)
        self._known = {}

    def publish(self) -> None:
        """Lists the files as they are. It reads only what is new, so later damage still shows."""
        folder, known = self._folder, self._known
        results = RESULTS if (folder / files.SUMMARY).exists() else ()
        for pattern in (files.CONFIG, *HISTORY, *results):
            for path in folder.glob(pattern):
                name = path.relative_to(folder).as_posix()
                if name not in known or name == files.ROUNDS:
                    known[name] = checksums.of_file(path, known.get(name))
        with files.replacing(folder / checksums.FILE) as draft:
            checksums.write(draft, known)


def damage(folder: Path, patterns: Iterable[str]) -> str | None:
    """A sentence about the first file that matches a pattern and has changed, if there is one."""
    listed = checksums.read(folder)
    for name in (name for pattern in patterns for name in listed if fnmatch(name, pattern)):
        grows = name == files.ROUNDS and files.SUMMARY not in listed
        found = checksums.damage(folder / name, listed[name], may_grow=grows)
        # A run that is going may have replaced the file, after it withdrew the checksums.
        if found and checksums.read(folder).get(name) == listed[name]:
            return found
    return None


def check(folder: Path, patterns: Iterable[str], advice: str | None = None) -> None:
    """Refuses a run folder in which a file that matches a pattern has changed."""
    if found := damage(folder, patterns):
        usual = f"Put the original back, or delete {folder / checksums.FILE} to go on without it."
        raise UsageError(f"{found} {advice or usual}")


def warn_if_changed(path: Path) -> None:
    """For a file that still reads, and that its owner may have edited on purpose."""
    if found := damage(path.parent, [path.name]):
        warn(f"{found} The folder is read as it is now.")


@cache
def warn(message: str) -> None:
    """Says something about a folder once, however often the folder is opened."""
    logging.getLogger(__name__).warning(message)
