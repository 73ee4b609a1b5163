"""Swaps the operations that XLA runs slowly for equal ones that it runs fast.

This edits the traced step after differentiation, so it serves every model and algorithm, and the
step that is costed and debugged stays as it was written.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.kernels import convolutions, pooling, products


def accelerated(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """`function` with the operations that suit a platform. It is no longer differentiable."""

    def change(equation: JaxprEqn) -> JaxprEqn:
        for family in (convolutions, pooling, products):
            if replacement := family.faster(equation, platform):
                return jaxprs.substitute(equation, replacement)
        return equation

    def run(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        results = jaxpr_as_fun(jaxprs.edit(traced, change))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run
