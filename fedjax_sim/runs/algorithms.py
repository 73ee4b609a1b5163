"""Builds the algorithm that the settings `algorithm`, `hparams` and `personal` describe."""

import inspect
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.runs.names import resolve

_WORDS = {"true": True, "false": False, "none": None}


def make_algorithm(
    chosen: str | Algorithm, hparams: str | Mapping[str, Any] | None, personal: str | None
) -> Algorithm:
    """Names joined by "+" are combined, and each takes the hyperparameters that it knows."""
    given = parse_hparams(hparams) if isinstance(hparams, str) else dict(hparams or {})
    if isinstance(chosen, Algorithm):
        if given:
            raise UsageError("hparams goes with an algorithm's name, not with a built Algorithm.")
        return chosen if personal is None else chosen + fedper(personal=personal)
    names = [name.strip() for name in chosen.split("+")]
    if personal is not None:
        given["personal"] = personal
        names += [] if "fedper" in names else ["fedper"]
    factories = [resolve("algorithm", name, ALGORITHMS) for name in names]
    accepted = [inspect.signature(factory).parameters for factory in factories]
    known = [name for parameters in accepted for name in parameters]
    for name in given:
        if name not in known:
            offer = f"It has: {', '.join(known)}" if known else "It has none"
            raise UsageError(f"{chosen} has no hyperparameter {name!r}. {offer}.")
    built = []
    for name, factory, parameters in zip(names, factories, accepted, strict=True):
        own = {key: value for key, value in given.items() if key in parameters}
        try:
            inspect.signature(factory).bind(**own)
        except TypeError as error:
            raise UsageError(f"{name}: {error}. Give it in hparams.") from None
        built.append(factory(**own))
        if not isinstance(built[-1], Algorithm):
            raise UsageError(f"{name} must return an Algorithm, not {type(built[-1]).__name__}.")
    return reduce(operator.add, built)


def parse_hparams(text: str) -> dict[str, Any]:
    """Reads "mu=0.1,rates=0.1,1" as {"mu": 0.1, "rates": (0.1, 1)}."""
    found: dict[str, Any] = {}
    for entry in re.split(r",(?=\s*\w+\s*=)", text) if text.strip() else ():
        name, _, value = (piece.strip() for piece in entry.partition("="))
        if not (name.isidentifier() and value):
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
