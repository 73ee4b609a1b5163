"""Where clients' state waits between rounds. A round sees only its cohort's rows."""

from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.backend.devices import Devices, host_memory
from fedjax_sim.engine.plan.layout import Layout
from fedjax_sim.engine.state.disk_store import DiskStore

# The shares of total memory that the whole population's state may take. Saving or restoring a
# checkpoint holds it up to three times.
_DEVICE_SHARE = 0.05
_HOST_SHARE = 0.1


class ClientStore(Protocol):
    """One row of state for each client. A row never written is the initial state."""

    def read(self, clients: np.ndarray) -> Tree:
        """The rows of these clients, as fresh arrays [len(clients), ...]."""

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        """Stores `rows[i]` as the state of `clients[i]` wherever `keep[i]`."""


def make_store(
    initial: Tree, num_clients: int, devices: Devices, folder: Path | None = None
) -> ClientStore:
    """A store on the device if everyone's state fits there easily, else the host, else on disk.

    A store on disk keeps its rows in `folder`, or else in a temporary one.
    """
    everyone = trees.nbytes(initial) * num_clients
    if 0 < everyone <= _DEVICE_SHARE * devices.memory:
        return DeviceStore(initial, num_clients)
    if everyone <= _HOST_SHARE * host_memory():
        return HostStore(initial, num_clients)
    return DiskStore(initial, num_clients, folder)


def on_host(leaf: Any) -> np.ndarray:
    """An array in NumPy. A random key gives its bits."""
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


class DeviceStore:
    """A table of all clients on the device, updated in place."""

    def __init__(self, initial: Tree, num_clients: int) -> None:
        self._table = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], num_clients, 0), initial)
        self._written = np.zeros(num_clients, bool)

    def read(self, clients: np.ndarray) -> Tree:
        return _read_rows(self._table, clients)

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        nowhere = len(self._written)
        self._table = _write_rows(self._table, np.where(keep, clients, nowhere), rows)
        self._written[clients[keep]] = True

    def written(self) -> tuple[np.ndarray, Tree]:
        """The clients that have been written, and their rows on the host."""
        clients = np.flatnonzero(self._written)
        # Picked on the host: on the device, each new number of rows would compile anew.
        return clients, jax.tree.map(lambda leaf: on_host(leaf)[clients], self._table)


@jax.jit
def _read_rows(table: Tree, clients: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[clients], table)


@jax.jit(donate_argnums=0)
def _write_rows(table: Tree, clients: jax.Array, rows: Tree) -> Tree:
    return jax.tree.map(lambda leaf, new: leaf.at[clients].set(new, mode="drop"), table, rows)


class HostStore:
    """Rows in the host's memory, made only for clients that have taken part.

    Rows lie in the order of their first use, after the initial one. The tables have room for
    everyone, and the system gives memory only to the part that has been written.
    """

    def __init__(self, initial: Tree, num_clients: int) -> None:
        leaves, self._structure = jax.tree.flatten(jax.device_get(initial))
        self._tables = [np.empty((1 + num_clients, *leaf.shape), leaf.dtype) for leaf in leaves]
        for table, leaf in zip(self._tables, leaves, strict=True):
            table[0] = leaf
        self._places = np.zeros(num_clients if leaves else 0, np.int64)
        self._used = 1

    def read(self, clients: np.ndarray) -> Tree:
        return jax.tree.unflatten(self._structure, [t[self._places[clients]] for t in self._tables])

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        if not self._tables:
            return
        kept = clients[keep]
        new = kept[self._places[kept] == 0]
        self._places[new] = self._used + np.arange(len(new))
        self._used += len(new)
        places = self._places[kept]
        for table, leaf in zip(self._tables, jax.tree.leaves(rows), strict=True):
            table[places] = np.asarray(leaf)[keep]

    def written(self) -> tuple[np.ndarray, Tree]:
        """The clients that have been written, and their rows, which the next write changes."""
        clients = np.flatnonzero(self._places)
        rows = [table[1 : self._used] for table in self._tables]
        return clients[np.argsort(self._places[clients])], jax.tree.unflatten(self._structure, rows)


class ExampleStore:
    """State for each example of a split: flat, on the data's own offsets."""

    def __init__(self, initial: Tree, split: Split) -> None:
        self.table = jax.tree.map(lambda a: np.repeat(np.asarray(a)[None], len(split), 0), initial)
        self._split = split

    def read(self, layout: Layout) -> Tree:
        """The cohort's examples, client after client, padded to the layout's capacity."""
        rows = np.zeros(layout.example_capacity, np.int64)
        own, _ = self._rows(layout)
        rows[: len(own)] = own
        return jax.tree.map(lambda leaf: leaf[rows], self.table)

    def write(self, layout: Layout, by_device: Tree, delivered: np.ndarray) -> None:
        """Takes each delivered client's rows from the device that ran it."""
        rows, owner = self._rows(layout)
        kept = np.flatnonzero(delivered[owner])

        def store(leaf: np.ndarray, tables: Any) -> None:
            device = layout.slots[owner[kept]] // (len(layout.lanes) // len(tables))
            leaf[rows[kept]] = np.asarray(tables)[device, kept]

        jax.tree.map(store, self.table, by_device)

    def _rows(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """For each of the cohort's examples: its row in the split, and its client's position."""
        clients = layout.clients[layout.slots]
        owner = np.repeat(np.arange(len(clients)), self._split.sizes[clients])
        return self._split.rows(clients), owner
