"""Where clients' state waits between rounds. A round sees only its cohort's rows."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.devices import Devices
from fedjax_sim.engine.layout import Layout

_DEVICE_SHARE = 0.05  # of a device's memory that the whole population's state may take there


class ClientStore(Protocol):
    """One row of state for each client. A row never written is the initial state."""

    def read(self, clients: np.ndarray) -> Tree:
        """The rows of these clients, as fresh arrays [len(clients), ...]."""

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        """Stores `rows[i]` as the state of `clients[i]` wherever `keep[i]`."""


def make_store(initial: Tree, num_clients: int, devices: Devices) -> ClientStore:
    """A store on the device if everyone's state fits there easily, else on the host."""
    if 0 < trees.nbytes(initial) * num_clients <= _DEVICE_SHARE * devices.memory:
        return DeviceStore(initial, num_clients)
    return HostStore(initial)


class DeviceStore:
    """A table of all clients on the device, updated in place."""

    def __init__(self, initial: Tree, num_clients: int) -> None:
        self._table = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], num_clients, 0), initial)
        self._nowhere = num_clients

    def read(self, clients: np.ndarray) -> Tree:
        return _read_rows(self._table, clients)

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        self._table = _write_rows(self._table, np.where(keep, clients, self._nowhere), rows)


@jax.jit
def _read_rows(table: Tree, clients: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[clients], table)


@jax.jit(donate_argnums=0)
def _write_rows(table: Tree, clients: jax.Array, rows: Tree) -> Tree:
    return jax.tree.map(lambda leaf, new: leaf.at[clients].set(new, mode="drop"), table, rows)


class HostStore:
    """Rows in the host's memory, made only for clients that have taken part."""

    def __init__(self, initial: Tree) -> None:
        self._initial, self._structure = jax.tree.flatten(jax.device_get(initial))
        self._rows: dict[int, list[np.ndarray]] = {}

    def read(self, clients: np.ndarray) -> Tree:
        rows = [self._rows.get(client, self._initial) for client in clients.tolist()]
        return jax.tree.unflatten(self._structure, map(np.stack, zip(*rows, strict=True)))

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
        if leaves := jax.device_get(jax.tree.leaves(rows)):
            for slot in np.flatnonzero(keep):
                self._rows[int(clients[slot])] = [leaf[slot].copy() for leaf in leaves]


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
        shift = self._split.offsets[clients] - layout.walks[0].state
        return np.arange(len(owner)) + shift[owner], owner
