"""Walking and editing traced programs, in the same way on every supported JAX."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations of a program, those inside calls, loops and branches included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """Those of an equation's operands that are no literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def dependent(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """These variables of a program, and those that are computed from them."""
    reached = set(sources)
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def downstream(jaxpr: Jaxpr, sources: Iterable[Var]) -> Iterator[JaxprEqn]:
    """The equations that depend on these variables, with all that is inside them."""
    reached = dependent(jaxpr, sources)
    chosen = [one for one in jaxpr.eqns if not reached.isdisjoint(variables(one.invars))]
    return equations(jaxpr.replace(eqns=chosen))


def reads_arguments(function: Callable[..., Any], *args: Any) -> bool:
    """Whether any of the arguments goes into computing the function's result."""
    traced = jax.make_jaxpr(function)(*args).jaxpr
    return any(dce_jaxpr(traced, [True] * len(traced.outvars))[1])


def edit(jaxpr: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A program, open or closed, with `change` applied to each equation at every depth."""

    def inside(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return edit(value, change)
        return tuple(map(inside, value)) if type(value) is tuple else value

    if not isinstance(jaxpr, Jaxpr):  # a ClosedJaxpr, where that is a class of its own
        return jaxpr.replace(jaxpr=edit(jaxpr.jaxpr, change))
    return jaxpr.replace(
        eqns=[
            change(one.replace(params={name: inside(v) for name, v in one.params.items()}))
            for one in jaxpr.eqns
        ]
    )


def substitute(equation: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """An equation that computes the same variables by `function`, which must hold no arrays."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*abstract(equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@jax.jit
def uncosted(usual: jax.Array, changed: jax.Array) -> jax.Array:
    """`changed`, at the FLOPs of `usual`: for work that is the simulation's and no client's."""
    return jnp.copy(changed)


def without_uncosted(equation: JaxprEqn) -> JaxprEqn:
    """The equation, but `usual` in place of a call of `uncosted`."""
    if equation.params.get("name") != "uncosted":
        return equation
    return substitute(equation, lambda usual, changed: jnp.copy(usual))


def abstract(variables: Any) -> list[jax.ShapeDtypeStruct]:
    """Stand-ins with which to trace a function of these variables of a program."""
    return [
        jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype, weak_type=one.aval.weak_type)
        for one in variables
    ]
