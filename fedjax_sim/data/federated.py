"""FederatedData: every client's examples in flat arrays, with an offset for each client."""

import copy
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.alignment import aligned_rows
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.data import checks, coding
from fedjax_sim.data.columns import (
    Categorical,
    Column,
    Fields,
    Windows,
    are_pixels,
    as_array,
    as_classes,
    as_ids,
    as_numbers,
    offsets_of,
)
from fedjax_sim.data.config import PIXEL_SCALES
from fedjax_sim.data.parts import FINETUNE, PUBLIC
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.resizing import Resizing
from fedjax_sim.data.tokens import NO_TOKEN

POOLED_CLIENT = "all"  # holds the examples of data that has no clients


@dataclass(frozen=True, eq=False)
class Scaling:
    """Turns a stored `x` into the model's input: `float32(x) * scale + shift`.

    Where `scale` is a matrix, it is `float32(x) @ scale + shift`. Each batch is scaled on the
    device, so that stored pixels can stay uint8. With `resizing`, pictures are resized first.
    """

    scale: float | np.ndarray
    shift: float | np.ndarray = 0.0
    resizing: Resizing | None = None


@dataclass(frozen=True, eq=False)
class Split:
    """One split of the data. Client i owns rows `offsets[i]` to `offsets[i + 1]` of each field."""

    fields: Fields
    offsets: np.ndarray  # int64 [clients + 1]
    source_rows: np.ndarray | None = None  # [examples], each one's position in what was read

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of examples of each client, [clients]."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def client(self, index: int) -> dict[str, np.ndarray]:
        """The fields of the client with this index, as stored and so unscaled."""
        rows = slice(self.offsets[index], self.offsets[index + 1])
        return {name: column[rows] for name, column in self.fields.items()}

    def rows(self, clients: np.ndarray) -> np.ndarray:
        """The row numbers of the clients with these indices, one client after another."""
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
        test_sets: The fields of further test sets that belong to no client, by name.
        has_clients: False for examples that are yet to be partitioned, which one client named
            "all" holds until then.
        client_settings: The settings of `load_data` and `rearrange` that chose the clients, such
            as `partition`, where they were given. A run folder records them.
        is_public: Whether this is a named public data set, on which privacy's noise is seeded.
    """

    client_ids: np.ndarray
    splits: Mapping[str, Split]
    server_test: Fields | None = None
    num_classes: int | None = None
    label_names: tuple[str, ...] | None = None
    scaling: Scaling | None = None
    groups: np.ndarray | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: tuple[str, ...] = ()
    test_sets: Mapping[str, Fields] = field(default_factory=dict)
    has_clients: bool = True
    client_settings: Mapping[str, Any] = field(default_factory=dict)
    is_public: bool = False

    def __post_init__(self) -> None:
        ids = self.client_ids.tolist()
        checks.check_clients(ids, self.groups)
        if "train" not in self.splits:
            raise UsageError("The data has no split named 'train'.")
        trained, least = self.splits["train"].fields, NO_TOKEN * self.preprocessing.next_token
        classes = None if self.num_classes is None else range(least, self.num_classes)
        for name, split in self.splits.items():
            checks.check_split(name, split.fields, split.offsets, ids, trained, classes)
        if not (sizes := self.sizes).all():
            raise UsageError(f"Client {ids[int(sizes.argmin())]!r} has no examples.")
        if self.server_test is not None:
            checks.check_test_set(self.server_test, "The server's test set", trained, classes)
        for name, fields in self.test_sets.items():
            checks.check_test_set_name(name)
            checks.check_test_set(fields, f"The test set {name!r}", trained, classes)
            if not len(fields["y"]):
                raise UsageError(f"The test set {name!r} has no examples.")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(split)}" for name, split in self.splits.items())
        return f"FederatedData(clients={self.num_clients}, {sizes}, classes={self.num_classes})"

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        clients: ArrayLike | None = None,
        *,
        test: tuple[ArrayLike, ArrayLike] | Mapping[str, ArrayLike] | None = None,
        num_classes: int | None = None,
        **other_fields: ArrayLike,
    ) -> "FederatedData":
        """Groups examples by client into one split, "train". `rearrange` splits it further.

        Args:
            x: The inputs, [examples, ...]. Pictures in bytes reach the model divided by 255.
            y: The targets. Integers, booleans and text are classes; floats are for regression.
            clients: Each example's client, [examples]. Clients keep their order of appearance.
                Without clients, the examples are left for `rearrange` or `train` to partition.
            test: An official test set, as `(x, y)` or as its fields by name. It becomes
                `server_test`, and a partition also assigns it to the clients.
            num_classes: The number of classes. The default is the largest label plus one.
            other_fields: Further numbers for each example, such as `sensitive`.

        >>> FederatedData.from_arrays([0.0, 0.5, 1.0], [0, 1, 1], test=([0.2], [2]))
        FederatedData(clients=1, train=3, classes=3)
        """
        tables = [_as_fields({"x": x, "y": y, **other_fields})]
        count = len(tables[0]["y"])
        if not count:
            raise UsageError("The data has no examples.")
        owners = (
            Categorical.runs([POOLED_CLIENT], [count])
            if clients is None
            else Categorical.of(clients)
        )
        for name, column in tables[0].items():
            if len(column) != len(owners):
                counted = "y" if clients is None else "clients"
                raise UsageError(
                    f"The field {name!r} has {len(column)} rows, but `{counted}` has {len(owners)}."
                )
        if test is not None:
            tables.append(_as_test_fields(test, tables[0]))
        label_names, num_classes = _number_classes(tables, num_classes)
        rows = np.argsort(owners.codes, kind="stable")
        offsets = offsets_of(np.bincount(owners.codes, minlength=len(owners.names)))
        fitted, scaling = Preprocessing(label_names=label_names), None
        if are_pixels(tables[0]["x"], tables[0]["y"]):
            scale, shift = PIXEL_SCALES["unit"]
            fitted, scaling = fitted.with_scaling(scale, shift), Scaling(scale, shift)
        return cls(
            client_ids=as_ids(owners.names),
            splits={
                "train": Split(
                    {k: aligned_rows(v, rows) for k, v in tables[0].items()}, offsets, rows
                )
            },
            server_test=None if test is None else tables[1],
            num_classes=num_classes,
            label_names=label_names,
            scaling=scaling,
            preprocessing=fitted,
            has_clients=clients is not None,
        )

    @classmethod
    def from_clients(
        cls, clients: Mapping[Any, Mapping[str, ArrayLike]], *, num_classes: int | None = None
    ) -> "FederatedData":
        """Like `from_arrays`, from `{client id: {"x": ..., "y": ..., other fields}}`."""
        arrays = checks.as_client_arrays(clients)
        first = next(iter(arrays.values()))
        fields: dict[str, Any] = {
            name: np.concatenate([examples[name] for examples in arrays.values()]) for name in first
        }
        owners = np.repeat(list(arrays), [len(examples["y"]) for examples in arrays.values()])
        return cls.from_arrays(clients=owners, num_classes=num_classes, **fields)

    def recoded(self, change: Callable[[Fields], Fields], **others: Any) -> "FederatedData":
        """Returns this data with `change` applied to every split and test set, and `others` set."""
        return replace(
            self,
            splits={k: replace(one, fields=change(one.fields)) for k, one in self.splits.items()},
            server_test=self.server_test and change(self.server_test),
            test_sets={name: change(fields) for name, fields in self.test_sets.items()},
            **others,
        )

    def with_test_set(
        self, name: str, x: Any, y: ArrayLike | None = None, **other_fields: ArrayLike
    ) -> "FederatedData":
        """Returns this data with one more test set, scored as `NAME_test_accuracy` and so on.

        Args:
            name: Lower-case letters, digits and underscores.
            x: An array like the stored `x`, which gets the same scaling. Or raw rows for
                `preprocessing.apply`, if the data is a table or text. Or a whole Split.
            y: The targets. Text is looked up in `label_names`.
            other_fields: Further numbers for each example, such as `sensitive`.

        >>> data = FederatedData.from_arrays([0.0, 1.0], ["cat", "dog"])
        >>> data.with_test_set("night", [0.8], ["dog"]).test_sets["night"]["y"].tolist()
        [1]
        """
        checks.check_test_set_name(name)
        what, fitted, class_names = f"The test set {name!r}", self.preprocessing, self.label_names
        if name in self.test_sets:
            raise UsageError(f"The data has a test set named {name!r} already.")
        if isinstance(x, Split) == (y is not None):
            raise UsageError(f"{what} needs either `x` and `y`, or one Split.")
        if isinstance(x, Split):
            fields, class_names = {**x.fields, **_as_fields(other_fields)}, None
        else:
            is_table = isinstance(x, Mapping | str | os.PathLike) or hasattr(x, "columns")
            is_text = fitted.tokenizer and as_array(x, "x").dtype.kind in "USO"
            if is_text or (fitted.features and is_table):
                x = replace(fitted, scale=None).apply(x)
            fields = _as_fields({"x": x, "y": y, **other_fields})
            fields["x"] = fitted.fill_missing(fields["x"])
        if not len(fields["y"]):
            raise UsageError(f"{what} has no examples.")
        fields["x"] = coding.code_inputs(fields["x"], self.splits["train"].fields["x"], what)
        fields["y"] = self.code_labels(fields["y"], what, class_names)
        return replace(self, test_sets={**self.test_sets, name: fields})

    def code_labels(
        self, y: np.ndarray | Categorical, what: str, class_names: Sequence[str] | None
    ) -> Column:
        """Returns further targets in the form of the stored `y`.

        Args:
            y: Labels, or the targets of a regression.
            what: Names the examples in messages.
            class_names: The names to look labels up in. With None they are class numbers already.
        """
        trained = self.splits["train"].fields["y"]
        if self.num_classes is None:
            return coding.code_targets(y, trained, what)
        return coding.code_labels(y, trained, class_names, what)

    @property
    def num_clients(self) -> int:
        return len(self.client_ids)

    @property
    def sizes(self) -> np.ndarray:
        """Each client's number of examples in all splits together, [clients]."""
        sizes = {name: split.sizes for name, split in self.splits.items() if name != PUBLIC}
        if FINETUNE in sizes:  # it repeats the training examples of a client that has any
            sizes[FINETUNE] = sizes[FINETUNE] * (sizes["train"] == 0)
        return np.sum(list(sizes.values()), axis=0)

    @property
    def num_examples(self) -> int:
        """The number of the clients' examples in all splits."""
        return int(self.sizes.sum())

    @property
    def vocabulary(self) -> tuple[str, ...] | None:
        """The token that each id in `x` stands for, where `x` is text."""
        return self.preprocessing.vocabulary

    @property
    def vocab_size(self) -> int | None:
        """The number of token ids, those for padding and unknown words included."""
        return None if self.vocabulary is None else len(self.vocabulary)

    def marked_public(self, is_public: bool) -> "FederatedData":
        """This data with another `is_public`. It is neither checked nor hashed again."""
        if is_public == self.is_public:
            return self
        marked = copy.copy(self)
        object.__setattr__(marked, "is_public", is_public)
        return marked

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of all that training sees: clients, splits, test sets, tokenizer, scaling."""
        digest = hashlib.sha256(json.dumps([self.client_ids.tolist(), self.num_classes]).encode())
        for name, array in self._arrays():
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        for step in (self.preprocessing.tokenizer_json, self.scaling and self.scaling.resizing):
            digest.update(str(step or "").encode())
        return digest.hexdigest()

    def _arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        tables = {name: split.fields for name, split in self.splits.items()}
        tables["server"] = self.server_test or {}
        tables |= {f"test_sets/{name}": fields for name, fields in self.test_sets.items()}
        for name, fields in sorted(tables.items()):
            if name in self.splits:
                yield name, self.splits[name].offsets
            for key, column in sorted(fields.items()):
                parts = (column.tokens, column.starts) if isinstance(column, Windows) else (column,)
                yield from ((f"{name}/{key} {column.shape}", part) for part in parts)
        if self.scaling is not None:
            yield "scale", np.asarray(self.scaling.scale, np.float32)
            yield "shift", np.asarray(self.scaling.shift, np.float32)
        if (fitted := self.preprocessing).target_std is not None:
            yield "targets", np.asarray([fitted.target_mean, fitted.target_std], np.float32)


def check_data(data: Any) -> None:
    """Refuses an argument `data` that is no FederatedData."""
    check_kind("data", data, FederatedData, "a FederatedData, as from FederatedData.from_arrays")


def _as_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts each field to numbers, and labels that are text to a Categorical."""
    return {
        name: Categorical.of(values)
        if name == "y" and as_array(values, name).dtype.kind in "USO"
        else as_numbers(values, name)
        for name, values in given.items()
    }


def _as_test_fields(test: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the argument `test` of `from_arrays`, given the training examples' fields."""
    if isinstance(test, tuple | list) and len(test) == 2:
        test = {"x": test[0], "y": test[1]}
    if not isinstance(test, Mapping) or set(test) != set(trained):
        raise UsageError(
            "`test` must be a pair (x, y) or a dictionary, and have the training data's fields: "
            f"{', '.join(trained)}."
        )
    fields = _as_fields(test)
    if not len(fields["y"]):
        raise UsageError("`test` has no examples.")
    if isinstance(fields["y"], Categorical) != isinstance(trained["y"], Categorical):
        raise UsageError("The labels of `test` and `y` must both be text, or both be numbers.")
    return fields | {"x": coding.code_inputs(fields["x"], trained["x"], "`test`")}


def _number_classes(
    tables: list[dict[str, Any]], num_classes: int | None
) -> tuple[tuple[str, ...] | None, int | None]:
    """Puts class numbers into each table's "y", and returns the classes' names and their count."""
    names = None
    if isinstance(tables[0]["y"], Categorical):
        names = tuple(sorted({name for table in tables for name in table["y"].names}))
        for table in tables:
            table["y"] = table["y"].lookup({name: code for code, name in enumerate(names)})
    is_regression = tables[0]["y"].dtype.kind == "f" and num_classes is None
    for table in tables:
        table["y"] = table["y"].astype(np.float32) if is_regression else as_classes(table["y"])
    if is_regression:
        return None, None
    return names, num_classes or max(int(table["y"].max(initial=0)) for table in tables) + 1
