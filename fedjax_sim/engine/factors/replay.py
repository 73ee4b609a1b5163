"""Evaluates a traced function in which some matrices are Sums.

A linear operation on a Sum gives a Sum, and a product with one is taken term by term. Any other
operation gets the whole matrix, so the result is right for every function.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.factors.history import Factors, Filled
from fedjax_sim.engine.factors.sums import Product, Sum, Term, whole

Shapes = Collection[tuple[int, ...]]


def replay(jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any], shapes: Shapes) -> list[Any]:
    """The results of `jaxpr`, as arrays or Sums.

    Args:
        jaxpr, consts: The traced function.
        args: Its arguments, as arrays or Sums.
        shapes: A matrix product with a result of such a shape, or its transpose, is kept as its
            factors. It may be a weight's gradient.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [one.val if isinstance(one, Literal) else values[one] for one in atoms]

    for equation in jaxpr.eqns:
        results = _apply(equation, read(equation.invars), shapes)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, operands: list[Any], shapes: Shapes) -> list[Any]:
    has_sum = any(isinstance(one, Sum) for one in operands)
    made = (getattr(one.aval, "shape", ()) for one in equation.outvars)
    may_be_gradient = any(shape in shapes or shape[::-1] in shapes for shape in made)
    if not (has_sum or may_be_gradient):
        return _bind(equation, operands)
    if equation.primitive is primitives.jit_p:
        inner = equation.params["jaxpr"]
        return replay(inner.jaxpr, inner.consts, operands, shapes)
    result = None
    if all(
        one.dtype == jnp.float32 for one in jaxprs.abstract([*equation.invars, *equation.outvars])
    ):
        if equation.primitive is lax.dot_general_p:
            result = (_multiply if has_sum else _as_factors)(equation, *operands)
        elif has_sum:
            result = _linear(equation, operands)
    return _bind(equation, operands) if result is None else [result]


def _bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    return jaxprs.bind(equation, map(whole, operands))


def _linear(equation: JaxprEqn, operands: list[Any]) -> Sum | None:
    """The result of an operation that is linear in its matrices, or None for any other."""
    primitive, shapes = equation.primitive, [one.shape for one in jaxprs.abstract(equation.invars)]
    first, last = operands[0], operands[-1]
    if primitive in (lax.add_p, primitives.add_jaxvals_p, lax.sub_p) and shapes[0] == shapes[1]:
        second = Sum.of(last)
        return Sum.of(first) + (second.scaled(operator.neg) if primitive is lax.sub_p else second)
    if primitive is lax.add_p and any(map(_is_zero, equation.invars)):  # as Python's sum begins
        return first if isinstance(first, Sum) else last
    if primitive is lax.mul_p and () in shapes:
        scalar, matrix = (first, last) if shapes[0] == () else (last, first)
        return matrix.scaled(lambda scale: scale * scalar)
    if primitive is lax.div_p and shapes[1] == ():
        return first.scaled(lambda scale: jnp.divide(scale, last))
    if primitive is lax.neg_p:
        return first.scaled(operator.neg)
    if primitive is lax.transpose_p and tuple(equation.params["permutation"]) == (1, 0):
        return first.transposed()
    return None


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not jnp.ndim(atom.val) and bool(atom.val == 0)


def _multiply(equation: JaxprEqn, a: Any, b: Any) -> jax.Array | None:
    """The product of an array and a Sum, in either order, over one axis."""
    (a_axes, b_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    if batch_axes or len(a_axes) != 1 or isinstance(a, Sum) == isinstance(b, Sum):
        return None
    sides = [(a, a_axes[0]), (b, b_axes[0])]
    (x, x_axis), (matrix, axis) = sides if isinstance(b, Sum) else sides[::-1]
    x, matrix = jnp.moveaxis(x, x_axis, -1), matrix.transposed() if axis else matrix
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = matrix.multiply(rows, equation.params["precision"])
    result = result.reshape(*x.shape[:-1], matrix.shape[1])
    return result if isinstance(b, Sum) else jnp.moveaxis(result, -1, 0)


def _as_factors(equation: JaxprEqn, a: jax.Array, b: jax.Array) -> Sum | None:
    """A product that is a sum of outer products, with one row for each summed position."""
    (a_axes, b_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    if batch_axes or not a.ndim == b.ndim == len(a_axes) + 1:
        return None
    rows = math.prod(a.shape[axis] for axis in a_axes)

    def as_rows(x: jax.Array, summed: Sequence[int]) -> jax.Array:
        x = jnp.moveaxis(x, tuple(summed), tuple(range(len(summed))))
        return x.reshape(1, rows, x.shape[-1])

    factors = Factors(as_rows(a, a_axes), as_rows(b, b_axes), jnp.ones((1, rows), jnp.float32))
    product = Product(factors, Filled(), lambda: _bind(equation, [a, b])[0])
    return Sum(factors.shape, (Term(1.0, product),))
