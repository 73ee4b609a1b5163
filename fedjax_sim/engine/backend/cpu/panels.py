"""Keeps a wide weight matrix as several narrow panels while a client trains, on a CPU.

With a small batch, a large dense layer is bound by memory. Its forward product walks down columns,
a page of memory for each row, and its update rereads a batch of whole rows that is too large for
the first cache. Panels mend both. The step is not changed: its trace is replayed panel by panel.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.cpu.products import LARGE, THIN, stored

_WIDTH = 512
_COLUMNS = range(2 * _WIDTH, 8 * _WIDTH + 1, _WIDTH)  # few panels: each has kernels to compile
_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "integer_pow", "square", "sqrt"}
_ELEMENTWISE |= {"rsqrt", "abs", "sign", "max", "min", "select_n", "convert_element_type"}


class Panels(NamedTuple):
    """A matrix, cut between its columns."""

    parts: list[jax.Array]


def split(tree: Tree) -> Tree:
    """`tree`, with its large and wide matrices as Panels."""

    def cut(leaf: Any) -> Any:
        wide = jnp.ndim(leaf) == 2 and leaf.shape[1] in _COLUMNS
        if not (wide and leaf.size >= LARGE and leaf.dtype == jnp.float32):
            return leaf
        return Panels([leaf[:, at : at + _WIDTH] for at in range(0, leaf.shape[1], _WIDTH)])

    return jax.tree.map(cut, tree)


def joined(tree: Tree) -> Tree:
    """Undoes `split`."""
    return jax.tree.map(_whole, tree, is_leaf=_is_cut)


def by_panel(step: Callable[..., Tree]) -> Callable[..., Tree]:
    """`step`, which maps its first argument to another like it, for one that holds Panels."""

    def run(carry: Tree, *args: Any) -> Tree:
        leaves, structure = jax.tree.flatten(carry, is_leaf=_is_cut)
        if not any(map(_is_cut, leaves)):
            return step(carry, *args)
        traced = jax.make_jaxpr(lambda whole: step(whole, *args))(joined(carry))
        results = _replay(traced, list(map(_given, leaves)))
        return jax.tree.unflatten(
            structure,
            (
                Panels([new.panel(1, at) for at in range(len(old.parts))])
                if _is_cut(old)
                else new.whole
                for old, new in zip(leaves, results, strict=True)
            ),
        )

    return run


class _Value(NamedTuple):
    """A value in both forms. XLA drops whichever is not used, so any operation stays right."""

    whole: Any
    cut: Callable[[int, int], Any]  # (axis, number) -> that slice of the whole
    axis: int | None = None  # along which it lies in panels already

    def panel(self, axis: int, at: int) -> Any:
        broadcast = not jnp.ndim(self.whole) or self.whole.shape[axis] == 1
        return self.whole if broadcast else self.cut(axis, at)


def _is_cut(leaf: Any) -> bool:
    return isinstance(leaf, Panels)


def _whole(leaf: Any) -> Any:
    if not _is_cut(leaf):
        return leaf
    return jnp.stack(leaf.parts, axis=1).reshape(len(leaf.parts[0]), -1)  # fuses; concatenate won't


def _given(leaf: Any) -> _Value:
    whole = _whole(leaf)

    def cut(axis: int, at: int) -> Any:
        if _is_cut(leaf) and axis == 1:
            return leaf.parts[at]
        return lax.slice_in_dim(whole, at * _WIDTH, (at + 1) * _WIDTH, axis=axis)

    return _Value(whole, cut, 1 if _is_cut(leaf) else None)


def _replay(traced: ClosedJaxpr, inputs: list[_Value]) -> list[_Value]:
    jaxpr = traced.jaxpr
    given = [*map(_given, traced.consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Any) -> list[_Value]:
        return [_given(one.val) if isinstance(one, Literal) else values[one] for one in atoms]

    for equation in jaxpr.eqns:
        values |= zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True)
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "jit":
        return _replay(params["jaxpr"], operands)

    def bind(*args: Any) -> Any:
        with equation.ctx.manager:
            return primitive.bind(*args, **primitive.get_bind_params(params))

    whole = bind(*(one.whole for one in operands))
    if primitive.name in _ELEMENTWISE:
        axis = next((one.axis for one in operands if one.axis is not None), None)
        return [_Value(whole, cache(lambda *at: bind(*(o.panel(*at) for o in operands))), axis)]
    if primitive.name == "transpose":
        (source,), order = operands, list(params["permutation"])
        axis = None if source.axis is None else order.index(source.axis)
        return [_Value(whole, lambda axis, at: bind(source.panel(order[axis], at)), axis)]
    if primitive.name == "dot_general" and not params["dimension_numbers"][1][0]:
        return [_product(bind, whole, operands, params["dimension_numbers"][0])]
    return list(map(_given, whole if primitive.multiple_results else [whole]))


def _product(bind: Callable[..., Any], whole: Any, factors: list[_Value], summed: Any) -> _Value:
    """A matrix product. Where a factor lies in panels, it is a product for each of them."""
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
                return _given(jnp.concatenate([cut(axis, at) for at in numbers], axis))
            left, right = next(pair for pair in pairs if pair[side] == one.axis)
            terms = (bind(a.panel(left, at), b.panel(right, at)) for at in numbers)
            total = reduce(jnp.add, terms)
            return _given(stored(total) if total.ndim == 2 and len(total) <= THIN else total)
    return _Value(whole, cut)
