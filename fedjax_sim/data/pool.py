"""Pool: examples as a reader found them, before they are sampled, partitioned and split."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.features import column_key
from fedjax_sim.data.parts import SERVER
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.texts import Texts
from fedjax_sim.data.wav import Recordings

NO_FIELDS = {"x": np.empty(0), "y": np.empty(0)}


@dataclass(frozen=True, eq=False)
class Pool:
    """Examples in the order of their source.

    Attributes:
        fields: "x", "y" and any others. Each is an array, or is still raw: Categorical text, a
            table's FeatureColumns, Texts, Recordings, Windows, or Images that are decoded on
            indexing.
        clients: Each example's client, where the source has clients.
        parts: Each example's part (TRAIN, VAL, TEST or SERVER), where the source comes split.
        groups: The group of each client, by its id.
        split_keys: The values of the column that `split_by` names.
        keys_are_days: Whether those values are days since 1970, which order the split.
        ids: The values of each column that identifies a person or a record, by its name.
        units: A number for each example. Examples that share one (a comment's chunks) stay in
            one split.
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
    keys_are_days: bool = False
    ids: Mapping[str, Categorical] = field(default_factory=dict)
    units: np.ndarray | None = None
    shards: tuple[int, ...] | None = None
    num_classes: int | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.fields["y"])

    def with_fields(self, **fields: Any) -> "Pool":
        """A copy with these fields added or replaced."""
        return replace(self, fields={**self.fields, **fields})

    def with_preprocessing(self, **known: Any) -> "Pool":
        """A copy with these attributes of `preprocessing` replaced."""
        return replace(self, preprocessing=replace(self.preprocessing, **known))

    def in_part(self, part: int | None) -> "Pool":
        """A copy with every example in `part`. None leaves the parts as they are."""
        return self if part is None else replace(self, parts=np.full(len(self), part, np.int8))

    def with_note_on_empty_clients(self) -> "Pool":
        """A copy with a note that counts the clients without examples, which no layout keeps."""
        names = self.clients.names if self.clients else ()
        codes = self.clients.codes if self.clients else np.empty(0, int)
        if not len(
            empty := np.flatnonzero(np.bincount(codes + 1, minlength=len(names) + 1)[1:] == 0)
        ):
            return self
        shown = ", ".join(names[code] for code in empty[:5]) + (", ..." if len(empty) > 5 else ".")
        return self.with_notes(
            f"Left out {len(empty):,} of {len(names):,} clients, which have no examples: {shown}"
        )

    def with_notes(self, *notes: str) -> "Pool":
        """A copy with these notes for the user appended."""
        return replace(self, notes=(*self.notes, *notes))


def join(named_pools: Iterable[tuple[Any, Pool]]) -> Pool:
    """Concatenates pools, each paired with its origin (such as its file) for messages.

    The pools are consumed one at a time, so that memory holds each example only once.
    """
    columns: dict[str, _GrowingColumn] = defaultdict(_GrowingColumn)
    origins, headers, sizes = [], [], []
    expected: tuple[Any, str] | None = None
    for origin, pool in named_pools:
        origins.append(origin)
        sizes.append(len(pool))
        headers.append(replace(pool, fields={}))
        if not len(pool):
            continue
        expected = expected or (origin, _describe(pool))
        if _describe(pool) != expected[1]:
            raise UsageError(
                f"{origin} has {_describe(pool)}, but {expected[0]} has {expected[1]}."
            )
        for name, column in pool.fields.items():
            columns[name].append(column)
    owners = [
        header.clients or Categorical(np.full(size, -1, np.int32), ())
        for header, size in zip(headers, sizes, strict=True)
    ]
    clients = Categorical.concatenate(owners)
    for origin, header in zip(origins, headers, strict=True):
        official = header.parts is not None and (header.parts == SERVER).all()
        if clients.names and header.clients is None and not official:
            raise UsageError(f"{origin} names no clients, but the files beside it do.")
    filled = [header for header, size in zip(headers, sizes, strict=True) if size] or headers[:1]
    parts = [header.parts for header in filled if header.parts is not None]
    keys = [header.split_keys for header in filled if header.split_keys is not None]
    if len({header.keys_are_days for header in filled}) > 1:
        raise UsageError("The column of --split_by holds dates in only some of the files.")
    marks = {header.preprocessing.decimal for header in filled} - {None}
    return replace(
        filled[0].with_preprocessing(decimal=marks.pop() if len(marks) == 1 else None),
        ids=_join_ids(headers, sizes),
        fields={name: growing.result() for name, growing in columns.items()} or dict(NO_FIELDS),
        clients=clients if clients.names else None,
        parts=np.concatenate(parts) if parts else None,
        groups={k: v for header in headers for k, v in (header.groups or {}).items()} or None,
        split_keys=Categorical.concatenate(keys) if keys else None,
        shards=tuple(sizes),
        notes=tuple(dict.fromkeys(note for header in headers for note in header.notes)),
    )


def _join_ids(pools: list[Pool], sizes: list[int]) -> dict[str, Categorical]:
    """Concatenates each column of ids. The rows of a pool that lacks it get no id."""
    keyed = [{column_key(name): ids for name, ids in pool.ids.items()} for pool in pools]
    names = {column_key(name): name for pool in reversed(pools) for name in pool.ids}
    return {
        name: Categorical.concatenate(
            [
                own.get(key) or Categorical(np.full(size, -1, np.int32), ())
                for own, size in zip(keyed, sizes, strict=True)
            ]
        )
        for key, name in names.items()
    }


def _describe(pool: Pool) -> str:
    """Describes the fields' kinds and shapes, which must agree between joined pools."""

    def kind(column: Any) -> str:
        if isinstance(column, Categorical):
            return "text"
        if isinstance(column, Texts):
            return "raw text"
        if isinstance(column, Recordings):
            return "recordings"
        if not hasattr(column, "shape"):
            return "a table"
        pixels = column.dtype == np.uint8 and len(column.shape) > 1
        plain = "bytes" if pixels else "numbers"
        stored = plain if isinstance(column, np.ndarray) else type(column).__name__.lower()
        return f"{stored} of shape {column.shape[1:]}"

    fields = ", ".join(f"{name} as {kind(pool.fields[name])}" for name in sorted(pool.fields))
    return fields + ("" if pool.parts is None else ", and a split")


class _GrowingColumn:
    """A column under construction. Arrays go into one buffer, which is extended in place."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.buffer = bytearray()
        self.rows = 0
        self.template: np.ndarray | None = None  # no rows, but the buffer's type and shape

    def append(self, column: Any) -> None:
        if isinstance(column, np.ndarray) and self.pieces:
            for array in (*([] if self.rows else self.pieces), column):
                self._extend(array)
            self.pieces = [None]
        else:
            self.pieces.append(column)

    def result(self) -> Any:
        if self.template is not None:
            shape = (self.rows, *self.template.shape[1:])
            return np.frombuffer(self.buffer, self.template.dtype).reshape(shape)
        first = self.pieces[0]
        return first if len(self.pieces) == 1 else type(first).concatenate(self.pieces)

    def _extend(self, array: np.ndarray) -> None:
        dtype = array.dtype if self.template is None else np.result_type(self.template, array)
        if dtype.kind == "f" and array.ndim > 1:
            dtype = np.dtype(np.float32)
        if self.template is not None and dtype != self.template.dtype:
            self.buffer = bytearray(self.result().astype(dtype).data)
        self.template = np.empty((0, *array.shape[1:]), dtype)
        self.buffer += np.ascontiguousarray(array, dtype).data
        self.rows += len(array)
