"""The checks that every FederatedData passes. Each message names the client at fault."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.prepare.pool import FINETUNE, SPLIT_NAMES

if TYPE_CHECKING:
    from fedjax_sim.data.federated import Column, FederatedData

MAX_CLASSES = 1_000_000
MAX_ID_LENGTH = 256  # an array of text gives every entry the room of the longest


def as_ids(names: Sequence[str]) -> np.ndarray:
    """The names of clients or of their groups as an array."""
    if len(longest := max(names, key=len, default="")) > MAX_ID_LENGTH:
        raise UsageError(f"The name {longest[:40]!r}... is over {MAX_ID_LENGTH} characters long.")
    return np.array(names, dtype=str)


def as_array(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as an array with one row an example."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UsageError(f"The rows of the field {name!r} differ in length.") from None
    if array.ndim == 0:
        raise UsageError(f"The field {name!r} needs one row for each example.")
    return array


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as numbers: float32 for floats, and for integers that JAX's int32 would wrap."""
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


def as_classes(labels: np.ndarray) -> np.ndarray:
    """Whole-numbered labels, which some sources write as 4.0, as int32."""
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


def as_alike_clients(
    clients: Mapping[Any, Mapping[str, ArrayLike]],
) -> dict[str, dict[str, np.ndarray]]:
    """Each client's fields as arrays, once they are known to fit together."""
    if not clients:
        raise UsageError("The data has no clients.")
    arrays: dict[str, dict[str, np.ndarray]] = {}
    for client, given in clients.items():
        name = str(client)
        if name in arrays:
            raise UsageError(f"The client id {name!r} is repeated.")
        try:
            own = arrays[name] = {key: as_array(column, key) for key, column in given.items()}
        except UsageError as error:
            raise UsageError(f"Client {name!r}: {error}") from None
        _check_lengths(own, f"Client {name!r}")
        if not len(own["y"]):
            raise UsageError(f"Client {name!r} has no examples.")
        first = next(iter(arrays))
        if _shapes(own) != _shapes(arrays[first]):
            raise UsageError(
                f"Client {name!r} has examples of shape {_shapes(own)}, but client {first!r} has "
                f"{_shapes(arrays[first])}."
            )
    return arrays


def check_data(data: "FederatedData") -> None:
    """Refuses data that would train wrongly or not at all."""
    ids = data.client_ids.tolist()
    if not ids:
        raise UsageError("The data has no clients.")
    if len(set(ids)) < len(ids):
        raise UsageError(f"The client id {Counter(ids).most_common(1)[0][0]!r} is repeated.")
    if data.groups is not None and len(data.groups) != len(ids):
        raise UsageError(f"There are {len(data.groups)} groups for {len(ids)} clients.")
    if "train" not in data.splits:
        raise UsageError("The data has no split named 'train'.")
    shapes = _shapes(data.splits["train"].fields)
    for name, split in data.splits.items():
        check_choice("split", name, (*SPLIT_NAMES, FINETUNE))
        what = f"The {name} split"
        rows = _check_lengths(split.fields, what)
        offsets = split.offsets
        if (
            len(offsets) != len(ids) + 1
            or offsets[0]
            or len(split) != rows
            or split.sizes.min() < 0
        ):
            raise UsageError(f"{what} needs {len(ids) + 1} offsets that rise from 0 to {rows}.")
        if (own := _shapes(split.fields)) != shapes:
            raise UsageError(f"{what} has examples of shape {own}, but training has {shapes}.")
        _check_values(split.fields, data.num_classes, partial(_owner, ids, offsets))
    if not (sizes := data.sizes).all():
        raise UsageError(f"Client {ids[int(sizes.argmin())]!r} has no examples.")
    if data.server_test is not None:
        what = "The server's test set"
        _check_lengths(data.server_test, what)
        if (own := _shapes(data.server_test))["x"] != shapes["x"]:
            raise UsageError(f"{what} has examples of shape {own}, but training has {shapes}.")
        _check_values(data.server_test, data.num_classes, lambda row: what)


def refuse_set_aside(data: "FederatedData", action: str) -> None:
    """For what knows only train, val and test, and would lose or repeat the other examples."""
    if FINETUNE in data.splits:
        raise UsageError(
            f"Cannot {action} data that has examples set aside for fine-tuning. "
            "Call set_aside last."
        )


def _owner(ids: list[str], offsets: np.ndarray, row: int) -> str:
    return f"Client {ids[int(np.searchsorted(offsets, row, side='right')) - 1]!r}"


def _shapes(fields: Mapping[str, "Column"]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(column.shape[1:]) for name, column in fields.items()}


def _check_lengths(fields: Mapping[str, "Column"], what: str) -> int:
    if not {"x", "y"} <= set(fields):
        raise UsageError(f"{what} needs the fields 'x' and 'y', but has {sorted(fields)}.")
    lengths = {name: len(column) for name, column in fields.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"{what} has fields of different lengths: {lengths}.")
    return lengths["y"]


def _check_values(
    fields: Mapping[str, "Column"], num_classes: int | None, owner: Callable[[int], str]
) -> None:
    for name, column in fields.items():
        if column.dtype.kind not in "biuf":
            raise UsageError(f"The field {name!r} must hold numbers, not {column.dtype}.")
        # A store was checked before it was written, and a second scan would read all of it.
        if isinstance(column, np.memmap) or column.dtype.kind != "f":
            continue
        if not (finite := np.isfinite(column[:])).all():
            row = int(np.argwhere(~finite)[0, 0])
            raise UsageError(f"{owner(row)} has a missing or infinite value in {name!r}.")
    if num_classes is not None:
        labels = fields["y"][:]
        if labels.dtype.kind == "f":
            raise UsageError(f"Labels of {num_classes} classes must be integers, not floats.")
        if (outside := (labels < 0) | (labels >= num_classes)).any():
            raise UsageError(
                f"{owner(int(np.argwhere(outside)[0, 0]))} has the label {labels[outside][0]}, "
                f"out of the range 0 to {num_classes - 1}."
            )
