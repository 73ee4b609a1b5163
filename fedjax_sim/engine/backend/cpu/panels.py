"""Keeps a wide weight matrix as several narrow panels while a client trains, on a CPU.

With a small batch, a large dense layer is bound by memory. The forward product reads the matrix by
columns, which touches a page of memory for each row, and the update rereads a batch of whole rows
that is too large for the L1 cache. Narrow panels avoid both. The local step needs no change,
because its trace is replayed panel by panel.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, primitives

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.cpu.products import LARGE_MATRIX, SMALL_BATCH, materialize

_WIDTH = 512
_COLUMNS = range(2 * _WIDTH, 8 * _WIDTH + 1, _WIDTH)  # few panels: each has kernels to compile
_ELEMENTWISE = {
    *(lax.add_p, primitives.add_jaxvals_p, lax.sub_p, lax.neg_p, lax.mul_p, lax.div_p),
    *(lax.integer_pow_p, lax.square_p, lax.sqrt_p, lax.rsqrt_p, lax.abs_p, lax.sign_p),
    *(lax.max_p, lax.min_p, lax.select_n_p, lax.convert_element_type_p),
}


class Panels(NamedTuple):
    """A matrix as a list of panels, which are blocks of adjacent columns."""

    parts: list[jax.Array]


def split(tree: Tree) -> Tree:
    """Returns `tree` with each large and wide matrix replaced by its Panels."""

    def cut(leaf: Any) -> Any:
        wide = jnp.ndim(leaf) == 2 and leaf.shape[1] in _COLUMNS
        if not (wide and leaf.size >= LARGE_MATRIX and leaf.dtype == jnp.float32):
            return leaf
        return Panels([leaf[:, at : at + _WIDTH] for at in range(0, leaf.shape[1], _WIDTH)])

    return jax.tree.map(cut, tree)


def joined(tree: Tree) -> Tree:
    """Undoes `split`."""
    return jax.tree.map(_whole, tree, is_leaf=_is_panels)


def by_panel(step: Callable[..., Tree]) -> Callable[..., Tree]:
    """Adapts a local step to a carry that holds Panels.

    Args:
        step: (carry, *args) -> the next carry, where the carry holds whole matrices.
    """

    def run(carry: Tree, *args: Any) -> Tree:
        leaves, structure = jax.tree.flatten(carry, is_leaf=_is_panels)
        if not any(map(_is_panels, leaves)):
            return step(carry, *args)
        traced = jax.make_jaxpr(lambda whole: step(whole, *args))(joined(carry))
        results = _replay(traced, list(map(_as_value, leaves)))
        return jax.tree.unflatten(
            structure,
            (
                Panels([new.panel(1, at) for at in range(len(old.parts))])
                if _is_panels(old)
                else new.whole
                for old, new in zip(leaves, results, strict=True)
            ),
        )

    return run


class _Value(NamedTuple):
    """A value of the replayed step, both whole and in panels.

    An operation with no form for panels reads `whole`, and XLA drops whichever form is unused.
    """

    whole: Any
    cut: Callable[[int, int], Any]  # (axis, number) -> that slice of the whole
    axis: int | None = None  # the axis along which the value is stored in panels, if any

    def panel(self, axis: int, at: int) -> Any:
        broadcast = not jnp.ndim(self.whole) or self.whole.shape[axis] == 1
        return self.whole if broadcast else self.cut(axis, at)


def _is_panels(leaf: Any) -> bool:
    return isinstance(leaf, Panels)


def _whole(leaf: Any) -> Any:
    if not _is_panels(leaf):
        return leaf
    # XLA fuses this form with its consumer, but not a concatenation.
    return jnp.stack(leaf.parts, axis=1).reshape(len(leaf.parts[0]), -1)


def _as_value(leaf: Any) -> _Value:
    whole = _whole(leaf)

    def cut(axis: int, at: int) -> Any:
        if _is_panels(leaf) and axis == 1:
            return leaf.parts[at]
        return lax.slice_in_dim(whole, at * _WIDTH, (at + 1) * _WIDTH, axis=axis)

    return _Value(whole, cut, 1 if _is_panels(leaf) else None)


def _replay(traced: ClosedJaxpr, inputs: list[_Value]) -> list[_Value]:
    jaxpr = traced.jaxpr
    given = [*map(_as_value, traced.consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Any) -> list[_Value]:
        return [_as_value(one.val) if isinstance(one, Literal) else values[one] for one in atoms]

    for equation in jaxpr.eqns:
        values |= zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True)
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    primitive, params = equation.primitive, equation.params
    if primitive is primitives.jit_p:
        return _replay(params["jaxpr"], operands)

    def bind(*args: Any) -> Any:
        with equation.ctx.manager:
            return primitive.bind(*args, **primitive.get_bind_params(params))

    whole = bind(*(one.whole for one in operands))
    if primitive in _ELEMENTWISE:
        axis = next((one.axis for one in operands if one.axis is not None), None)
        return [_Value(whole, cache(lambda *at: bind(*(o.panel(*at) for o in operands))), axis)]
    if primitive is lax.transpose_p:
        (source,), order = operands, list(params["permutation"])
        axis = None if source.axis is None else order.index(source.axis)
        return [_Value(whole, lambda axis, at: bind(source.panel(order[axis], at)), axis)]
    if primitive is lax.dot_general_p and not params["dimension_numbers"][1][0]:
        return [_product(bind, whole, operands, params["dimension_numbers"][0])]
    return list(map(_as_value, whole if primitive.multiple_results else [whole]))


def _product(bind: Callable[..., Any], whole: Any, factors: list[_Value], summed: Any) -> _Value:
    """A matrix product, as one product for each panel if a factor is stored in panels."""
    (a, b), pairs = factors, list(zip(*summed, strict=True))
    free = [
        (side, axis)
        for side, one in enumerate(factors)
        for axis in range(jnp.ndim(one.whole))
        if axis not in summed[side]
    ]

    @cache
    def cut(axis: int, at: int) -> Any:
        side, own = free[axis]
        return bind(a.whole, b.panel(own, at)) if side else bind(a.panel(own, at), b.whole)

    for side, one in enumerate(factors):
        if one.axis is not None:
            numbers = range(one.whole.shape[one.axis] // _WIDTH)
            if (side, one.axis) in free:
                axis = free.index((side, one.axis))
                return _as_value(jnp.concatenate([cut(axis, at) for at in numbers], axis))
            left, right = next(pair for pair in pairs if pair[side] == one.axis)
            terms = (bind(a.panel(left, at), b.panel(right, at)) for at in numbers)
            total = reduce(jnp.add, terms)
            is_small_batch = total.ndim == 2 and len(total) <= SMALL_BATCH
            return _as_value(materialize(total) if is_small_batch else total)
    return _Value(whole, cut)
