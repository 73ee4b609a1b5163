"""Builds the algorithm that the settings `algorithm`, `hparams` and `personal` describe."""

import inspect
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.runs.names import resolve
from fedjax_sim.runs.tramark import triggers

_WORDS = {"true": True, "false": False, "none": None}


def make_algorithm(
    chosen: str | Algorithm,
    hparams: str | Mapping[str, Any] | None,
    personal: str | None,
    data: Callable[[], FederatedData] | None = None,
    rounds: int = 0,
) -> Algorithm:
    """Names joined by "+" are combined, and each takes the hyperparameters that it knows.

    A hyperparameter that several of them know is given as "moon.mu". With `data`, which is called
    only then, and `rounds`, "tramark" makes its own triggers.
    """
    given = parse_hparams(hparams) if isinstance(hparams, str) else dict(hparams or {})
    if isinstance(chosen, Algorithm):
        if given:
            raise UsageError("hparams goes with an algorithm's name, not with a built Algorithm.")
        return chosen if personal is None else chosen + fedper(personal=personal)
    names = [name.strip() for name in chosen.split("+")]
    if personal is not None:
        if given.keys() & {"personal", "fedper.personal"}:
            raise UsageError("personal is given twice: as a setting, and in hparams.")
        given["fedper.personal"] = personal
        names += [] if "fedper" in names else ["fedper"]
    factories: dict[str, Callable[..., Any]] = {}
    for name in names:
        label = name.rpartition(":")[2]
        if label in factories:
            raise UsageError(f"{label} is given twice.")
        factories[label] = resolve("algorithm", name, ALGORITHMS)
        if not callable(factories[label]):
            raise UsageError(f"{name} must be a function that returns an Algorithm.")
    if "tramark" in names and data is not None:
        factories["tramark"] = partial(triggers.tramark, data(), rounds)
    shares = _share_out(given, factories)
    built = (_build(name, factory, shares[name]) for name, factory in factories.items())
    return reduce(operator.add, built)


def _share_out(
    given: Mapping[str, Any], factories: Mapping[str, Callable[..., Any]]
) -> dict[str, dict[str, Any]]:
    """Each factory's arguments."""
    offered = [
        (owner, argument)
        for owner, factory in factories.items()
        for argument in inspect.signature(factory).parameters
    ]
    shares: dict[str, dict[str, Any]] = {owner: {} for owner in factories}
    for key, value in given.items():
        prefix, _, name = key.rpartition(".")
        argument = f"{name}_" if keyword.iskeyword(name) else name  # lambda
        owners = [owner for owner, own in offered if own == argument and prefix in ("", owner)]
        if not owners:
            known = ", ".join(dict.fromkeys(own.removesuffix("_") for _, own in offered))
            offer = f"It has: {known}" if known else "It has none"
            raise UsageError(f"{'+'.join(factories)} has no hyperparameter {key!r}. {offer}.")
        if len(owners) > 1:
            spelled = " or ".join(f"{owner}.{name}" for owner in owners)
            raise UsageError(f"More than one method has a {name}. In hparams, write {spelled}.")
        if argument in shares[owners[0]]:
            raise UsageError(f"hparams gives {owners[0]}'s {name} twice.")
        shares[owners[0]][argument] = value
    return shares


def _build(name: str, factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Algorithm:
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise UsageError(f"{name}: {error}. Give it in hparams.") from None
    built = factory(**arguments)
    if not isinstance(built, Algorithm):
        raise UsageError(f"{name} must return an Algorithm, not {type(built).__name__}.")
    return built


def parse_hparams(text: str) -> dict[str, Any]:
    """Reads "mu=0.1,rates=0.1,1" as {"mu": 0.1, "rates": (0.1, 1)}."""
    found: dict[str, Any] = {}
    for entry in re.split(r",(?=\s*[\w.]+\s*=)", text) if text.strip() else ():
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
