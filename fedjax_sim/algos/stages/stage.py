"""A Stage: a wrapper that changes any algorithm's updates before the server's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.composite import Composite, fields_of
from fedjax_sim.algos.compose.hooks import Payload
from fedjax_sim.core.algorithm import Algorithm, Aside, check_addend
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import Check
from fedjax_sim.core.passes import changed
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.trees import Tree


class Kind(IntEnum):
    """The kinds of stage, in the order in which they act on an update, however they were added."""

    FAULTS = auto()
    COMPRESSION = auto()
    ROBUST = auto()
    COLLUSION = auto()  # around the robust rule, and so before it on the server
    SECURE_AGGREGATION = auto()
    PRIVACY = auto()
    STRUCTURE = auto()  # a method that changes who trains what, and when: a buffer, a graph, tiers


class Stage(NamedTuple):
    """Privacy, compression, robust aggregation or faults, as a wrapper of any algorithm.

    Attributes:
        kind: Decides its position among the stages.
        wrap: (inner, method) -> `inner` inside this stage. `method` is the bare method, and
            `inner` is the method inside the earlier stages, with this stage's hyperparameters.
        options: Its choices that are not hyperparameters. They become part of the algorithm's
            name, so that run folders record them. A STRUCTURE has its method's name instead.
        hparams, hparam_checks: As in `Algorithm`.
    """

    kind: Kind
    wrap: Callable[[Algorithm, Algorithm], Algorithm]
    options: str = ""
    hparams: Mapping[str, float | Schedule] = {}
    hparam_checks: Mapping[str, Check] = {}


@dataclass(frozen=True, kw_only=True, eq=False)
class Staged(Composite):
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
        check_addend(other)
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
    bare = method or compose()
    kinds = {kind: Kind.FAULTS if kind is Kind.COLLUSION else kind for kind in Kind}
    wrapped = Algorithm(**fields_of(bare))
    for stage in sorted(stages, key=lambda stage: stage.kind):
        name = kinds[stage.kind].name.lower()
        is_structure = stage.kind is Kind.STRUCTURE
        if sum(kinds[one.kind] is kinds[stage.kind] for one in stages) > 1:
            if is_structure:
                raise UsageError(f"{bare.name} has two methods that set the structure of a round.")
            raise UsageError(f"The {name} stage is given twice.")
        if bare.pooled:
            refuse(name, bare, "it has no clients")
        label = f"{name}({stage.options})" if stage.options else name
        name = wrapped.name if is_structure else f"{wrapped.name}+{label}"
        wrapped = replace(stage.wrap(_add_hparams(wrapped, stage), bare), name=name)
    return Staged(**fields_of(wrapped), method=method, stages=stages)


def refuse(stage: str, method: Algorithm, reason: str) -> NoReturn:
    """Raises the UsageError for a stage that cannot be combined with `method`."""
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
    """Refuses a method whose results would be false if a stage altered its updates."""
    if any(one.per_example for one in method.passes):
        refuse(stage, method, "the server's sums must match its clients' variables exactly")


def with_client(inner: Algorithm, change: Callable[[Client], Client]) -> Algorithm:
    """`inner`, whose passes and `end` are given `change(client)` in place of the client."""
    passes = tuple(
        replace(one, begin=changed(one.begin, change), step=changed(one.step, change))
        for one in inner.passes
    )
    poll = inner.poll and inner.poll._replace(report=changed(inner.poll.report, change))
    return replace(inner, passes=passes, end=changed(inner.end, change), poll=poll)


def update_arrays(message: Tree) -> list[Any]:
    """The arrays that stages act on.

    In federated averaging these are the changes of the parameters, and not those of running
    statistics, where an error could turn a variance negative. In any other round they are all the
    real numbers that are sent.
    """
    leaves = jax.tree.leaves(_update(message), is_leaf=_is_opaque)
    return [leaf for leaf in leaves if _is_update(leaf)]


def with_update_arrays(message: Tree, arrays: list[Any]) -> Tree:
    """`message` with `arrays` in place of `update_arrays(message)`."""
    new = iter(arrays)
    update = jax.tree.map(
        lambda leaf: next(new) if _is_update(leaf) else leaf, _update(message), is_leaf=_is_opaque
    )
    return _with(message, update)


def as_floats(message: Tree) -> Tree:
    """`message` with the integer arrays of its update, such as signs, converted to floats.

    The server's weighted sum converts them in any case, so a stage must not skip them.
    """

    def real(leaf: Any) -> Any:
        if _is_opaque(leaf) or jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return leaf
        return jnp.asarray(leaf, float)

    return _with(message, jax.tree.map(real, _update(message), is_leaf=_is_opaque))


class EncodedArray:
    """The base class of an encoding that replaces one array of the update in a message."""


def _update(message: Tree) -> Tree:
    return message.model.params if isinstance(message, Payload) else message


def _with(message: Tree, update: Tree) -> Tree:
    if isinstance(message, Payload):
        return message._replace(model=message.model._replace(params=update))
    return update


def _is_opaque(node: Tree) -> bool:
    return isinstance(node, Aside | EncodedArray)


def _is_update(leaf: Any) -> bool:
    if _is_opaque(leaf):
        return isinstance(leaf, EncodedArray)
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
