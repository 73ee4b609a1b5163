"""FederatedData: every client's examples in flat arrays, with an offset for each client."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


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
    """

    client_ids: np.ndarray
    splits: Mapping[str, Split]
    server_test: Mapping[str, Column] | None = None
    num_classes: int | None = None
    label_names: tuple[str, ...] | None = None
    scaling: Scaling | None = None
    groups: np.ndarray | None = None

    @property
    def num_clients(self) -> int:
        return len(self.client_ids)

    @property
    def num_examples(self) -> int:
        """The clients' examples in all splits."""
        return sum(len(split) for split in self.splits.values())
