"""The sum of a chunk's messages from their factors, with no matrix for each client."""

from collections.abc import Callable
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


class _Terms(NamedTuple):
    """The terms of one matrix in a message that are computed only for a whole chunk."""

    histories: list[Factors]
    scales: dict[int, Any]  # of the server's own matrices, by their position among its leaves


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


def complete(
    total: Tree,
    deferred: Deferred,
    server: Tree,
    weights: jax.Array,
    delivered: jax.Array,
    filled: Filled,
) -> Tree:
    """The weighted sum of a chunk's messages, with one product for all of its lanes.

    Args:
        total: The weighted sum of the messages as `finish` gave them.
        deferred: What those messages lack, with a leading axis of lanes.
        server: As given to `finish`.
        weights, delivered: Each lane's weight, and whether its upload arrives.
        filled: How much of the histories the chunk has written.
    """

    # Selected and not multiplied by zero, so that a NaN which never arrives does no harm.
    @jax.vmap
    def weighted(weight: jax.Array, arrives: jax.Array, factors: Factors) -> Factors:
        return trees.where(arrives, factors.scaled(weight), trees.zeros_like(factors))

    leaves, layout = jax.tree.flatten(total)
    for at, (histories, scales) in deferred.items():
        for factors in histories:
            leaves[at] += history.matrix(factors, filled, partial(weighted, weights, delivered))
        for source, scale in scales.items():
            summed = jnp.where(delivered, weights * scale, 0).sum()
            leaves[at] += summed * jax.tree.leaves(server)[source]
    return jax.tree.unflatten(layout, leaves)


def _defer(matrix: Sum, server: Tree) -> tuple[Any, _Terms]:
    """What a client computes of a matrix in its message, and the other terms."""
    positions = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(server))}
    own, terms = jnp.zeros((), jnp.float32), _Terms([], {})
    for term in matrix.terms:
        if isinstance(term.source, Product) and term.source.computed is None:
            terms.histories.append(term.factors)
        elif id(term.source) in positions and not term.transposed:
            terms.scales[positions[id(term.source)]] = jnp.asarray(term.scale, jnp.float32)
        else:
            own += term.whole()
    return own, terms
