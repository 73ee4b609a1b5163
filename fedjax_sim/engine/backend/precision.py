"""Products and convolutions of bfloat16 factors, summed in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.rewriting import rewritten

_PRODUCTS = (lax.dot_general_p, lax.conv_general_dilated_p)


def in_bfloat16(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the float32 factors of its products and convolutions rounded to bfloat16."""
    return rewritten(function, [_bfloat16_factors])


def _bfloat16_factors(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    in_float32 = all(one.dtype == jnp.float32 for one in jaxprs.abstract(equation.invars))
    if equation.primitive not in _PRODUCTS or not in_float32:
        return None
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype("float32")}

    def product(*factors: jax.Array) -> jax.Array:
        return equation.primitive.bind(*(one.astype(jnp.bfloat16) for one in factors), **params)

    return product
