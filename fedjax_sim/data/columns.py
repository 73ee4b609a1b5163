"""The kinds of column that hold examples, and conversions of a user's values to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError

MAX_CLASSES = 500_000
MAX_ID_LENGTH = 256  # an array of text gives every entry the room of the longest


@dataclass(frozen=True, eq=False)
class Windows:
    """A column of overlapping windows of text, [examples, length], that stores each token once.

    Indexing by rows copies those windows out as an array.
    """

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
        """Joins columns of one window length, in order."""
        offsets = offsets_of([len(column.tokens) for column in columns])
        starts = [column.starts + at for column, at in zip(columns, offsets, strict=False)]
        tokens = np.concatenate([column.tokens for column in columns])
        return cls(tokens, np.concatenate(starts), columns[0].length)


Column = np.ndarray | Windows
Fields = Mapping[str, Column]  # "x", "y" and any others; all numeric, [examples, ...]


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column of text, stored as `codes` that index the distinct `names`. -1 is missing."""

    codes: np.ndarray  # int32 [examples, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, values: ArrayLike) -> "Categorical":
        """Converts `values` to text, and numbers the distinct ones in order of appearance."""
        array = np.asarray(values)
        if array.ndim != 1:
            raise UsageError(f"Expected one name for each example, not shape {array.shape}.")
        if array.dtype.kind == "O":
            array = array.astype(str)
        distinct, first, codes = np.unique(array, return_index=True, return_inverse=True)
        order = np.argsort(first)
        names = [v.decode() if isinstance(v, bytes) else str(v) for v in distinct[order].tolist()]
        return cls(np.argsort(order).astype(np.int32)[codes], tuple(names))

    @classmethod
    def runs(cls, names: Sequence[str], sizes: ArrayLike) -> "Categorical":
        """Repeats `names[i]` `sizes[i]` times, for each i. A name may occur more than once."""
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(name, len(index)) for name in names], np.int32)
        return cls(np.repeat(codes, np.asarray(sizes, np.int64)), tuple(index))

    @classmethod
    def concatenate(cls, columns: Sequence["Categorical"]) -> "Categorical":
        """Joins columns in order, giving equal names one code."""
        names = tuple(dict.fromkeys(name for column in columns for name in column.names))
        index = {name: code for code, name in enumerate(names)}
        return cls(np.concatenate([column.lookup(index) for column in columns]), names)

    def __len__(self) -> int:
        return len(self.codes)

    def __bool__(self) -> bool:
        return True  # also without rows, so that `if pool.clients` asks whether there are any

    def lookup(self, index: Mapping[str, int], other: int = -1, empty: int = -1) -> np.ndarray:
        """Maps each value through `index`. Gives `other` if absent there, `empty` if missing."""
        table = [index.get(name, other) for name in self.names]
        return np.array([*table, empty], np.int32)[self.codes]

    def sorted(self) -> "Categorical":
        """Renumbers the names alphabetically, so that codes do not depend on row order."""
        names = tuple(sorted(self.names))
        return Categorical(self.lookup({name: code for code, name in enumerate(names)}), names)


def offsets_of(sizes: ArrayLike) -> np.ndarray:
    """The offsets of consecutive blocks of these sizes, [blocks + 1], from 0 to their sum."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def as_ids(names: Sequence[str]) -> np.ndarray:
    """Converts the names of clients or groups to an array, refusing overlong names."""
    if len(longest := max(names, key=len, default="")) > MAX_ID_LENGTH:
        raise UsageError(f"The name {longest[:40]!r}... is over {MAX_ID_LENGTH} characters long.")
    return np.array(names, dtype=str)


def as_array(values: ArrayLike, name: str) -> np.ndarray:
    """Converts the field `name` to an array with one row for each example."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UsageError(f"The rows of the field {name!r} differ in length.") from None
    if array.ndim == 0:
        raise UsageError(f"The field {name!r} needs one row for each example.")
    return array


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    """Converts the field `name` to numbers. Floats, and integers past int32, become float32."""
    array = as_array(values, name)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The field {name!r} must hold numbers, not values of type {array.dtype}.")
    if np.can_cast(array.dtype, np.int32) or (
        array.dtype.kind != "f"
        and array.min(initial=0) >= -(2**31)
        and array.max(initial=0) < 2**31
    ):
        return array
    with np.errstate(over="ignore"):  # it becomes infinite, which is refused with its client
        return array.astype(np.float32, copy=False)


def are_pixels(x: Any, y: Any) -> bool:
    """Whether the inputs `x` are pictures in bytes, and not masks, counts or token ids."""
    if x.dtype != np.uint8 or isinstance(x, Windows):
        return False
    if not isinstance(x, np.ndarray):  # image files, which are decoded on use
        return True
    if x.ndim > 2:
        return bool(x.max(initial=0) > 1)
    return bool(x.shape != y.shape and x.max(initial=0) > 127)


def has_channels_first(x: Any) -> bool:
    """Whether the inputs `x` are shaped like PyTorch's pictures, [n, 1 or 3, height, width]."""
    return (
        isinstance(x, np.ndarray) and x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) > 4
    )


def are_indicators(y: Any) -> bool:
    """Whether the labels `y` are a row of zeros and ones for each example, one for each class."""
    is_matrix = isinstance(y, np.ndarray) and y.ndim == 2 and y.shape[1] > 1
    return is_matrix and bool(((y == 0) | (y == 1)).all())


def as_classes(labels: np.ndarray) -> np.ndarray:
    """Converts labels to int32. Accepts floats such as 4.0, and refuses fractions."""
    if labels.dtype.kind == "f" and (broken := labels[labels != np.floor(labels)]).size:
        raise UsageError(
            f"The label {broken[0]:g} is not a class. For real targets use --task=regression."
        )
    if labels.size and (largest := np.abs(labels.astype(np.float64)).max()) >= MAX_CLASSES:
        raise UsageError(
            f"The label {largest:.0f} is past the limit of {MAX_CLASSES:,} classes. Number the "
            "classes from 0, or use --task=regression."
        )
    return labels.astype(np.int32, copy=False)
