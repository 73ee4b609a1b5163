"""Operations for hooks, which stay usable when a gradient is taken through whole rounds.

Each has the value and the FLOPs of the plain operation. Only the derivative differs. `jnp.where`
alone does not protect a derivative: the branch that is not taken gets a cotangent of zero, and zero
times an infinite slope is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from fedjax_sim.core import jaxprs

_Pair = tuple[jax.Array, jax.Array]


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of zero at zero.

    >>> float(jax.grad(sqrt)(0.0)), float(jax.grad(sqrt)(4.0))
    (0.0, 0.25)
    """
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> _Pair:
    root = sqrt(*primals)
    return root, tangents[0] * _reciprocal_or_zero(2 * root)


@jax.custom_jvp
def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """a / b for real a and b, with derivatives of zero where b is zero.

    >>> float(jax.grad(lambda b: jnp.where(b > 0, divide(1.0, b), 0))(0.0)) == 0
    True
    """
    return jnp.divide(a, b)


@divide.defjvp
def _divide_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    (a, b), (da, db) = primals, tangents
    reciprocal = _reciprocal_or_zero(b)
    return divide(a, b), (da - a * reciprocal * db) * reciprocal


@jax.custom_jvp
def stop_local_gradient(tree: Any) -> Any:
    """`jax.lax.stop_gradient` for the innermost derivative only, which is a client's gradient.

    A gradient through whole rounds still sees how `tree` depends on the model, and so it matches
    finite differences. With `stop_gradient` it would not.

    >>> local = jax.grad(lambda x: stop_local_gradient(x) * x)
    >>> float(local(3.0)), float(jax.grad(local)(3.0))
    (3.0, 1.0)
    """
    return tree


def _stop_local_gradient_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    # The rule returns the primal without calling the function, so outer derivatives see no stop.
    return primals[0], zero_from_primal(primals[0], symbolic_zeros=True)


stop_local_gradient.defjvp(_stop_local_gradient_jvp, symbolic_zeros=True)


def one_for_zero(rate: jax.Array) -> jax.Array:
    """A learning rate to divide an update by. A schedule may reach zero, and the update with it.

    >>> float(one_for_zero(jnp.array(0.0))), float(one_for_zero(jnp.array(0.5)))
    (1.0, 0.5)
    """
    return jaxprs.uncosted(rate, jnp.where(rate == 0, 1, rate))


def _reciprocal_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))
