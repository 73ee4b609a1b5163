"""A client's local steps, with its large matrices held as factors.

Such a matrix is `scale * initial + history`. A step keeps that form if it only multiplies by the
matrix, and changes it by a linear combination of itself, its initial value and outer products. That
covers SGD with weight decay, a proximal term or clipping. Every other array stays as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

from fedjax_sim.core import trees
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.base import Backend
from fedjax_sim.engine.factors import history
from fedjax_sim.engine.factors.history import Factors, Filled
from fedjax_sim.engine.factors.replay import replay
from fedjax_sim.engine.factors.sums import Product, Sum, Term, whole

LARGE_MATRIX = 2**20  # the fewest entries of a matrix whose passes through memory bound a step
_SMALL_BATCH = 32  # rows; with more, the arithmetic on a history outweighs the passes that it saves


class _Stepped(NamedTuple):
    """A matrix after a step: `scale * initial + decay * history + new`."""

    scale: Any
    decay: Any
    new: Factors  # of one step


def may_pay(carry: Tree, steps: int, rows: int) -> bool:
    """Whether a carry has a matrix that is worth holding as factors for so many steps and rows."""
    return any(_pays(leaf, steps, rows) for leaf in jax.tree.leaves(carry))


class FactoredPass:
    """One client's pass. The step is traced once, and its trace decides which matrices are factors.

    Args:
        step: (the step's number, carry) -> the next carry.
        carry: The carry before the first step.
        room: The most steps that the pass may take.
        backend: Gives the kernel rewrites, and the blocks in which a history is read.

    Attributes:
        keeps_types: Whether the step gives a carry of the types that it takes. If not, the trace
            holds for the first step only, and `train` must not be called.
    """

    def __init__(
        self, step: Callable[[Any, Tree], Tree], carry: Tree, room: int, backend: Backend
    ) -> None:
        self._initial, self._structure = jax.tree.flatten(carry)
        self._room, self._backend = room, backend
        traced, after = jax.make_jaxpr(step, return_shape=True)(jnp.int32(0), carry)
        jaxpr, self._consts = traced.jaxpr, traced.consts
        self._jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        pairs = zip(jaxpr.invars[1:], jaxpr.outvars, strict=False)
        self._changing = [at for at, (old, new) in enumerate(pairs) if new is not old]
        self.keeps_types = _types(after) == _types(jax.eval_shape(lambda: carry))

    def train(
        self,
        loop: Callable[..., Tree],
        steps: jax.Array,
        takes: Callable[[jax.Array, Tree], jax.Array],
    ) -> Tree:
        """The carry after the pass, with Sums for the matrices.

        Args:
            loop: (body, start) -> as `lax.fori_loop` from 0, to at most the room.
            steps: The most that any client of the chunk takes.
            takes: (a step's number, its results) -> whether the client takes that step.
        """

        def advance(number: jax.Array, so_far: Tree) -> Tree:
            arrays, histories = so_far
            new, stepped = self._backend.accelerate_training(self._step)(number, arrays, histories)
            taken = takes(number, (new, histories))
            record = partial(_record, number, taken)
            written = {at: record(histories[at], one) for at, one in stepped.items()}
            return trees.where(taken, new, arrays), written

        start = self._start(self._prove())
        leaves = self._leaves(steps, *loop(advance, start))
        return jax.tree.unflatten(self._structure, leaves)

    def _prove(self) -> dict[int, int]:
        """The matrices that keep their form and gain by it, each with its rows in a step."""
        found = {}

        def try_step() -> None:
            large = [at for at in self._changing if _pays(self._initial[at], self._room, 1)]
            before = self._leaves(0, *self._start(dict.fromkeys(large, 1)))
            after = self._replay(jnp.int32(0), before)
            stepped = {at: _read_step(before[at], after[at]) for at in large}
            for at, value in enumerate(after):
                if stepped.get(at) is None:
                    whole(value)
            for at, one in stepped.items():
                if one is not None and _history(before[at]).computed is None:
                    found[at] = one.new.weights.size

        jax.eval_shape(try_step)
        return {at: n for at, n in found.items() if _pays(self._initial[at], self._room, n)}

    def _start(self, rows: dict[int, int]) -> tuple[dict[int, Any], dict[int, Factors]]:
        """The loop's start: each array that changes, or a matrix's scale; and the histories."""
        initial, block = self._initial, self._backend.history_block
        arrays = {at: jnp.float32(1) if at in rows else initial[at] for at in self._changing}
        return arrays, {
            at: history.empty(initial[at].shape, self._room, count, block)
            for at, count in rows.items()
        }

    def _leaves(
        self, steps: Any, arrays: dict[int, Any], histories: dict[int, Factors]
    ) -> list[Any]:
        """The leaves of the algorithm's carry after so many steps."""
        leaves = [arrays.get(at, leaf) for at, leaf in enumerate(self._initial)]
        for at, factors in histories.items():
            past = Product(factors, Filled(steps, self._backend.history_block))
            initial = self._initial[at]
            leaves[at] = Sum(initial.shape, (Term(arrays[at], initial), Term(1.0, past)))
        return leaves

    def _replay(self, number: jax.Array, leaves: list[Any]) -> list[Any]:
        shapes = {leaf.shape for leaf in leaves if isinstance(leaf, Sum)}
        return replay(self._jaxpr, self._consts, [number, *leaves], shapes)

    def _step(
        self, number: jax.Array, arrays: dict[int, Any], histories: dict[int, Factors]
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        before = self._leaves(number, arrays, histories)
        after = self._replay(number, before)
        stepped: dict[int, Any] = {at: _read_step(before[at], after[at]) for at in histories}
        new = {at: stepped[at].scale if at in stepped else whole(after[at]) for at in arrays}
        return new, stepped


def _pays(leaf: Any, steps: int, rows: int) -> bool:
    """Whether the factors are smaller than a large matrix, and by more if batches are large."""
    if jnp.ndim(leaf) != 2 or leaf.dtype != jnp.float32 or leaf.size < LARGE_MATRIX:
        return False
    return 0 < steps * rows * sum(leaf.shape) * max(1, rows / _SMALL_BATCH) <= leaf.size


def _types(tree: Tree) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _history(matrix: Sum) -> Product:
    return matrix.terms[1].source


def _read_step(before: Sum, after: Any) -> _Stepped | None:
    """What a step did to a matrix, or None if the result does not have the matrix's form."""
    scales, new = {id(term.source): 0.0 for term in before.terms}, []
    for term in Sum.of(after).terms:
        if id(term.source) in scales and not term.transposed:
            scales[id(term.source)] = term.scale
        elif isinstance(term.source, Product) and term.source.compute is not None:
            new.append(term.factors)
        else:
            return None
    if not new:
        return None
    scale, decay = (jnp.asarray(one, jnp.float32) for one in scales.values())
    return _Stepped(scale, decay, jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *new))


def _record(number: jax.Array, taken: jax.Array, past: Factors, stepped: _Stepped) -> Factors:
    """The history with one more step. A step that is not taken leaves its rows at zero."""
    new = trees.where(taken, stepped.new, trees.zeros_like(stepped.new))
    past = past.scaled(jnp.where(taken, stepped.decay, 1))
    return jax.tree.map(
        partial(lax.dynamic_update_slice_in_dim, start_index=number, axis=0), past, new
    )
