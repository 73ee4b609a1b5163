"""Reads the text of the setting `hparams`. Needs no JAX."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedjax_sim.core.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None}


class UnknownHyperparameterError(UsageError):
    """An algorithm was given a hyperparameter that it does not have."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


def parse_hparams(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """The hyperparameters by name, from text or from a mapping.

    >>> parse_hparams("mu=0.1,rates=0.1,1")
    {'mu': 0.1, 'rates': (0.1, 1)}
    """
    if not isinstance(given, str):
        return dict(given or {})
    found: dict[str, Any] = {}
    for entry in re.split(r",(?=\s*[\w.]+\s*=)", given) if given.strip() else ():
        name, _, value = (piece.strip() for piece in entry.partition("="))
        if not (all(word.isidentifier() for word in name.split(".")) and value):
            raise UsageError(f"hparams should read like mu=0.1,rho=0.05, and has {entry!r}.")
        if name in found:
            raise UsageError(f"hparams gives {name} twice.")
        values = tuple(_value(piece.strip()) for piece in value.split(","))
        found[name] = values if len(values) > 1 else values[0]
    return found


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)
