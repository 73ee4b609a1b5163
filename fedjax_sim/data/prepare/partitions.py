"""Partitions: ways to assign pooled examples to clients.

Each takes the labels, [examples], and returns each example's client, [examples], so no example
can be used twice. No partition redraws, so the time is bounded whatever the settings.
"""

from collections.abc import Callable

import numpy as np

from fedjax_sim.core.errors import UsageError

_MAX_CELLS = 200_000_000  # clients x classes, which the label-skewed partitions hold as a table


def partition(
    name: str,
    argument: float | None,
    labels: np.ndarray,
    num_clients: int,
    rng: np.random.Generator,
    min_size: int = 1,
) -> np.ndarray:
    """Returns each example's client under the partition `name`, [examples].

    Args:
        name, argument: The partition, as `parse_partition` gives it.
        labels: Each example's class or target.
        num_clients: The number of clients.
        rng: The source of all draws.
        min_size: The fewest examples that a client may get.
    """
    if num_clients * min_size > len(labels):
        raise UsageError(
            f"{len(labels):,} examples cannot give {num_clients:,} clients at least {min_size} "
            "each. Lower --num_clients" + (" or --min_samples." if min_size > 1 else ".")
        )
    if name == "iid":
        return rng.permutation(len(labels)) % num_clients
    assert argument is not None
    if name == "quantity":
        spare = len(labels) - num_clients * min_size
        sizes = min_size + _apportion(spare, rng.dirichlet(np.full(num_clients, argument)))
        return rng.permutation(np.repeat(np.arange(num_clients), sizes))
    if labels.dtype.kind == "f" or labels.ndim != 1:
        raise UsageError(
            f"--partition={name} needs one class for each example. For this task use iid or "
            "quantity:ALPHA."
        )
    labels = np.unique(labels, return_inverse=True)[1]
    totals = np.bincount(labels)
    if num_clients * len(totals) > _MAX_CELLS:
        raise UsageError(f"--partition={name} allows {_MAX_CELLS:,} clients x classes at most.")
    counts = _BY_LABEL[name](totals, num_clients, argument, rng)
    if name.startswith("dirichlet"):
        _top_up(counts, min_size)
    elif (smallest := counts.sum(axis=1).min()) < min_size:
        raise UsageError(
            f"--partition={name}:{argument} leaves a client with {smallest} examples, and each "
            f"needs {min_size}. Lower --num_clients or --min_samples."
        )
    return _assign_rows(labels, counts, rng)


def assign_like_training(
    labels: np.ndarray,
    train_labels: np.ndarray,
    train_clients: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Assigns test examples to clients, so that their label mix follows that of training.

    Each client gets the same share of a class as it has in training. A class that no client trains
    on, and examples without a single class, are assigned in proportion to the clients' sizes.

    Args:
        labels: The test examples' labels.
        train_labels, train_clients: Each training example's label and client.
        rng: The source of all draws.
    """
    sizes = np.bincount(train_clients)
    if labels.dtype.kind == "f" or labels.ndim != 1:
        return rng.permutation(np.repeat(np.arange(len(sizes)), _apportion(len(labels), sizes)))
    clients = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        held = np.bincount(train_clients[train_labels == label], minlength=len(sizes))
        counts = _apportion(len(rows), held if held.any() else sizes, rng.random())
        clients[rows] = np.repeat(np.arange(len(sizes)), counts)
    return clients


# The functions below return how many examples of each class each client gets, [clients, classes].


def _dirichlet(totals: np.ndarray, n: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Divides each class by its own draw from Dirichlet(alpha), so clients' sizes differ too."""
    shares = rng.dirichlet(np.full(n, alpha), len(totals))
    columns = [_apportion(total, shares[c], rng.random()) for c, total in enumerate(totals)]
    return np.stack(columns, axis=1)


def _capped(totals: np.ndarray, n: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """As `_dirichlet`, but a client that has reached the mean size gets no further class."""
    counts = np.zeros((n, len(totals)), np.int64)
    sizes = np.zeros(n, np.int64)
    for label, total in enumerate(totals):
        # A Dirichlet draw with some shares zeroed and the rest renormalised is a Dirichlet draw
        # over the rest. Drawing that directly cannot underflow to all zeros.
        below = np.flatnonzero(sizes < totals.sum() / n)
        shares = rng.dirichlet(np.full(len(below), alpha))
        counts[below, label] = _apportion(total, shares, rng.random())
        sizes += counts[:, label]
    return counts


def _by_client(totals: np.ndarray, n: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Clients of equal size, each with a label mix from Dirichlet(alpha) over the classes."""
    counts = np.zeros((n, len(totals)), np.int64)
    left = totals.copy()
    for client, size in enumerate(_apportion(int(totals.sum()), np.ones(n))):
        mix = rng.dirichlet(np.full(len(totals), alpha))
        while need := size - counts[client].sum():  # each pass fills the client or empties a class
            weights = mix * (left > 0)
            if weights.sum() < 1e-12:
                mix[left > 0] = rng.dirichlet(np.full(np.count_nonzero(left), alpha))
                weights = mix * (left > 0)
            taken = np.minimum(_apportion(need, weights, rng.random()), left)
            counts[client] += taken
            left -= taken
    return counts


def _shards(totals: np.ndarray, n: int, k: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is cut into shards, and each client draws k, so it has at most k classes."""
    shards = n * int(k)
    if not len(totals) <= shards <= totals.sum():
        raise UsageError(
            f"--partition=shards:{k} on {n} clients makes {shards} shards. There must be at least "
            f"one for each of the {len(totals)} classes, and at most one for each of the "
            f"{totals.sum():,} examples."
        )
    cuts = 1 + _apportion(shards - len(totals), totals - 1, 0.5)
    sizes = [_apportion(total, np.ones(cut)) for total, cut in zip(totals, cuts, strict=True)]
    counts = np.zeros((n, len(totals)), np.int64)
    cells = rng.permutation(shards) % n, np.repeat(np.arange(len(totals)), cuts)
    np.add.at(counts, cells, np.concatenate(sizes))
    return counts


def _classes(totals: np.ndarray, n: int, k: float, rng: np.random.Generator) -> np.ndarray:
    """Each client has exactly k classes, and a class is shared equally among those who have it."""
    k, classes = int(k), len(totals)
    if k > classes or n * k < classes:
        raise UsageError(
            f"--partition=classes:{k} cannot be met: the data has {classes} classes, and each must "
            f"go to one of the {n} clients. Choose K from {-(-classes // n)} to {classes}."
        )
    holds = np.zeros((n, classes), bool)
    holders = np.zeros(classes, np.int64)
    for client in range(n):
        # The least used classes first, in random order, passing over those that have run out.
        chosen = np.lexsort((rng.random(classes), holders, holders >= totals))[:k]
        holds[client, chosen] = True
        holders[chosen] += 1
    if (holders > totals).any():
        raise UsageError(
            f"--partition=classes:{k} cannot be met: the rarest class has {totals.min()} examples, "
            f"too few for {n} clients to have {k} classes each. Lower K or --num_clients."
        )
    return np.stack([_apportion(total, holds[:, c]) for c, total in enumerate(totals)], axis=1)


_BY_LABEL: dict[str, Callable[[np.ndarray, int, float, np.random.Generator], np.ndarray]] = {
    "dirichlet": _dirichlet,
    "dirichlet_capped": _capped,
    "dirichlet_client": _by_client,
    "shards": _shards,
    "classes": _classes,
}


def _apportion(total: int, weights: np.ndarray, offset: float = 0.5) -> np.ndarray:
    """Whole numbers that sum to `total`, each within one of its share by `weights`."""
    if not total:
        return np.zeros(len(weights), np.int64)  # the weights may be all zero too
    cumulative = np.cumsum(weights, dtype=np.float64)
    offset = min(max(offset, 1e-6), 1 - 1e-6)  # so that rounding error never moves an exact cut
    cuts = np.floor(cumulative / cumulative[-1] * total + offset).astype(np.int64)
    return np.diff(cuts, prepend=0)


def _top_up(counts: np.ndarray, min_size: int) -> None:
    """Moves examples from the largest clients to those below `min_size`.

    The usual remedy, drawing again until all are large enough, may never end for a small alpha.
    """
    sizes = counts.sum(axis=1)
    for client in np.flatnonzero(sizes < min_size):
        while sizes[client] < min_size:
            donor = sizes.argmax()
            label = counts[donor].argmax()
            moved = min(min_size - sizes[client], sizes[donor] - min_size, counts[donor, label])
            counts[[donor, client], label] += -moved, moved
            sizes[[donor, client]] += -moved, moved


def _assign_rows(labels: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n, classes = counts.shape
    by_label = np.lexsort((rng.random(len(labels)), labels))
    clients = np.empty(len(labels), np.int64)
    clients[by_label] = np.repeat(np.tile(np.arange(n), classes), counts.T.ravel())
    return clients
