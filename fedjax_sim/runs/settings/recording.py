"""Settings as config.json and sweep.json hold them. Needs no JAX."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class Placeholder(str):
    """The name of a Python object in angle brackets, recorded because JSON cannot hold it."""


@dataclass(frozen=True, eq=False)
class Labelled:
    """An object with a name that tells it from others of its kind, as a grid needs."""

    value: Any
    label: str


def recorded(value: Any) -> Any:
    """A setting's value in JSON's types.

    >>> recorded({"rates": (0.1, 1), "schedule": max})
    {'rates': [0.1, 1], 'schedule': '<max>'}
    """
    if isinstance(value, Labelled):
        return Placeholder(f"<{value.label}>")
    if isinstance(value, Mapping):
        return {name: recorded(inner) for name, inner in value.items()}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return [recorded(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return Placeholder(f"<{name or type(value).__qualname__}>")


def holds_object(record: Any) -> bool:
    """Whether a result of `recorded` has a placeholder in it."""
    if isinstance(record, dict | list):
        return any(map(holds_object, record.values() if isinstance(record, dict) else record))
    return isinstance(record, Placeholder)


def unlabelled(value: Any) -> Any:
    """A setting's value as the user gave it."""
    if isinstance(value, Labelled):
        return value.value
    if isinstance(value, dict):
        return {name: unlabelled(inner) for name, inner in value.items()}
    return value
