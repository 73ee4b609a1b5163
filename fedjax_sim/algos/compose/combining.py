"""Which parts may be combined, and what their hyperparameters are called in a combination."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import jax

from fedjax_sim.algos.compose.part import EXCLUSIVE_HOOKS, Part
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hooks import Hparams
from fedjax_sim.core.hparams import Check
from fedjax_sim.core.schedules import Schedule


def check(parts: Sequence[Part]) -> None:
    """Refuses parts that contradict each other, with the reason."""
    pairs = list(permutations(parts, 2))
    for a, b in pairs:
        if a.name == b.name:
            raise UsageError(f"{a.name} is given twice.")
    for a, b in pairs:
        for hook, reason in a.forbids.items():
            if _differs(b, a, hook):
                raise UsageError(f"{a.name} cannot be combined with {b.name}: {reason}.")
        if a.poll and b.weight and b.step:
            raise UsageError(
                f"{a.name} cannot be combined with {b.name}: its first exchange needs the clients' "
                "weights before they train."
            )
    for a, b in pairs:
        for hook, what in EXCLUSIVE_HOOKS.items():
            if getattr(a, hook) is not None and _differs(b, a, hook):
                raise UsageError(f"{a.name} cannot be combined with {b.name}: both set {what}.")
        for name, value in _defaults_among(a, parts).items():
            if _defaults_among(b, parts).get(name, value) != value:
                raise UsageError(
                    f"{a.name} cannot be combined with {b.name}: they have different defaults for "
                    f"{name}."
                )


def defaults(parts: Sequence[Part]) -> dict[str, Any]:
    """All the parts' defaults."""
    return {name: value for part in parts for name, value in _defaults_among(part, parts).items()}


def _defaults_among(part: Part, parts: Sequence[Part]) -> Mapping[str, Any]:
    """A part's defaults. An optimizer that comes with a rate yields to one that comes alone."""
    others = [one.defaults for one in parts if "client_lr" not in one.defaults]
    if "client_lr" in part.defaults and any("client_optimizer" in one for one in others):
        return {name: value for name, value in part.defaults.items() if name != "client_optimizer"}
    return part.defaults


def check_serverless(name: str, context: Context) -> None:
    """Refuses a server optimizer for a method in which local training is all there is."""
    if context.training.server_optimizer != "sgd":
        raise UsageError(f"{name} takes no step on the server, so it takes no server_optimizer.")


def hparams(parts: Sequence[Part]) -> dict[str, float | Schedule]:
    """All the parts' hyperparameters. A name that several use becomes "fedprox.mu", "moon.mu"."""
    return {_label(p, name, parts): value for p in parts for name, value in p.hparams.items()}


def hparam_checks(parts: Sequence[Part]) -> dict[str, Check]:
    """All the parts' checks, under the names that `hparams` gives."""
    return {
        _label(part, name, parts): check
        for part in parts
        for name, check in part.hparam_checks.items()
        if name in part.hparams
    }


def with_hparams(parts: Sequence[Part], values: Mapping[str, float | Schedule]) -> list[Part]:
    """Copies of the parts with `values`, whose names are those that `hparams` gives."""

    def changed(part: Part) -> dict[str, float | Schedule]:
        return {k: values.get(_label(part, k, parts), old) for k, old in part.hparams.items()}

    return [replace(part, hparams=changed(part)) for part in parts]


def hparams_for(
    part: Part, parts: Sequence[Part], values: Mapping[str, jax.Array]
) -> dict[str, jax.Array]:
    """A round's values, with `part`'s own under their plain names and every part's in full."""
    full = {f"{p.name}.{name}": values[_label(p, name, parts)] for p in parts for name in p.hparams}
    own = {name: full[f"{part.name}.{name}"] for name in part.hparams}
    return Hparams({**values, **full, **own})


def _label(part: Part, name: str, parts: Sequence[Part]) -> str:
    return f"{part.name}.{name}" if sum(name in p.hparams for p in parts) > 1 else name


def _differs(part: Part, other: Part, hook: str) -> bool:
    return getattr(part, hook) not in (None, getattr(other, hook))
