"""Pool: examples as a reader found them, before they are sampled, partitioned and split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.preprocessing import Preprocessing

SPLIT_NAMES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SERVER = 3  # the part that is an official test set


@dataclass(frozen=True, eq=False)
class Coded:
    """A column of text, stored as indices into its distinct values. -1 is no value."""

    codes: np.ndarray  # int32 [examples, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, values: ArrayLike) -> "Coded":
        """Codes the values as text, in their order of appearance."""
        array = np.asarray(values)
        if array.ndim != 1:
            raise UsageError(f"Expected one name for each example, not shape {array.shape}.")
        if array.dtype.kind == "O":
            array = array.astype(str)
        distinct, first, codes = np.unique(array, return_index=True, return_inverse=True)
        order = np.argsort(first)
        names = np.strings.decode(distinct) if array.dtype.kind == "S" else distinct.astype(str)
        return cls(np.argsort(order).astype(np.int32)[codes], tuple(names[order].tolist()))

    @classmethod
    def runs(cls, names: Sequence[str], sizes: ArrayLike) -> "Coded":
        """`sizes[i]` times `names[i]`, for each i in turn. A name may come more than once."""
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(name, len(index)) for name in names], np.int32)
        return cls(np.repeat(codes, np.asarray(sizes, np.int64)), tuple(index))

    @classmethod
    def concatenate(cls, columns: Sequence["Coded"]) -> "Coded":
        names = tuple(dict.fromkeys(name for column in columns for name in column.names))
        index = {name: code for code, name in enumerate(names)}
        return cls(np.concatenate([column.lookup(index) for column in columns]), names)

    def __len__(self) -> int:
        return len(self.codes)

    def lookup(self, index: Mapping[str, int], other: int = -1, empty: int = -1) -> np.ndarray:
        """Each value's number in `index`, `other` if it is not there, `empty` for no value."""
        table = [index.get(name, other) for name in self.names]
        return np.array([*table, empty], np.int32)[self.codes]

    def sorted(self) -> "Coded":
        """The same values, numbered in alphabetical order, whatever the order of the rows."""
        names = tuple(sorted(self.names))
        return Coded(self.lookup({name: code for code, name in enumerate(names)}), names)


@dataclass(frozen=True, eq=False)
class Pool:
    """Examples in the order of their source.

    Attributes:
        fields: "x", "y" and any others. Each is an array, or is still raw: `Coded` text, an Arrow
            table of features, `Windows`, or images that are decoded when they are indexed.
        clients: Each example's client, where the source has clients.
        parts: Each example's part (TRAIN, VAL, TEST or SERVER), where the source comes split.
        groups: The group of each client, by its id.
        split_keys: The values of the column that `split_by` names, as integers.
        num_classes: The number of classes, where the source fixes it without naming them.
        preprocessing: What the source fixes, such as an alphabet or the names of classes.
        notes: What the user should be told about the reading.
    """

    fields: Mapping[str, Any]
    clients: Coded | None = None
    parts: np.ndarray | None = None
    groups: Mapping[str, str] | None = None
    split_keys: np.ndarray | None = None
    num_classes: int | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.fields["y"])

    def with_fields(self, **fields: Any) -> "Pool":
        return replace(self, fields={**self.fields, **fields})

    def in_part(self, part: int | None) -> "Pool":
        return self if part is None else replace(self, parts=np.full(len(self), part, np.int8))


def join(named_pools: Iterable[tuple[Any, Pool]]) -> Pool:
    """One pool from those of several files, each given with its file for the messages."""
    files, pools = zip(*named_pools, strict=True)
    first = pools[0]
    if len(pools) == 1:
        return first
    for file, pool in zip(files, pools, strict=True):
        if _describe(pool) != _describe(first):
            raise UsageError(f"{file} holds {_describe(pool)}, but {files[0]} {_describe(first)}.")
    owners = [pool.clients or Coded(np.full(len(pool), -1, np.int32), ()) for pool in pools]
    clients = Coded.concatenate(owners)
    for file, pool in zip(files, pools, strict=True):
        official = pool.parts is not None and (pool.parts == SERVER).all()
        if clients.names and pool.clients is None and not official:
            raise UsageError(f"{file} names no clients, but the files beside it do.")
    return replace(
        first,
        fields={name: _concatenate([pool.fields[name] for pool in pools]) for name in first.fields},
        clients=clients if clients.names else None,
        parts=None if first.parts is None else _concatenate([pool.parts for pool in pools]),
        groups={k: v for pool in pools for k, v in (pool.groups or {}).items()} or None,
        notes=tuple(note for pool in pools for note in pool.notes),
    )


def _describe(pool: Pool) -> str:
    def kind(column: Any) -> str:
        if isinstance(column, np.ndarray):
            return f"{'bytes' if column.dtype == np.uint8 and column.ndim > 1 else 'numbers'} " + (
                f"of shape {column.shape[1:]}"
            )
        return "text"

    fields = ", ".join(f"{name} as {kind(pool.fields[name])}" for name in sorted(pool.fields))
    return fields + ("" if pool.parts is None else ", split")


def _concatenate(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return type(columns[0]).concatenate(columns)
