"""Evaluates a CNN's early layers on small blocks of rows, and its large dense layer on all rows.

On a CPU, a convolution's activations should stay in the cache, while a large matrix should be read
as seldom as possible. No single batch size suits both kinds of layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from fedjax_sim.core import jaxprs
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.cpu.products import LARGE_MATRIX


def is_worthwhile(equations: Sequence[JaxprEqn]) -> bool:
    """Whether a model's equations include both a convolution and a large dense layer."""
    convolves = any(one.primitive is lax.conv_general_dilated_p for one in equations)
    return convolves and any(map(_is_large_product, equations))


def map_blocks(forward: Callable[[Tree], Tree], blocks: Tree) -> Tree:
    """Computes `jax.vmap(forward)(blocks)`, block by block up to the first large dense layer.

    Args:
        forward: The model, as a function of one block of rows.
        blocks: Arrays of shape [blocks, rows, ...].
    """
    first_block = jax.tree.map(lambda a: a[0], blocks)
    traced, shapes = jax.make_jaxpr(forward, return_shape=True)(first_block)
    jaxpr, equations = traced.jaxpr, traced.jaxpr.eqns
    cut = next((at for at, one in enumerate(equations) if _is_large_product(one)), len(equations))
    while cut and equations[cut - 1].primitive is lax.reshape_p:
        cut -= 1  # inside the loop, flattening would keep the preceding pooling from vectorizing
    early, late = equations[:cut], equations[cut:]

    # The loop returns only values that differ between blocks. The late layers recompute the rest.
    per_block, shared = jaxprs.split_by_dependence(early, jaxpr.invars)
    varying = {*jaxpr.invars, *(result for one in per_block for result in one.outvars)}
    needed = jaxprs.variables([*(atom for one in late for atom in one.invars), *jaxpr.outvars])
    activations = [variable for variable in dict.fromkeys(needed) if variable in varying]

    def as_function(inputs: list[Var], body: list[JaxprEqn], outputs: Any) -> Callable[[Any], Any]:
        part = jaxpr.replace(invars=inputs, eqns=body, outvars=outputs)
        return lambda values: jax.core.eval_jaxpr(part, traced.consts, *values)

    values = lax.map(as_function(jaxpr.invars, early, activations), jax.tree.leaves(blocks))
    results = jax.vmap(as_function(activations, shared + late, jaxpr.outvars))(values)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_large_product(equation: JaxprEqn) -> bool:
    return (
        equation.primitive is lax.dot_general_p
        and jaxprs.abstract(equation.invars)[1].size >= LARGE_MATRIX
    )
