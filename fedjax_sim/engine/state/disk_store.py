"""Clients' state in files, for populations whose state is larger than memory."""

import itertools
import os
import tempfile
import zlib
from collections.abc import Iterable
from functools import cached_property, reduce
from pathlib import Path

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.trees import Tree
from fedjax_sim.records import files

_CLIENTS_PER_FOLDER = 1000
_NO_CHECKSUM = -1


class DiskStore:
    """One file for each version of a client's state: its arrays' bytes, end to end.

    A file never changes, so a checkpoint need only name the versions that it consists of.

    Args:
        initial: The state of a client that has no file.
        num_clients: The size of the population.
        folder: Where rows are written, once there are any. By default a temporary folder, which
            goes when the store does.
    """

    def __init__(self, initial: Tree, num_clients: int, folder: Path | None = None) -> None:
        self._initial, self._structure = jax.tree.flatten(jax.device_get(initial))
        self._versions = np.zeros(num_clients, np.int64)  # the writes of each client so far
        self._checksums = np.full(num_clients, _NO_CHECKSUM, np.int64)
        self._given, self.count = folder, num_clients
        self._pinned_folder: Path | None = None  # holds the rows of the last `pin` or `adopt`
        self._unpinned: set[int] = set()  # the clients that have been written since then

    def read(self, clients: np.ndarray) -> Tree:
        leaves = [np.empty((len(clients), *leaf.shape), leaf.dtype) for leaf in self._initial]
        for slot, client in enumerate(clients.tolist()):
            if not self._versions[client]:
                for leaf, initial in zip(leaves, self._initial, strict=True):
                    leaf[slot] = initial
                continue
            # Mapped pages would count as the process's memory until the system wants them back.
            path, parts = self._path(client), [_bytes(leaf[slot, ...]) for leaf in leaves]
            try:
                with path.open("rb") as file:
                    whole = all(file.readinto(part) == len(part) for part in parts)
            except FileNotFoundError:
                whole = False
            if not whole:
                raise UsageError(f"A client's state is missing or cut short: {path}.")
            if self._checksums[client] not in (_NO_CHECKSUM, _crc32(parts)):
                raise UsageError(f"A client's state is no longer as it was written: {path}.")
        return jax.tree.unflatten(self._structure, leaves)

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        leaves = jax.device_get(jax.tree.leaves(rows))
        for slot in np.flatnonzero(keep).tolist():
            client = int(clients[slot])
            path = _row_path(self._folder, client, self._versions[client] + 1)
            parts = [_bytes(leaf[slot, ...]) for leaf in leaves]
            with files.writing(self._folder):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(parts)
                if client in self._unpinned:
                    self._path(client).unlink()
            self._versions[client] += 1
            self._checksums[client] = _crc32(parts)
            self._unpinned.add(client)

    def pin(self) -> np.ndarray:
        """Makes the current rows durable, and leaves their deletion to `delete_other_rows`.

        Returns:
            (client, version, CRC-32) for each client that has a row, [clients, 3].
        """
        paths = [self._path(client) for client in self._unpinned]
        for path in (*paths, *{folder for row in paths for folder in row.parents[:2]}):
            files.sync(path)
        self._pinned_folder, self._unpinned = self._folder, set()
        clients = np.flatnonzero(self._versions)
        return np.column_stack([clients, self._versions[clients], self._checksums[clients]])

    def adopt(self, folder: Path, pinned: np.ndarray) -> None:
        """Makes a new store go on from rows that `pin` has named, and that lie in `folder`."""
        self._pinned_folder = folder
        self._versions[pinned[:, 0]] = pinned[:, 1]
        if pinned.shape[1] > 2:  # a checkpoint of format 1 has no checksums
            self._checksums[pinned[:, 0]] = pinned[:, 2]
        size = sum(leaf.nbytes for leaf in self._initial)
        for path in map(self._path, pinned[:, 0].tolist()):
            if not path.is_file() or path.stat().st_size != size:
                raise UsageError(f"A client's state is missing or cut short: {path}.")

    def check(self) -> None:
        """Reads every row that has a checksum, and so refuses a damaged one."""
        for client in np.flatnonzero(self._checksums != _NO_CHECKSUM):
            self.read(np.array([client]))

    @cached_property
    def _folder(self) -> Path:
        if self._given is not None:
            return self._given
        self._temporary = tempfile.TemporaryDirectory(prefix="fedjax-sim-clients-")
        return Path(self._temporary.name)

    def _path(self, client: int) -> Path:
        folder = None if client in self._unpinned else self._pinned_folder
        return _row_path(folder or self._folder, client, self._versions[client])


def delete_other_rows(folder: Path, needed: Iterable[np.ndarray]) -> None:
    """Deletes each row in a store's folder that is in none of these results of `pin`."""
    pairs = itertools.chain.from_iterable(pinned[:, :2].tolist() for pinned in needed)
    names = set(itertools.starmap(_row_name, pairs))
    for group in folder.glob("[0-9]*/"):
        for name in os.listdir(group):
            if name.endswith(".bin") and name not in names:
                (group / name).unlink()


def _row_name(client: int, version: int) -> str:
    return f"{client}-{version}.bin"


def _row_path(folder: Path, client: int, version: int) -> Path:
    return folder.joinpath(str(client // _CLIENTS_PER_FOLDER), _row_name(client, version))


def _crc32(parts: Iterable[memoryview]) -> int:
    return reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
