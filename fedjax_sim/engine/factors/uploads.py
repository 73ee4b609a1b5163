"""The sum of a chunk's messages from their factors, with no matrix for each client."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Upload
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.factors import history
from fedjax_sim.engine.factors.history import Factors, Filled
from fedjax_sim.engine.factors.replay import replay
from fedjax_sim.engine.factors.sums import Product, Sum, whole


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Terms:
    """The terms of one matrix in a message that are computed only for a whole chunk."""

    histories: list[Factors]
    scales: dict[int, Any]  # of the server's own matrices, by their position among its leaves
    shape: tuple[int, ...] = field(metadata={"static": True})


Deferred = dict[int, _Terms]
"""What a message lacks until it is summed, by the position of each leaf."""


def finish(
    end: Callable[[Tree], Upload], carry: Tree, server: Tree, *, summed: bool
) -> tuple[Upload, Deferred]:
    """`end(carry)` for a carry that may hold Sums.

    If the message is only `summed` over clients, the terms that are linear in a history or in a
    matrix of `server` are deferred. The message holds the other terms, or a scalar zero.
    """
    leaves, structure = jax.tree.flatten(carry)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Sum)]
    if not places:
        return end(carry), {}

    def with_matrices(*matrices: jax.Array) -> Upload:
        given = dict(zip(places, matrices, strict=True))
        return end(jax.tree.unflatten(structure, (given.get(*pair) for pair in enumerate(leaves))))

    abstract = [jax.ShapeDtypeStruct(leaves[at].shape, jnp.float32) for at in places]
    traced, shapes = jax.make_jaxpr(with_matrices, return_shape=True)(*abstract)
    results = replay(traced.jaxpr, traced.consts, [leaves[at] for at in places], ())
    upload = jax.tree.unflatten(jax.tree.structure(shapes), results)
    rest = jax.tree.map(whole, upload._replace(message=None))
    message, layout = jax.tree.flatten(upload.message)
    deferred: Deferred = {}
    for at, leaf in enumerate(message):
        if summed and isinstance(leaf, Sum):
            message[at], deferred[at] = _defer(leaf, server)
    return rest._replace(message=jax.tree.unflatten(layout, map(whole, message))), deferred


class Pending(NamedTuple):
    """What the sum of a chunk's messages lacks."""

    deferred: Deferred  # with a leading axis of lanes
    weights: jax.Array  # [lanes]
    delivered: jax.Array  # [lanes]
    steps: jax.Array  # the most that any lane took

    def in_full_shapes(self, total: Tree) -> Tree:
        """The sum of the messages that `finish` gave, with a matrix in place of a scalar zero."""
        leaves, layout = jax.tree.flatten(total)
        for at, terms in self.deferred.items():
            leaves[at] = jnp.broadcast_to(leaves[at], terms.shape)
        return jax.tree.unflatten(layout, leaves)

    def add_to(self, total: Tree, server: Tree, block_rows: int | None) -> Tree:
        """A running sum of messages plus these terms. The lanes' factors share one product."""

        # Selected and not multiplied by zero, so that a NaN which never arrives does no harm.
        @jax.vmap
        def weighted(weight: jax.Array, arrives: jax.Array, factors: Factors) -> Factors:
            return trees.where(arrives, factors.scaled(weight), trees.zeros_like(factors))

        leaves, layout = jax.tree.flatten(total)
        prepare = partial(weighted, self.weights, self.delivered)
        for at, terms in self.deferred.items():
            for source, scale in terms.scales.items():
                summed = jnp.where(self.delivered, self.weights * scale, 0).sum()
                leaves[at] += summed * jax.tree.leaves(server)[source]
            for factors in terms.histories:
                filled = Filled(self.steps, block_rows)
                leaves[at] = history.add_to(leaves[at], factors, filled, prepare)
        return jax.tree.unflatten(layout, leaves)


def _defer(matrix: Sum, server: Tree) -> tuple[Any, _Terms]:
    """What a client computes of a matrix in its message, and the other terms."""
    positions = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(server))}
    own, terms = jnp.zeros((), jnp.float32), _Terms([], {}, matrix.shape)
    for term in matrix.terms:
        if isinstance(term.source, Product) and term.source.computed is None:
            terms.histories.append(term.factors)
        elif id(term.source) in positions and not term.transposed:
            terms.scales[positions[id(term.source)]] = jnp.asarray(term.scale, jnp.float32)
        else:
            own += term.whole()
    return own, terms
