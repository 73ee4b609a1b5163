"""A State as files: its arrays through Orbax, and the names of a disk store's rows."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_sim.core import checksums, trees
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import flatten
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.state.disk_store import DiskStore
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import Offloaded, Store, all_rows, on_disk, on_host, one_row
from fedjax_sim.records import files

_ARRAYS = "state"
_ROWS = "rows.npy"
_METADATA_BYTES = 2**16


def save(state: State, folder: Path) -> None:
    """Writes a state into an empty folder."""
    parts = {"server": state.server, "examples": all_rows(state.examples)}
    parts["selection"] = state.selection
    if disk := on_disk(state.clients):
        np.save(folder / _ROWS, disk.pin(), allow_pickle=False)
        files.sync(folder / _ROWS)
    else:
        parts["client_index"], parts["clients"] = state.clients.saved()
    # Orbax refuses empty arrays, and a tree without any.
    arrays = {name: on_host(leaf) for name, leaf in flatten(parts).items() if leaf.size}
    # Where TensorStore meets a full disk itself, its other tasks may go on to print tracebacks.
    if shutil.disk_usage(folder).free < trees.nbytes(arrays) + _METADATA_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        with _orbax() as orbax:
            orbax.save(folder.resolve() / _ARRAYS, arrays | {"round": np.array(state.round)})
    except ValueError as error:  # how TensorStore passes the system's errors on, as text
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from error
        raise OSError(str(error)) from error


def restore(fresh: State, folder: Path, rows: Path, *, writes: bool) -> State:
    """The state that `save` wrote, on the devices of `fresh`.

    Args:
        fresh: An initial state, which gives the structure and is used up. No class or code is read
            from the folder.
        folder: What `save` was given.
        rows: The folder of a disk store's rows.
        writes: Whether later rows go there too, and not to a temporary folder.
    """
    try:
        with _orbax() as orbax:
            saved = orbax.restore(folder.resolve() / _ARRAYS)
    except Exception as error:  # Orbax wraps some causes in a plain Exception
        cause = str(error).partition("\n")[0].partition(" [")[0]
        raise UsageError(f"Cannot read {folder / _ARRAYS}: {cause}") from error
    round, server = int(saved.pop("round")), _filled("server", fresh.server, saved)
    server = jax.tree.map(lambda new, old: jax.device_put(new, old.sharding), server, fresh.server)
    clients, examples = fresh.clients, fresh.examples
    if examples.count:
        examples = _written(examples, "examples", np.arange(examples.count), saved)
    if (pinned := pinned_rows(folder)) is not None:
        # The rows stay on disk, even where this machine would have had room for them.
        disk = DiskStore(one_row(clients, 0), clients.count, rows if writes else None)
        disk.adopt(rows, pinned)
        if writes:  # now, while an earlier checkpoint may still have a sound version of each row
            disk.check()
        clients = Offloaded(disk)
    elif (index := saved.pop("client_index", None)) is not None:
        clients = _written(clients, "clients", index, saved)
    selection = _filled("selection", fresh.selection, saved)
    if saved:
        raise UsageError(f"The checkpoint has {next(iter(saved))}, and this run's state does not.")
    return State(round, server, clients, examples, selection)


def pinned_rows(folder: Path) -> np.ndarray | None:
    """The rows of a disk store that a saved state refers to, or None if it had another store."""
    checksums.check(folder, [_ROWS])
    if not (folder / _ROWS).exists():
        return None
    try:
        return np.load(folder / _ROWS, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read {folder / _ROWS}: {error}.") from error


def _written(fresh: Store, part: str, index: np.ndarray, saved: dict[str, np.ndarray]) -> Store:
    rows = _filled(part, one_row(fresh, 0), saved, len(index))
    return fresh.write(index, rows, np.ones(len(index), bool))


def _filled(part: str, template: Tree, saved: dict[str, np.ndarray], *rows: int) -> Tree:
    """The template with the saved arrays for leaves, which are taken out of `saved`."""
    leaves = []
    for name, like in flatten({part: template}).items():
        is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
        plain = on_host(like) if is_key else like
        shape = (*rows, *plain.shape)
        leaf: Any = saved.pop(name, None) if like.size else np.empty(shape, plain.dtype)
        if leaf is None or (leaf.shape, leaf.dtype) != (shape, plain.dtype):
            found = "nothing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
            raise UsageError(
                f"This run's {name} is {plain.dtype}{list(shape)}, and the checkpoint has {found}."
            )
        leaves.append(
            jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key else leaf
        )
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


@contextmanager
def _orbax() -> Iterator[Any]:
    """A checkpointer whose failure is one exception, without the tracebacks of its threads."""
    import orbax.checkpoint as ocp  # takes most of a second, which a round should not wait for

    # Every process holds the whole state, so each saves or restores alone, and waits for no other.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    log = logging.getLogger("absl")

    def is_not_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    log.addFilter(is_not_orbax)
    try:
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        log.removeFilter(is_not_orbax)
