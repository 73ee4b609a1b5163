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
_ERRORS = AttributeError, KeyError, RuntimeError, TypeError, ValueError


def read_tables(file: Path) -> Iterator[Table]:
    """Yields the clients in batches, so that FEMNIST's floats are never all in memory."""
    batch: dict[str, dict[str, np.ndarray]] = {}
    size, first = 0, None
    for client, features in _clients(file):
        if len({len(column) for column in features.values()}) != 1:
            raise UsageError(f"{file}, client {client!r}: its features differ in length.")
        shapes = {name: column.shape[1:] for name, column in features.items()}
        if len(next(iter(features.values()))):
            first = first or shapes
            if shapes != first:
                raise UsageError(f"{file}, client {client!r} has {shapes}, and others {first}.")
        if size > _BATCH_BYTES and len(next(iter(features.values()))):
            yield _table(file, batch)
            batch, size = {}, 0
        batch[client] = features
        size += sum(column.nbytes for column in features.values())
    if first is None:
        raise UsageError(f"{file} holds no examples.")
    yield _table(file, batch)


def _clients(file: Path) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    with reading(file, *_ERRORS), h5py.File(file, "r") as opened:
        examples = opened.get("examples")
        if not isinstance(examples, h5py.Group):
            raise UsageError(f"{file} is not in TFF's layout, /examples/<client>/<feature>.")
        for client, group in examples.items():
            with reading(f"client {client!r} in {file}", *_ERRORS):
                check_size(f"Client {client!r} in {file}", sum(v.nbytes for v in group.values()))
                features = {name: np.asarray(feature[:]) for name, feature in group.items()}
            yield client, features


def _table(file: Path, batch: dict[str, dict[str, np.ndarray]]) -> Table:
    sizes = [len(next(iter(features.values()))) for features in batch.values()]
    filled = [features for features, size in zip(batch.values(), sizes, strict=True) if size]
    columns = {name: np.concatenate([features[name] for features in filled]) for name in filled[0]}
    return Table(str(file), columns, clients=Categorical.runs(list(batch), sizes))
