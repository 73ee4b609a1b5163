"""Builds the algorithm that `algorithm`, `hparams` and settings such as `personal` describe."""

import inspect
import keyword
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import Any

from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.runs.hparams import UnknownHyperparameterError, parse_hparams
from fedjax_sim.runs.names import resolve
from fedjax_sim.runs.tramark import triggers


def make_algorithm(
    chosen: str | Algorithm | Callable[..., Algorithm],
    hparams: str | Mapping[str, Any] | None,
    settings: Mapping[str, Any],
    data: Callable[[], FederatedData] | None = None,
    rounds: int = 0,
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> Algorithm:
    """The algorithm from its name, its factory, or an object whose hyperparameters may change.

    Names joined by "+" are combined, and each takes the hyperparameters that it knows. One that
    several of them know is given as "moon.mu". With `data`, which is called only then, and
    `rounds`, "tramark" makes its own triggers. `defaults` are arguments for the factories of
    those names, where `hparams` gives none. `settings` are a RunConfig's `method_settings`.
    """
    given, arguments = parse_hparams(hparams), dict(settings)
    personal = arguments.pop("personal", None)
    if not isinstance(chosen, str):
        _check_arguments(arguments, given, [] if isinstance(chosen, Algorithm) else [chosen])
        method = _from_object(chosen, given | arguments)
        return method if personal is None else method + fedper(personal=personal)
    names = _names(chosen)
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
    if needs_data(chosen) and data is not None:
        factories["tramark"] = partial(triggers.tramark, data(), rounds)
    _check_arguments(arguments, given, factories.values())
    shares = _share_out(given | arguments, factories)
    built = (
        _build(name, factory, {**(defaults or {}).get(name, {}), **shares[name]})
        for name, factory in factories.items()
    )
    return reduce(operator.add, built)


def needs_data(chosen: Any) -> bool:
    """Whether `make_algorithm` needs the run's data to build this algorithm."""
    return isinstance(chosen, str) and "tramark" in _names(chosen)


def _check_arguments(
    settings: Mapping[str, Any], hparams: Mapping[str, Any], factories: Iterable[Any]
) -> None:
    """Refuses a setting that is an argument of none of the factories."""

    def takes(factory: Any, name: str) -> bool:
        return callable(factory) and name in inspect.signature(factory).parameters

    for name in settings:
        if name in hparams:
            raise UsageError(f"{name} is given twice: as a setting, and in hparams.")
        if not any(takes(factory, name) for factory in factories):
            owners = [owner for owner, factory in ALGORITHMS.items() if takes(factory, name)]
            raise UsageError(
                f"{name} is a setting of {', '.join(owners)}. Name one of those as the algorithm, "
                f"alone or as in fedprox+{owners[0]}. An Algorithm that is built already takes it "
                f"from its own call, as in {owners[0]}({name}=...)."
            )


def _names(chosen: str) -> list[str]:
    return [name.strip() for name in chosen.split("+")]


def _from_object(chosen: Any, given: Mapping[str, Any]) -> Algorithm:
    if isinstance(chosen, Algorithm):
        return chosen.with_hparams(**given) if given else chosen
    wanted = "a name, an Algorithm, or a function that returns one. compose makes one from a Part"
    check_kind("algorithm", chosen, Callable, wanted)
    name = getattr(chosen, "__name__", "The algorithm's factory")
    return _build(name, chosen, _share_out(given, {name: chosen})[name])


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
            message = f"{'+'.join(factories)} has no hyperparameter {key!r}. {offer}."
            raise UnknownHyperparameterError(message, key)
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
