"""Where the state of clients, or of examples, waits between rounds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import resources, trees
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.state.disk_store import DiskStore

# The share of the host's memory that the whole population's state may take. Saving or restoring a
# checkpoint holds it up to three times.
_HOST_SHARE = 0.1


class Rows(NamedTuple):
    """Some rows of a table, not yet copied out of it. A round copies them a chunk at a time."""

    table: Tree  # leaves [any number of rows, ...]
    index: Any  # int [rows]; None if the table has no arrays

    def gather(self) -> Tree:
        """The rows as arrays of their own, [rows, ...]."""
        return jax.tree.map(lambda leaf: leaf[self.index], self.table)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Table:
    """A row for each client or example, on the device. It is a pytree, so `scan` can carry it."""

    rows: Tree  # leaves [count, ...]
    written: Any  # bool [count]: the rows that a checkpoint must hold; None without any arrays

    @property
    def count(self) -> int:
        """The number of rows, or 0 if they hold no arrays."""
        return 0 if self.written is None else len(self.written)

    @property
    def used_up(self) -> bool:
        """Whether a `write` has taken over this table's memory."""
        arrays = (one for one in jax.tree.leaves(self) if not isinstance(one, jax.core.Tracer))
        return any(isinstance(one, jax.Array) and one.is_deleted() for one in arrays)

    def select(self, index: Any) -> Rows:
        """The rows with these numbers."""
        return Rows(self.rows, None if self.written is None else index)

    def write(self, index: Any, rows: Tree, keep: Any) -> "Table":
        """The table with `rows[i]` at `index[i]` wherever `keep[i]`.

        Outside a JAX transformation it reuses this table's memory, and so uses this table up.
        """
        return self if self.written is None else _write(self, index, rows, keep)

    def saved(self) -> tuple[np.ndarray, Tree]:
        """The numbers of the rows that have been written, and those rows on the host."""
        index = np.zeros(0, np.int64) if self.written is None else np.flatnonzero(self.written)
        # Picked on the host: on the device, each new number of rows would compile anew.
        return index, jax.tree.map(lambda leaf: on_host(leaf)[index], self.rows)


@jax.jit(donate_argnums=0)
def _write(table: Table, index: jax.Array, rows: Tree, keep: jax.Array) -> Table:
    index = jnp.where(keep, index, len(table.written))
    return jax.tree.map(
        lambda leaf, new: leaf.at[index].set(new, mode="drop"), table, Table(rows, True)
    )


@jax.tree_util.register_static
@dataclass(eq=False)
class Offloaded:
    """Rows that are too many for the device, with the methods of a Table.

    They are gathered before a round and changed in place after it, so no JAX transformation can
    carry them.
    """

    store: "HostStore | DiskStore"
    used_up: bool = False

    @property
    def count(self) -> int:
        return self.store.count

    def select(self, index: np.ndarray) -> Rows:
        return Rows(self.store.read(index), np.arange(len(index), dtype=np.int32))

    def write(self, index: np.ndarray, rows: Tree, keep: np.ndarray) -> "Offloaded":
        self.used_up = True
        self.store.write(index, rows, keep)
        return Offloaded(self.store)

    def saved(self) -> tuple[np.ndarray, Tree]:
        assert isinstance(self.store, HostStore)  # a checkpoint refers to a disk store's own files
        return self.store.written()


Store = Table | Offloaded


def make_store(initial: Tree, count: int, devices: Devices) -> Store:
    """`count` rows that start as `initial`: on the device if they fit easily, else on the host."""
    if not jax.tree.leaves(initial):
        return Table(initial, None)
    if not fits_device(initial, count, devices):
        return Offloaded(HostStore(initial, count))
    rows = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], count, 0), initial)
    return jax.device_put(Table(rows, np.zeros(count, bool)), devices.whole)


def make_client_store(initial: Tree, count: int, devices: Devices, folder: Path | None) -> Store:
    """As `make_store`, but in `folder`, or a temporary one, if the host has too little room too."""
    fits_host = trees.nbytes(initial) * count <= _HOST_SHARE * resources.memory()
    if fits_host or fits_device(initial, count, devices):
        return make_store(initial, count, devices)
    return Offloaded(DiskStore(initial, count, folder))


def fits_device(initial: Tree, count: int, devices: Devices) -> bool:
    """Whether so many rows like `initial`, whose leaves may be abstract, get a Table."""
    return trees.nbytes(initial) * count <= devices.state_bytes


def part(store: Store, index: np.ndarray | None) -> Store:
    """A copy of these rows as a Table in which none is written yet. None is for an empty store."""
    return store if index is None else _as_table(store.select(index))


@jax.jit
def _as_table(rows: Rows) -> Table:
    return Table(rows.gather(), jnp.zeros(len(rows.index), bool))


def one_row(store: Store, index: int) -> Tree:
    """The state of one client or example."""
    return jax.tree.map(lambda rows: rows[0], store.select(np.array([index])).gather())


def all_rows(store: Store) -> Tree:
    """A copy of every row on the host, [count, ...]."""
    table, index = store.select(np.arange(store.count))
    return jax.tree.map(lambda leaf: on_host(leaf)[index], table)


def on_disk(store: Store) -> DiskStore | None:
    """The files behind a store, if it has any."""
    inner = store.store if isinstance(store, Offloaded) else None
    return inner if isinstance(inner, DiskStore) else None


def on_host(leaf: Any) -> np.ndarray:
    """An array in NumPy. A random key gives its bits."""
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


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
        self._places = np.zeros(num_clients, np.int64)
        self._used, self.count = 1, num_clients

    def read(self, clients: np.ndarray) -> Tree:
        return jax.tree.unflatten(self._structure, [t[self._places[clients]] for t in self._tables])

    def write(self, clients: np.ndarray, rows: Tree, keep: np.ndarray) -> None:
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
