"""The precision of products and convolutions. Whatever their factors have, sums are in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fedjax_sim.core import jaxprs
from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend.rewriting import edited, rewritten

_PRODUCTS = (lax.dot_general_p, lax.conv_general_dilated_p)
AS_PYTORCH = "tensorfloat32_convolutions"  # and float32 for matrix products
_AS_PYTORCH = dict(zip(_PRODUCTS, (lax.Precision.HIGHEST, lax.Precision.HIGH), strict=True))


def resolve_precision(asked: str | None) -> str:
    """The precision that is asked for, or else JAX's own setting, or else PyTorch's default."""
    chosen = asked or jax.default_matmul_precision.value or AS_PYTORCH
    if chosen != AS_PYTORCH:
        try:
            with jax.default_matmul_precision(chosen):
                pass
        except ValueError:
            raise UsageError(
                f"precision must be float32, tensorfloat32 or {AS_PYTORCH}, not {chosen!r}."
            ) from None
    return chosen


def in_precision(function: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """`function`, with this precision for the products and convolutions that ask for none."""
    # One setting of JAX holds for both kinds of operation, so two precisions need an edit.
    differ = precision == AS_PYTORCH
    inner = edited(function, _as_pytorch) if differ else function

    def run(*args: Any) -> Any:
        with jax.default_matmul_precision(None if differ else precision):
            return inner(*args)

    return run


def _as_pytorch(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive not in _PRODUCTS or equation.params["precision"] is not None:
        return equation
    both = (_AS_PYTORCH[equation.primitive],) * 2
    return equation.replace(params=equation.params | {"precision": both})


def in_bfloat16(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the float32 factors of its products and convolutions rounded to bfloat16."""
    return rewritten(function, [_bfloat16_factors])


def _bfloat16_factors(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    in_float32 = all(one.dtype == jnp.float32 for one in jaxprs.abstract(equation.invars))
    if equation.primitive not in _PRODUCTS or not in_float32:
        return None
    fastest = (lax.Precision.DEFAULT,) * 2
    params = equation.params | {"precision": fastest, "preferred_element_type": jnp.dtype("f4")}

    def product(*factors: jax.Array) -> jax.Array:
        return equation.primitive.bind(*(one.astype(jnp.bfloat16) for one in factors), **params)

    return product
