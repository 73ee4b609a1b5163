"""The checks that every FederatedData passes. Each message names the client at fault."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.data.columns import Fields, as_array
from fedjax_sim.data.parts import FINETUNE, PUBLIC, SPLIT_NAMES

# The words that open the names of a run's own scores, such as global_test_accuracy.
_SCORE_PREFIXES = ("global", "finetuned", "eval", "train", "val", "test", "best")


def as_client_arrays(
    clients: Mapping[Any, Mapping[str, ArrayLike]],
) -> dict[str, dict[str, np.ndarray]]:
    """Converts each client's fields to arrays, and checks that all have the same shapes."""
    check_kind("clients", clients, Mapping, "a dict from each client's id to its fields")
    if not clients:
        raise UsageError("The data has no clients.")
    arrays: dict[str, dict[str, np.ndarray]] = {}
    for client, given in clients.items():
        name = str(client)
        check_kind(f"Client {name!r}", given, Mapping, "a dict of fields, as {'x': x, 'y': y}")
        if name in arrays:
            raise UsageError(f"The client id {name!r} is repeated.")
        try:
            fields = arrays[name] = {key: as_array(column, key) for key, column in given.items()}
        except UsageError as error:
            raise UsageError(f"Client {name!r}: {error}") from None
        _check_lengths(fields, f"Client {name!r}")
        if not len(fields["y"]):
            raise UsageError(f"Client {name!r} has no examples.")
        first = next(iter(arrays))
        if _shapes(fields) != _shapes(arrays[first]):
            raise UsageError(
                f"Client {name!r} has examples of shape {_shapes(fields)}, but client {first!r} "
                f"has {_shapes(arrays[first])}."
            )
    return arrays


def check_clients(ids: list[str], groups: np.ndarray | None) -> None:
    """Refuses an empty population, a repeated id, and a wrong number of groups."""
    if not ids:
        raise UsageError("The data has no clients.")
    if len(set(ids)) < len(ids):
        raise UsageError(f"The client id {Counter(ids).most_common(1)[0][0]!r} is repeated.")
    if groups is not None and len(groups) != len(ids):
        raise UsageError(f"There are {len(groups)} groups for {len(ids)} clients.")


def check_split(
    name: str,
    fields: Fields,
    offsets: np.ndarray,
    ids: list[str],
    trained: Fields,
    classes: range | None,
) -> None:
    """Refuses a split whose offsets, shapes or values are wrong. `trained` is the train split."""
    check_choice("split", name, (*SPLIT_NAMES, FINETUNE, PUBLIC))
    what = f"The {name} split"
    rows = _check_lengths(fields, what)
    if (
        len(offsets) != len(ids) + 1
        or offsets[0]
        or offsets[-1] != rows
        or np.diff(offsets).min() < 0
    ):
        raise UsageError(f"{what} needs {len(ids) + 1} offsets that rise from 0 to {rows}.")
    if (found := _shapes(fields)) != (shapes := _shapes(trained)):
        raise UsageError(f"{what} has examples of shape {found}, but training has {shapes}.")
    _check_values(fields, classes, partial(_owner, ids, offsets))


def check_test_set_name(name: str) -> None:
    """Refuses a name with which `NAME_test_accuracy` could be mistaken for another score."""
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise UsageError(
            "A test set's name must be a lower-case letter followed by lower-case letters, digits "
            f"and underscores, not {name!r:.60}."
        )
    words = name.split("_")
    if words[0] in _SCORE_PREFIXES or "test" in words:
        raise UsageError(
            f"A test set named {name!r} would have the score {name}_test_accuracy, which reads "
            f"like one of the run's own. Choose a name that does not hold the word test, and whose "
            f"first word is none of {', '.join(_SCORE_PREFIXES)}."
        )


def check_test_set(fields: Fields, what: str, trained: Fields, classes: range | None) -> None:
    """Refuses a test set of no client whose shapes or values do not fit the train split's."""
    _check_lengths(fields, what)
    found, shapes = _shapes(fields), _shapes(trained)
    if found["x"] != shapes["x"] or found["y"] != shapes["y"]:
        raise UsageError(f"{what} has examples of shape {found}, but training has {shapes}.")
    _check_values(fields, classes, lambda row: what)


def refuse_set_aside(split_names: Collection[str], action: str) -> None:
    """Refuses data with a finetune or public split, which `action` would lose or repeat."""
    if FINETUNE in split_names:
        raise UsageError(
            f"Cannot {action} data that has examples set aside for fine-tuning. "
            "Call set_aside last."
        )
    if PUBLIC in split_names:
        raise UsageError(f"Cannot {action} data that has public examples. Call with_public last.")


def _owner(ids: list[str], offsets: np.ndarray, row: int) -> str:
    return f"Client {ids[int(np.searchsorted(offsets, row, side='right')) - 1]!r}"


def _shapes(fields: Fields) -> dict[str, tuple[int, ...]]:
    return {name: tuple(column.shape[1:]) for name, column in fields.items()}


def _check_lengths(fields: Fields, what: str) -> int:
    if not {"x", "y"} <= set(fields):
        raise UsageError(f"{what} needs the fields 'x' and 'y', but has {sorted(fields)}.")
    lengths = {name: len(column) for name, column in fields.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"{what} has fields of different lengths: {lengths}.")
    return lengths["y"]


def _check_values(fields: Fields, classes: range | None, owner: Callable[[int], str]) -> None:
    for name, column in fields.items():
        if column.dtype.kind not in "biuf":
            raise UsageError(f"The field {name!r} must hold numbers, not {column.dtype}.")
        # A store was checked before it was written, and a second scan would read all of it.
        if isinstance(column, np.memmap) or column.dtype.kind != "f":
            continue
        if not (finite := np.isfinite(column[:])).all():
            row = int(np.argwhere(~finite)[0, 0])
            raise UsageError(f"{owner(row)} has a missing or infinite value in {name!r}.")
    if classes is not None:
        labels = fields["y"][:]
        if labels.dtype.kind == "f":
            raise UsageError(f"Labels of {classes.stop} classes must be integers, not floats.")
        if (outside := (labels < classes.start) | (labels >= classes.stop)).any():
            raise UsageError(
                f"{owner(int(np.argwhere(outside)[0, 0]))} has the label {labels[outside][0]}, "
                f"out of the range 0 to {classes.stop - 1}."
            )
