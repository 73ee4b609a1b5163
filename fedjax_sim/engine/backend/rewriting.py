"""Replaces operations in a traced function by others.

The trace is edited after differentiation, so a rewrite serves every model and algorithm, and the
step that is costed and debugged stays as it was written.

A rule recognizes an operation by its primitive object, such as `lax.dot_general_p`, and never by
the primitive's name. If JAX renames a primitive, the rule then fails instead of matching nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun

from fedjax_sim.core import jaxprs

Rule = Callable[[JaxprEqn], Callable[..., Any] | None]
"""Maps an equation to a function of its operands that replaces it, or to None to keep it."""


def rewritten(function: Callable[..., Any], rules: Sequence[Rule]) -> Callable[..., Any]:
    """Returns `function` with each operation replaced by the first of `rules` that applies."""
    return edited(function, partial(_replaced, rules))


def rewritten_by_trace(
    function: Callable[..., Any], choose: Callable[[Jaxpr], Sequence[Rule]]
) -> Callable[..., Any]:
    """As `rewritten`, with the rules that `choose` gives for the function's whole trace."""
    return partial(_run, function, lambda jaxpr: partial(_replaced, choose(jaxpr)))


def _replaced(rules: Sequence[Rule], equation: JaxprEqn) -> JaxprEqn:
    for rule in rules:
        if replacement := rule(equation):
            return jaxprs.substitute(equation, replacement)
    return equation


def edited(
    function: Callable[..., Any], change: Callable[[JaxprEqn], JaxprEqn]
) -> Callable[..., Any]:
    """Returns `function` with `change` applied to each equation of its trace."""
    return partial(_run, function, lambda jaxpr: change)


def _run(function: Callable[..., Any], change_for: Callable[[Jaxpr], Any], *args: Any) -> Any:
    traced, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
    results = jaxpr_as_fun(jaxprs.edit(traced, change_for(traced.jaxpr)))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
