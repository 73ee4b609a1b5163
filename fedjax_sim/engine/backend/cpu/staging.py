"""Runs a model's early layers on a few rows at a time, and its large dense layer on many.

On a CPU, a convolution's activations should stay in the cache, while a large matrix should be read
as seldom as can be. No one batch size suits both.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from fedjax_sim.core import jaxprs
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.cpu.products import LARGE


def pays(equations: list[JaxprEqn]) -> bool:
    """Whether a model has both kinds of layer."""
    convolves = any(one.primitive.name == "conv_general_dilated" for one in equations)
    return convolves and any(map(_is_large, equations))


def staged(function: Callable[[Tree], Tree], pieces: Tree) -> Tree:
    """`jax.vmap(function)(pieces)`, but as a loop up to its first product with a large matrix."""
    one = jax.tree.map(lambda a: a[0], pieces)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(one)
    program, leaves = traced.jaxpr, jax.tree.leaves(pieces)
    inputs = program.invars
    cut = next((at for at, e in enumerate(program.eqns) if _is_large(e)), len(program.eqns))
    while cut and program.eqns[cut - 1].primitive.name == "reshape":
        cut -= 1  # inside the loop, flattening would keep the pooling before it from vectorizing
    before, late = program.eqns[:cut], program.eqns[cut:]
    varying = jaxprs.dependent(program.replace(eqns=before), inputs)
    fixed = [one for one in before if varying.isdisjoint(jaxprs.variables(one.invars))]
    used = jaxprs.variables([*(v for e in late for v in e.invars), *program.outvars])
    kept = [variable for variable in dict.fromkeys(used) if variable in varying]

    def part(takes: list[Var], equations: list[JaxprEqn], gives: Any) -> Callable[[Any], Any]:
        cut_out = program.replace(invars=takes, eqns=equations, outvars=gives)
        return lambda values: jax.core.eval_jaxpr(cut_out, traced.consts, *values)

    early = lax.map(part(inputs, before, kept), leaves)
    results = jax.vmap(part(kept, fixed + late, program.outvars))(early)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_large(equation: JaxprEqn) -> bool:
    return (
        equation.primitive.name == "dot_general"
        and jaxprs.abstract(equation.invars)[1].size >= LARGE
    )
