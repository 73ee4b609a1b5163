"""A Stage: something that happens to any algorithm's updates on their way to the server's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.assembled import Assembled, hooks_of
from fedjax_sim.algos.compose.averaging import Parcel, compose
from fedjax_sim.core.algorithm import Algorithm, Aside
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import Check
from fedjax_sim.core.training import Schedule
from fedjax_sim.core.trees import Tree


class Place(IntEnum):
    """The order in which an update meets the stages, however they were added up."""

    FAULTS = auto()
    COMPRESSION = auto()
    ROBUST = auto()
    PRIVACY = auto()


class Stage(NamedTuple):
    """Privacy, compression, robust aggregation or faults, as a wrapper of any algorithm.

    Attributes:
        place: Its position among the stages.
        wrap: (inner, method) -> `inner` inside this stage. `method` is the bare method, and
            `inner` is the method inside the earlier stages, with this stage's hyperparameters.
        options: Its choices that are not hyperparameters. They become part of the algorithm's
            name, so that run folders record them.
        hparams, hparam_checks: As in `Algorithm`.
    """

    place: Place
    wrap: Callable[[Algorithm, Algorithm], Algorithm]
    options: str = ""
    hparams: Mapping[str, float | Schedule] = {}
    hparam_checks: Mapping[str, Check] = {}


@dataclass(frozen=True, kw_only=True, eq=False)
class Staged(Assembled):
    """A method inside some stages. `+` adds a stage, or adds to the method."""

    method: Algorithm | None  # None is FedAvg until a method is added
    stages: tuple[Stage, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.guarantee and (names := ", ".join(self.replaced())):
            raise UsageError(
                f"Replacing {names} could void the guarantee of {self.name}. Change the method "
                "first, and then add privacy to it."
            )

    def rebuild(self, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        others, stages = dict(hparams), []
        for stage in self.stages:
            own = {name: others.pop(name, old) for name, old in stage.hparams.items()}
            stages.append(stage._replace(hparams=own))
        return staged(*stages, method=self.method and self.method.with_hparams(**others))

    def __add__(self, other: Algorithm) -> Algorithm:
        if not isinstance(other, Algorithm):
            return NotImplemented
        self.check_addable()
        if isinstance(other, Staged):
            other.check_addable()
        method, stages = (other.method, other.stages) if isinstance(other, Staged) else (other, ())
        if self.method and method:
            method = self.method + method
        return staged(*self.stages, *stages, method=method or self.method)

    def __radd__(self, other: Algorithm) -> Algorithm:
        # Python tries this first when `other` is a plain Algorithm, whose own `+` would refuse.
        return self.__add__(other)


def staged(*stages: Stage, method: Algorithm | None = None) -> Algorithm:
    """`method` inside the stages. A stage that cannot go with it raises UsageError."""
    bare, places = method or compose(), [stage.place for stage in stages]
    wrapped = Algorithm(**hooks_of(bare))
    for stage in sorted(stages, key=lambda stage: stage.place):
        name = stage.place.name.lower()
        if places.count(stage.place) > 1:
            raise UsageError(f"The {name} stage is given twice.")
        if bare.pooled:
            refuse(name, bare, "it has no clients")
        label = f"{name}({stage.options})" if stage.options else name
        wrapped = replace(
            stage.wrap(_add_hparams(wrapped, stage), bare), name=f"{wrapped.name}+{label}"
        )
    return Staged(**hooks_of(wrapped), method=method, stages=stages)


def refuse(stage: str, method: Algorithm, reason: str) -> NoReturn:
    raise UsageError(f"{stage} cannot be combined with {method.name}: {reason}.")


def _add_hparams(inner: Algorithm, stage: Stage) -> Algorithm:
    for name in stage.hparams:
        if name in inner.hparams:
            raise UsageError(f"{inner.name} has a hyperparameter {name}, which is a stage's name.")
    return replace(
        inner,
        hparams={**inner.hparams, **stage.hparams},
        hparam_checks={**inner.hparam_checks, **stage.hparam_checks},
    )


def check_alterable(stage: str, method: Algorithm) -> None:
    """Refuses a method that would log false results if the server got anything but its updates."""
    if any(one.per_example for one in method.passes):
        refuse(stage, method, "the server's sums must match its clients' variables exactly")


def update_in(message: Tree) -> list[Any]:
    """The arrays that stages act on.

    In federated averaging these are the changes of the parameters, and not those of running
    statistics, where an error could turn a variance negative. In any other round they are all the
    real numbers that are sent.
    """
    leaves = jax.tree.leaves(_update(message), is_leaf=_is_whole)
    return [leaf for leaf in leaves if _is_update(leaf)]


def with_update(message: Tree, arrays: list[Any]) -> Tree:
    """`message` with these in the place of `update_in(message)`."""
    new = iter(arrays)
    update = jax.tree.map(
        lambda leaf: next(new) if _is_update(leaf) else leaf, _update(message), is_leaf=_is_whole
    )
    return _with(message, update)


def as_summed(message: Tree) -> Tree:
    """`message` with its update's whole numbers, such as signs, as real ones.

    The server's sum makes them so in any case, and a rule on that sum must not pass them over.
    """

    def real(leaf: Any) -> Any:
        if _is_whole(leaf) or jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return leaf
        return jnp.asarray(leaf, float)

    return _with(message, jax.tree.map(real, _update(message), is_leaf=_is_whole))


class Code:
    """The base of what stands in a message for one array of the update."""


def _update(message: Tree) -> Tree:
    return message.model.params if isinstance(message, Parcel) else message


def _with(message: Tree, update: Tree) -> Tree:
    if isinstance(message, Parcel):
        return message._replace(model=message.model._replace(params=update))
    return update


def _is_whole(node: Tree) -> bool:
    return isinstance(node, Aside | Code)


def _is_update(leaf: Any) -> bool:
    if _is_whole(leaf):
        return isinstance(leaf, Code)
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
