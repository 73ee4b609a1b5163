"""Runs any model on matrices that are never formed: adapted ones, and those stored in fewer bits.

The model is traced as if it had each matrix whole. A product x (W + s A B) in the trace is then
taken as x W + s (x A) B, so that no client has a matrix of its own, and a cohort under `vmap`
shares one product with W. Only where the model does something else with a matrix is it formed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, primitives

from fedjax_sim.core import jaxprs
from fedjax_sim.core.task import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """W in `dtype`, plus A B if it has an adapter. B includes the adapter's scale."""

    w: jax.Array  # [inputs..., outputs...], as it is stored
    dtype: Any = field(metadata={"static": True})
    adapter: tuple[jax.Array, jax.Array] | None = None

    def whole(self) -> jax.Array:
        if self.adapter is None:
            return self.w.astype(self.dtype)
        a, b = self.adapter
        return (self.w + (a @ b).reshape(self.w.shape)).astype(self.dtype)

    def times(self, x: jax.Array, product: JaxprEqn, position: int) -> jax.Array:
        """The result of a product that has this matrix at `position`, and `x` at the other."""

        def plain(x: jax.Array, w: jax.Array) -> jax.Array:
            return jaxprs.bind(product, [x, w] if position else [w, x])[0]

        def widening(x: jax.Array, w: jax.Array) -> jax.Array:
            return plain(x, jaxprs.widened(w, lax.stop_gradient(x), self.dtype))

        # The backward pass widens W again, or it would keep the wide copies of all layers.
        base = (plain if self.w.dtype == self.dtype else jax.checkpoint(widening))(x, self.w)
        if self.adapter is None:
            return base
        a, b = self.adapter
        a = a.reshape(*self.w.shape[: input_axes(product)], -1)
        narrow = lax.dot_general(x.astype(a.dtype), a, product.params["dimension_numbers"])
        return base + (narrow @ b).reshape(base.shape).astype(base.dtype)

    def multiplies(self, equation: JaxprEqn, position: int) -> bool:
        """Whether `times` can take an equation that has this matrix at `position`."""
        if self.adapter is None:
            return equation.primitive is lax.dot_general_p
        axes = position and input_axes(equation)
        return bool(axes) and math.prod(self.w.shape[:axes]) == len(self.adapter[0])


def apply_with_matrices(apply: Callable[..., Any], model: Model, *args: Any) -> Any:
    """`apply(model, *args)`, where some of the model's parameters may each be a Matrix."""
    given = {name: one for name, one in model.params.items() if isinstance(one, Matrix)}
    if not given:
        return apply(model, *args)

    def run(*arrays: jax.Array) -> Any:
        params = model.params | dict(zip(given, arrays, strict=True))
        return apply(Model(params, model.buffers), *args)

    wholes = [jax.ShapeDtypeStruct(one.w.shape, one.dtype) for one in given.values()]
    traced, shapes = jax.make_jaxpr(run, return_shape=True)(*wholes)
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(traced, *given.values()))


def input_axes(equation: JaxprEqn) -> int:
    """How many first axes of its last operand a dense layer's product sums over, or else 0."""
    if equation.primitive is not lax.dot_general_p:
        return 0
    (_, axes), (_, batch_axes) = equation.params["dimension_numbers"]
    _, matrix = jaxprs.abstract(equation.invars)
    is_dense = not batch_axes and sorted(axes) == list(range(len(axes))) and len(axes) < matrix.ndim
    return len(axes) if is_dense else 0


def _evaluate(traced: Any, *args: Any) -> list[jax.Array]:
    """The results of a traced function, of whose arguments some are each a Matrix."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [one.val if isinstance(one, Literal) else values[one] for one in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return [_whole(value) for value in read(jaxpr.outvars)]


def _results(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    for position, matrix in reversed(list(enumerate(operands))):
        if not isinstance(matrix, Matrix):
            continue
        if equation.primitive is primitives.jit_p:
            return _jitted(equation.params["jaxpr"])(*operands)
        is_exact = matrix.dtype.itemsize >= matrix.w.dtype.itemsize  # no cast has rounded it
        if equation.primitive is lax.convert_element_type_p and is_exact:
            return [replace(matrix, dtype=equation.params["new_dtype"])]
        if equation.primitive is lax.gather_p and matrix.adapter is None:
            return [jaxprs.bind(equation, [matrix.w, operands[1]])[0].astype(matrix.dtype)]
        if matrix.multiplies(equation, position):
            return [matrix.times(_whole(operands[1 - position]), equation, position)]
    return jaxprs.bind(equation, map(_whole, operands))


@lru_cache(maxsize=32)
def _jitted(traced: Any) -> Callable[..., list[jax.Array]]:
    """One function for all calls of a block, so that JAX transforms it once for all layers."""
    return jax.jit(partial(_evaluate, traced))


def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Matrix) else value
