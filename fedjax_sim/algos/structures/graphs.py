"""The graphs of decentralized training, and averaging over them with Metropolis weights."""

import hashlib
import math
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.federation import Roster
from fedjax_sim.core.trees import Tree

_MOST_RANDOM_EDGES = 10**6


class Graph(NamedTuple):
    """A connected, undirected graph. Its nodes are the clients that train, in their order."""

    nodes: int
    edges: np.ndarray | None  # int [edges, 2], each once; None for the complete graph

    def neighbours(self, active: np.ndarray) -> np.ndarray:
        """For each active node the number of its active neighbours, and 0 for the others."""
        if self.edges is None:
            return active * (active.sum() - 1)
        return np.bincount(self.edges[active[self.edges].all(axis=1)].ravel(), None, self.nodes)

    def links(self) -> "Links | None":
        """Its edges as `mix` takes them."""
        if self.edges is None:
            return None
        degrees = self.neighbours(np.ones(self.nodes, bool))
        pairs = np.concatenate([self.edges, self.edges[:, ::-1]])
        weights = 1 / (1 + degrees[pairs].max(axis=1, initial=0))
        spare = (0, -len(pairs) % self.nodes if len(pairs) else 1)
        columns = (*pairs.T.astype(np.int32), weights)
        return Links(*(np.pad(one, spare).reshape(-1, self.nodes) for one in columns))


class Links(NamedTuple):
    """Each edge in both directions, in blocks as long as the nodes. Padding has the weight 0."""

    source: Any
    target: Any
    weight: Any


def mix(links: Links | None, active: jax.Array, values: Tree) -> Tree:
    """W x for arrays [nodes, ...]. The edges of a node that is not active join the diagonal."""

    def mixed(x: jax.Array) -> jax.Array:
        def rows(factors: jax.Array) -> jax.Array:
            return factors.reshape(-1, *[1] * (x.ndim - 1)).astype(x.dtype)

        if links is None:  # every weight is 1 / nodes
            pull = (rows(active) * x).sum(axis=0) - active.sum() * x
            return x + rows(active / len(x)) * pull.astype(x.dtype)

        # A block at a time, so that no array has a row for every edge.
        def add(total: jax.Array, block: Links) -> tuple[jax.Array, None]:
            weight = block.weight * active[block.source] * active[block.target]
            return total.at[block.target].add(
                rows(weight) * (x[block.source] - x[block.target])
            ), None

        return jax.lax.scan(add, x, links)[0]

    return jax.tree.map(mixed, values)


def topology_of(given: str | os.PathLike[str]) -> tuple[str, Callable[[Roster], Graph]]:
    """A text that stands for a topology, and a function that lays it over some clients."""
    check_kind("topology", given, str | os.PathLike, "a name or a file")
    name, colon, degree = (label := os.fspath(given)).partition(":")
    file = Path(label).expanduser()
    if name == "random" and not (degree.isdecimal() and int(degree)):
        raise UsageError(f"The topology {label!r} should read like random:4.")
    if is_file := name != "random" and (bool(colon) or name not in ("ring", "torus", "complete")):
        if not file.suffix and not file.exists():
            known = ["ring", "torus", "complete", "random:DEGREE", "a table's file"]
            check_choice("topology", label, known)
        try:
            label = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        except OSError as error:
            raise UsageError(f"Cannot read the topology {file}: {error.strerror}.") from None

    @lru_cache(1)
    def lay(roster: Roster) -> Graph:
        nodes = len(roster.trainers)
        if is_file:
            return _read(file, roster)
        if name == "random":
            return Graph(nodes, _random_regular(nodes, int(degree)))
        return Graph(nodes, None if name == "complete" else _lattice(nodes, name == "torus"))

    return label, lay


def _lattice(nodes: int, is_torus: bool) -> np.ndarray:
    """A ring, or the squarest grid whose rows and columns are rings."""
    rows = max(n for n in range(1, math.isqrt(nodes) + 1) if nodes % n == 0) if is_torus else 1
    if is_torus and rows == 1:
        raise UsageError(f"A torus needs rows and columns, and {nodes} nodes make only one row.")
    grid = np.arange(nodes).reshape(rows, -1)
    pairs = [np.stack([grid, np.roll(grid, 1, axis)], axis=-1).reshape(-1, 2) for axis in (0, 1)]
    return _simple(np.concatenate(pairs))


def _random_regular(nodes: int, degree: int) -> np.ndarray:
    """The same graph for every seed: a circulant one, whose edges swap ends at random."""
    if degree >= nodes or degree * nodes % 2 or (degree == 1 and nodes > 2):
        raise UsageError(
            f"No connected graph gives each of {nodes} nodes {degree} neighbours. The degree must "
            "be at least 2 and below the nodes, and one of the two must be even."
        )
    if degree * nodes > 2 * _MOST_RANDOM_EDGES:
        raise UsageError(f"A random graph can have at most {_MOST_RANDOM_EDGES:,} edges.")
    generator = np.random.default_rng([nodes, degree])
    order = generator.permutation(nodes)
    shifts = [*range(1, degree // 2 + 1), *[nodes // 2] * (degree % 2)]
    edges = _simple(np.concatenate([np.stack([order, np.roll(order, n)], 1) for n in shifts]))
    while degree > 2:  # a connected graph of degree 2 is a ring
        pairs = list(map(tuple, edges.tolist()))
        present = set(pairs)
        for i, j, flip in generator.integers(
            [len(pairs)] * 2 + [2], size=(3 * len(pairs), 3)
        ).tolist():
            (a, b), (c, d) = pairs[i], pairs[j][:: 1 - 2 * flip]
            one, other = (min(a, d), max(a, d)), (min(c, b), max(c, b))
            if len({a, b, c, d}) == 4 and one not in present and other not in present:
                present ^= {pairs[i], pairs[j], one, other}
                pairs[i], pairs[j] = one, other
        if not _components(nodes, edges := np.array(pairs)).any():
            break
    return edges


def _read(file: Path, roster: Roster) -> Graph:
    pairs, ids = roster.read_edges(file), roster.ids[roster.trainers]
    if len(idle := pairs[roster.sizes[pairs] == 0]):
        name = str(roster.ids[idle[0]])
        raise UsageError(f"{file} links the client {name!r}, which has no training examples.")
    edges = _simple(np.searchsorted(roster.trainers, pairs))
    if (parts := _components(len(ids), edges)).any():
        raise UsageError(
            f"The graph of {file} is not connected: no path leads from the client {str(ids[0])!r} "
            f"to {str(ids[parts.argmax()])!r}."
        )
    return Graph(len(ids), edges)


def _simple(pairs: np.ndarray) -> np.ndarray:
    """Each edge once, whatever its direction, and none from a node to itself."""
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)


def _components(nodes: int, edges: np.ndarray) -> np.ndarray:
    """The number of each node's connected component. The first node's is 0."""
    from scipy.sparse import coo_array, csgraph  # slow to load

    adjacency = coo_array((np.ones(len(edges)), edges.T), shape=(nodes, nodes))
    return csgraph.connected_components(adjacency, directed=False)[1]
