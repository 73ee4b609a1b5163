"""FederatedData: every client's examples in flat arrays, with an offset for each client."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import checks
from fedjax_sim.data.prepare.pool import FINETUNE, Coded
from fedjax_sim.data.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Windows:
    """A column of overlapping windows, [examples, length], that stores each token once."""

    tokens: np.ndarray  # [total]
    starts: np.ndarray  # [examples], where in `tokens` each window begins
    length: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.length

    @property
    def dtype(self) -> np.dtype:
        return self.tokens.dtype

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.starts.nbytes

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.tokens[self.starts[rows][..., None] + np.arange(self.length)]

    @classmethod
    def concatenate(cls, columns: Sequence["Windows"]) -> "Windows":
        offsets = offsets_of([len(column.tokens) for column in columns])
        starts = [column.starts + at for column, at in zip(columns, offsets, strict=False)]
        tokens = np.concatenate([column.tokens for column in columns])
        return cls(tokens, np.concatenate(starts), columns[0].length)


Column = np.ndarray | Windows


@dataclass(frozen=True, eq=False)
class Scaling:
    """Turns a stored `x` into the model's input: `float32(x) * scale + shift`.

    It is applied to each batch on the device, so that pixels can stay uint8.
    """

    scale: float | np.ndarray
    shift: float | np.ndarray = 0.0


@dataclass(frozen=True, eq=False)
class Split:
    """One split of the data. Client i owns rows `offsets[i]` to `offsets[i + 1]` of each field."""

    fields: Mapping[str, Column]  # "x", "y" and any others; all numeric, [examples, ...]
    offsets: np.ndarray  # int64 [clients + 1]
    source_rows: np.ndarray | None = None  # [examples], each one's position in what was read

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of examples of each client, [clients]."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def client(self, index: int) -> dict[str, np.ndarray]:
        """One client's examples, as stored."""
        rows = slice(self.offsets[index], self.offsets[index + 1])
        return {name: column[rows] for name, column in self.fields.items()}

    def rows(self, clients: np.ndarray) -> np.ndarray:
        """The rows of these clients, one client after another."""
        sizes = self.sizes[clients]
        starts = offsets_of(sizes)
        return np.arange(starts[-1]) + np.repeat(self.offsets[clients] - starts[:-1], sizes)


@dataclass(frozen=True, eq=False)
class FederatedData:
    """The examples of a population of clients.

    Attributes:
        client_ids: The clients' names as text, [clients]. Every split has this client axis.
        splits: "train", and "val" and "test" where the data has been split. A client may be
            empty in some splits (one that is held out has no training rows), but not in all.
        server_test: The fields of an official test set that belongs to no client.
        num_classes: The number of classes, or None where `y` is not a class.
        label_names: The name of each class, where the source had names.
        scaling: How a stored `x` becomes the model's input. None leaves it as it is.
        groups: Each client's group as text (a play, a hospital), [clients].
        preprocessing: All that was fitted to turn raw rows into `x` and `y`, and the names of
            the values of the fields "group" and "sensitive".
        notes: What a user should be told about the preparation, such as dropped clients.
    """

    client_ids: np.ndarray
    splits: Mapping[str, Split]
    server_test: Mapping[str, Column] | None = None
    num_classes: int | None = None
    label_names: tuple[str, ...] | None = None
    scaling: Scaling | None = None
    groups: np.ndarray | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        checks.check_data(self)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(split)}" for name, split in self.splits.items())
        return f"FederatedData(clients={self.num_clients}, {sizes}, classes={self.num_classes})"

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        clients: ArrayLike,
        *,
        num_classes: int | None = None,
        **other_fields: ArrayLike,
    ) -> "FederatedData":
        """Groups examples by client into one split, "train". `rearrange` splits it further.

        Args:
            x: The inputs, [examples, ...].
            y: The targets. Integers, booleans and text are classes; floats are for regression.
            clients: Each example's client, [examples]. Clients keep their order of appearance.
            num_classes: The number of classes. The default is the largest label plus one.
            other_fields: Further numbers for each example, such as `sensitive`.
        """
        owners = Coded.of(clients)
        label_names = None
        if checks.as_array(y, "y").dtype.kind in "USO":
            labels = Coded.of(y).sorted()
            y, label_names = labels.codes, labels.names
        given = {"x": x, "y": y, **other_fields}
        fields = {name: checks.as_numbers(column, name) for name, column in given.items()}
        for name, column in fields.items():
            if len(column) != len(owners):
                raise UsageError(
                    f"The field {name!r} has {len(column)} rows, but `clients` has {len(owners)}."
                )
        if fields["y"].dtype.kind == "f":
            if num_classes is not None:
                fields["y"] = checks.as_classes(fields["y"])
        else:
            fields["y"] = checks.as_classes(fields["y"])
            num_classes = num_classes or int(fields["y"].max(initial=0)) + 1
        rows = np.argsort(owners.codes, kind="stable")
        offsets = offsets_of(np.bincount(owners.codes, minlength=len(owners.names)))
        return cls(
            client_ids=checks.as_ids(owners.names),
            splits={"train": Split({k: v[rows] for k, v in fields.items()}, offsets, rows)},
            num_classes=num_classes,
            label_names=label_names,
            preprocessing=Preprocessing(label_names=label_names),
        )

    @classmethod
    def from_clients(
        cls, clients: Mapping[Any, Mapping[str, ArrayLike]], *, num_classes: int | None = None
    ) -> "FederatedData":
        """Like `from_arrays`, from `{client id: {"x": ..., "y": ..., other fields}}`."""
        arrays = checks.as_alike_clients(clients)
        first = next(iter(arrays.values()))
        fields = {name: np.concatenate([own[name] for own in arrays.values()]) for name in first}
        owners = np.repeat(list(arrays), [len(own["y"]) for own in arrays.values()])
        return cls.from_arrays(clients=owners, num_classes=num_classes, **fields)

    @property
    def num_clients(self) -> int:
        return len(self.client_ids)

    @property
    def sizes(self) -> np.ndarray:
        """Each client's number of examples in all splits together, [clients]."""
        sizes = {name: split.sizes for name, split in self.splits.items()}
        if FINETUNE in sizes:  # it repeats the training examples of a client that has any
            sizes[FINETUNE] = sizes[FINETUNE] * (sizes["train"] == 0)
        return np.sum(list(sizes.values()), axis=0)

    @property
    def num_examples(self) -> int:
        """The clients' examples in all splits."""
        return int(self.sizes.sum())

    @property
    def vocabulary(self) -> tuple[str, ...] | None:
        """The token that each id in `x` stands for, where `x` is text."""
        return self.preprocessing.vocabulary

    @property
    def vocab_size(self) -> int | None:
        """The number of token ids, those for padding and unknown words included."""
        return None if self.vocabulary is None else len(self.vocabulary)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of all that training sees: clients, splits, examples and scaling."""
        digest = hashlib.sha256(json.dumps([self.client_ids.tolist(), self.num_classes]).encode())
        for name, array in self._arrays():
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def _arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        tables = {name: split.fields for name, split in self.splits.items()}
        for name, fields in sorted({**tables, "server": self.server_test or {}}.items()):
            if name in self.splits:
                yield name, self.splits[name].offsets
            for key, column in sorted(fields.items()):
                parts = (column.tokens, column.starts) if isinstance(column, Windows) else (column,)
                yield from ((f"{name}/{key} {column.shape}", part) for part in parts)
        if self.scaling is not None:
            yield "scale", np.asarray(self.scaling.scale, np.float32)
            yield "shift", np.asarray(self.scaling.shift, np.float32)


def offsets_of(sizes: ArrayLike) -> np.ndarray:
    """Where each run of the given sizes begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
