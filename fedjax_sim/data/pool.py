"""Pool: examples as a reader found them, before they are sampled, partitioned and split."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.parts import SERVER
from fedjax_sim.data.preprocessing import Preprocessing

NO_FIELDS = {"x": np.empty(0), "y": np.empty(0)}


@dataclass(frozen=True, eq=False)
class Pool:
    """Examples in the order of their source.

    Attributes:
        fields: "x", "y" and any others. Each is an array, or is still raw: Categorical text, a
            table's FeatureColumns, Windows, or Images that are decoded when they are indexed.
        clients: Each example's client, where the source has clients.
        parts: Each example's part (TRAIN, VAL, TEST or SERVER), where the source comes split.
        groups: The group of each client, by its id.
        split_keys: The values of the column that `split_by` names.
        units: Numbers that mark the pieces of one thing (a comment), which no split may part.
        shards: The number of examples in each file, where there were several.
        num_classes: The number of classes, where the source fixes it without naming them.
        preprocessing: What the source fixes, such as an alphabet or the names of classes.
        notes: What the user should be told about the reading.
    """

    fields: Mapping[str, Any]
    clients: Categorical | None = None
    parts: np.ndarray | None = None
    groups: Mapping[str, str] | None = None
    split_keys: Categorical | None = None
    units: np.ndarray | None = None
    shards: tuple[int, ...] | None = None
    num_classes: int | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.fields["y"])

    def with_fields(self, **fields: Any) -> "Pool":
        return replace(self, fields={**self.fields, **fields})

    def with_preprocessing(self, **known: Any) -> "Pool":
        return replace(self, preprocessing=replace(self.preprocessing, **known))

    def in_part(self, part: int | None) -> "Pool":
        return self if part is None else replace(self, parts=np.full(len(self), part, np.int8))

    def with_notes(self, *notes: str) -> "Pool":
        return replace(self, notes=(*self.notes, *notes))


def join(named_pools: Iterable[tuple[Any, Pool]]) -> Pool:
    """One pool from those of several files, each given with its origin for the messages.

    It takes them one at a time, so that memory holds the examples once and not twice.
    """
    stacks: dict[str, _Stack] = defaultdict(_Stack)
    origins, rests, sizes = [], [], []
    model: tuple[Any, str] | None = None
    for origin, pool in named_pools:
        origins.append(origin)
        sizes.append(len(pool))
        rests.append(replace(pool, fields={}))
        if not len(pool):
            continue
        model = model or (origin, _describe(pool))
        if _describe(pool) != model[1]:
            raise UsageError(f"{origin} has {_describe(pool)}, but {model[0]} has {model[1]}.")
        for name, column in pool.fields.items():
            stacks[name].append(column)
    owners = [
        rest.clients or Categorical(np.full(size, -1, np.int32), ())
        for rest, size in zip(rests, sizes, strict=True)
    ]
    clients = Categorical.concatenate(owners)
    for origin, rest in zip(origins, rests, strict=True):
        official = rest.parts is not None and (rest.parts == SERVER).all()
        if clients.names and rest.clients is None and not official:
            raise UsageError(f"{origin} names no clients, but the files beside it do.")
    filled = [rest for rest, size in zip(rests, sizes, strict=True) if size] or rests[:1]
    parts = [rest.parts for rest in filled if rest.parts is not None]
    keys = [rest.split_keys for rest in filled if rest.split_keys is not None]
    return replace(
        filled[0],
        fields={name: stack.result() for name, stack in stacks.items()} or dict(NO_FIELDS),
        clients=clients if clients.names else None,
        parts=np.concatenate(parts) if parts else None,
        groups={k: v for rest in rests for k, v in (rest.groups or {}).items()} or None,
        split_keys=Categorical.concatenate(keys) if keys else None,
        shards=tuple(sizes),
        notes=tuple(dict.fromkeys(note for rest in rests for note in rest.notes)),
    )


def _describe(pool: Pool) -> str:
    """What must be the same in two pools for them to be joined."""

    def kind(column: Any) -> str:
        if isinstance(column, Categorical):
            return "text"
        if not hasattr(column, "shape"):
            return "a table"
        pixels = column.dtype == np.uint8 and len(column.shape) > 1
        plain = "bytes" if pixels else "numbers"
        stored = plain if isinstance(column, np.ndarray) else type(column).__name__.lower()
        return f"{stored} of shape {column.shape[1:]}"

    fields = ", ".join(f"{name} as {kind(pool.fields[name])}" for name in sorted(pool.fields))
    return fields + ("" if pool.parts is None else ", and a split")


class _Stack:
    """A growing column. Arrays go into one buffer, which the allocator extends in place."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.buffer = bytearray()
        self.rows = 0
        self.like: np.ndarray | None = None  # no rows, but the buffer's type and shape

    def append(self, column: Any) -> None:
        if isinstance(column, np.ndarray) and self.pieces:
            for array in (*([] if self.rows else self.pieces), column):
                self._extend(array)
            self.pieces = [None]
        else:
            self.pieces.append(column)

    def result(self) -> Any:
        if self.like is not None:
            shape = (self.rows, *self.like.shape[1:])
            return np.frombuffer(self.buffer, self.like.dtype).reshape(shape)
        first = self.pieces[0]
        return first if len(self.pieces) == 1 else type(first).concatenate(self.pieces)

    def _extend(self, array: np.ndarray) -> None:
        dtype = array.dtype if self.like is None else np.result_type(self.like, array)
        if dtype.kind == "f" and array.ndim > 1:
            dtype = np.dtype(np.float32)
        if self.like is not None and dtype != self.like.dtype:
            self.buffer = bytearray(self.result().astype(dtype).data)
        self.like = np.empty((0, *array.shape[1:]), dtype)
        self.buffer += np.ascontiguousarray(array, dtype).data
        self.rows += len(array)
