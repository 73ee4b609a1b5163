"""Splits into train, val and test. Each gives every example a part, or -1 to leave it out.

`clients` is each example's client index, and `fractions` has two or three entries. Everything is
vectorized, because a population may have a million clients.
"""

from collections.abc import Sequence

import numpy as np

from fedjax_sim.data.parts import TEST, TRAIN, VAL

LEFT_OUT = -1


def by_example(
    clients: np.ndarray,
    fractions: Sequence[float],
    rng: np.random.Generator,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Splits each client at random, and in proportion to its classes if `labels` is given.

    A client with fewer examples than there are parts is left out.
    """
    key = rng.random(len(clients))
    if labels is not None:
        # Spreading each class evenly over [0, 1) makes any cut take its share of the class.
        cells = np.unique(clients * (int(labels.max()) + 1) + labels, return_inverse=True)[1]
        sizes = np.bincount(cells)
        key = (ranks(cells, key) + rng.random(len(sizes))[cells]) / sizes[cells]
    return _cut(clients, ranks(clients, key), fractions)


def in_order(clients: np.ndarray, fractions: Sequence[float], gap: int = 0) -> np.ndarray:
    """Gives each client's first examples to training, and skips `gap` before each later part.

    A client that would have an empty part is left out.
    """
    return _cut(clients, ranks(clients), fractions, gap)


def by_client(
    clients: np.ndarray, fractions: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Holds out whole clients."""
    distinct, index = np.unique(clients, return_inverse=True)
    return by_example(np.zeros(len(distinct), np.int64), fractions, rng)[index]


def by_key(
    clients: np.ndarray, keys: np.ndarray, fractions: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Keeps the examples that share a key (a patient) in one part, even across clients.

    The fractions count keys. They hold within each client that has enough keys, and among the
    remaining keys together.
    """
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    owners = clients[first]
    owners = np.where(np.bincount(owners)[owners] < len(fractions), owners.max() + 1, owners)
    parts = by_example(owners, fractions, rng)
    return np.where(parts == LEFT_OUT, TRAIN, parts).astype(np.int8)[index]


def ranks(groups: np.ndarray, key: np.ndarray | None = None) -> np.ndarray:
    """Each element's position within its group, by `key` or else in the order given."""
    order = np.argsort(groups, kind="stable") if key is None else np.lexsort((key, groups))
    sizes = np.bincount(groups)
    result = np.empty(len(groups), np.int64)
    result[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return result


def _cut(
    clients: np.ndarray, rank: np.ndarray, fractions: Sequence[float], gap: int = 0
) -> np.ndarray:
    sizes = np.bincount(clients)
    names = (TRAIN, TEST) if len(fractions) == 2 else (TRAIN, VAL, TEST)
    parts = np.full(len(clients), LEFT_OUT, np.int8)
    whole = np.ones(len(sizes), bool)
    end = np.zeros_like(sizes)
    for index, share in enumerate(np.cumsum(fractions) / sum(fractions)):
        begin = end + (gap if index else 0)
        # Rounded down as in LEAF, but so that this part and each later one gets an example.
        wanted = np.floor(share * sizes + 1e-6).astype(np.int64)
        end = np.minimum(np.maximum(wanted, end + 1), sizes - (len(names) - 1 - index))
        whole &= end > begin
        parts[(rank >= begin[clients]) & (rank < end[clients])] = names[index]
    parts[~whole[clients]] = LEFT_OUT
    return parts
