"""Walking and editing traced programs, in the same way on every supported JAX."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params, primitives
from jax.interpreters.partial_eval import dce_jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations of a program, those inside calls, loops and branches included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """The variables among an equation's operands, which leaves out the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def split_by_dependence(
    sequence: Iterable[JaxprEqn], sources: Iterable[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations of `sequence` that depend on any variable of `sources`, and the others.

    Dependence may be indirect. Both lists keep the order of `sequence`.
    """
    reached, dependent, independent = set(sources), [], []
    for equation in sequence:
        if reached.isdisjoint(variables(equation.invars)):
            independent.append(equation)
        else:
            dependent.append(equation)
            reached.update(equation.outvars)
    return dependent, independent


def downstream(jaxpr: Jaxpr, sources: Iterable[Var]) -> Iterator[JaxprEqn]:
    """The equations that depend on the variables `sources`, each with its inner equations."""
    dependent, _ = split_by_dependence(jaxpr.eqns, sources)
    return equations(jaxpr.replace(eqns=dependent))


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


def bind(equation: JaxprEqn, operands: Iterable[Any]) -> list[Any]:
    """The results of an equation's operation on these operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def substitute(equation: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """An equation that computes the same variables by `function`, which must hold no arrays."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*abstract(equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@jax.jit
def uncosted(usual: jax.Array, changed: jax.Array) -> jax.Array:
    """Returns `changed`, but is counted at the FLOPs of computing `usual`.

    This keeps work that only the simulation does, such as injecting a fault, out of clients' costs.
    """
    return jnp.copy(changed)


def without_uncosted(equation: JaxprEqn) -> JaxprEqn:
    """Replaces a call of `uncosted` by its argument `usual`, and keeps any other equation."""
    if equation.primitive is not primitives.jit_p or equation.params["name"] != "uncosted":
        return equation
    return substitute(equation, lambda usual, changed: jnp.copy(usual))


@jax.jit(static_argnums=2)
def widened(weights: jax.Array, after: jax.Array, dtype: Any) -> jax.Array:
    """`weights` in `dtype`, which XLA may neither compute before `after` nor share between uses."""
    return jax.lax.optimization_barrier((weights, after))[0].astype(dtype)


def without_widened(equation: JaxprEqn) -> JaxprEqn:
    """For counting bytes: strips a call of `widened` of its values, which no row or lane owns."""
    if equation.primitive is not primitives.jit_p or equation.params["name"] != "widened":
        return equation
    return equation.replace(outvars=[], params={})


def abstract(variables: Any) -> list[jax.ShapeDtypeStruct]:
    """The shapes and types of a program's variables, with which to trace a function of them."""
    return [
        jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype, weak_type=one.aval.weak_type)
        for one in variables
    ]
