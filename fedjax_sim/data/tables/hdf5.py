"""TensorFlow Federated's HDF5 layout: /examples/<client>/<feature>."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.files import check_size, reading
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".h5", ".hdf5")
_BATCH_BYTES = 2**25


def read_tables(file: Path) -> Iterator[Table]:
    """The file's clients, some at a time: FEMNIST's floats shrink fourfold once they are read."""
    batch: dict[str, dict[str, np.ndarray]] = {}
    size, first = 0, None
    for client, own in _clients(file):
        if len({len(column) for column in own.values()}) != 1:
            raise UsageError(f"{file}, client {client!r}: its features differ in length.")
        shapes = {name: column.shape[1:] for name, column in own.items()}
        if len(next(iter(own.values()))):
            first = first or shapes
            if shapes != first:
                raise UsageError(f"{file}, client {client!r} has {shapes}, and others {first}.")
        if size > _BATCH_BYTES and len(next(iter(own.values()))):
            yield _table(file, batch)
            batch, size = {}, 0
        batch[client] = own
        size += sum(column.nbytes for column in own.values())
    if first is None:
        raise UsageError(f"{file} holds no examples.")
    yield _table(file, batch)


def _clients(file: Path) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    with reading(file), h5py.File(file, "r") as opened:
        examples = opened.get("examples")
        if not isinstance(examples, h5py.Group):
            raise UsageError(f"{file} is not in TFF's layout, /examples/<client>/<feature>.")
        for client, group in examples.items():
            with reading(f"client {client!r} in {file}", AttributeError, TypeError, ValueError):
                check_size(f"Client {client!r} in {file}", sum(v.nbytes for v in group.values()))
                own = {name: np.asarray(feature[:]) for name, feature in group.items()}
            yield client, own


def _table(file: Path, batch: dict[str, dict[str, np.ndarray]]) -> Table:
    sizes = [len(next(iter(own.values()))) for own in batch.values()]
    filled = [own for own, size in zip(batch.values(), sizes, strict=True) if size]
    columns = {name: np.concatenate([own[name] for own in filled]) for name in filled[0]}
    return Table(str(file), columns, clients=Categorical.runs(list(batch), sizes))
