"""Generated data: LEAF's set as its code makes it, as its paper describes it, and FedProx's.

The generators use NumPy's legacy RandomState, whose stream is frozen. In `leaf`, the order of the
draws is part of the definition: it reproduces LEAF's published set bit for bit.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import TABLE_SETTINGS, DataConfig
from fedjax_sim.data.pool import Pool

LEAF_SEED = 931231
MAX_VALUES = 2**30

_TYPICAL_SIZE = 100  # examples on a client

Clients = Iterator[tuple[np.ndarray, np.ndarray]]  # each one's x in float64, and its labels


def leaf(
    num_clients: int = 1000,
    num_classes: int = 5,
    num_features: int = 60,
    num_clusters: int = 1,
    seed: int = LEAF_SEED,
) -> Clients:
    """The generator in LEAF's repository. Its latent size is the number of clusters."""
    sizes = _leaf_sizes(num_clients, num_features, seed)
    rng = np.random.RandomState(seed)
    basis = rng.standard_normal((num_features + 1, num_classes, num_clusters))
    centres = [rng.normal(rng.normal(), 1, num_clusters) for _ in range(num_clusters)]
    for size in sizes:
        centre = centres[int(rng.random_sample() * num_clusters)]
        x = _features(rng, rng.normal(rng.normal(), 1, num_features), size)
        weights = basis @ rng.normal(centre, 0.1)
        noise = rng.normal(0, 0.1, (size, num_classes))
        yield x, np.argmax(weights[0] + x @ weights[1:] + noise, axis=1)


def paper(
    num_clients: int = 1000,
    num_classes: int = 5,
    num_features: int = 60,
    num_clusters: int = 1,
    latent_size: int = 10,
    seed: int = LEAF_SEED,
) -> Clients:
    """The process in LEAF's paper (Caldas et al. 2018), with one weight vector for each class.

    Unlike in the code, the latent size is free, a client's latent vector has unit variance around
    its cluster's centre, means are drawn for each coordinate, and the noise has variance 0.1.
    """
    sizes = _leaf_sizes(num_clients, num_features, seed)
    rng = np.random.RandomState(seed)
    basis = rng.standard_normal((num_features + 1, num_classes, latent_size))
    centres = rng.normal(rng.standard_normal((num_clusters, latent_size)), 1)
    for size in sizes:
        weights = basis @ rng.normal(centres[rng.randint(num_clusters)], 1)
        x = _features(rng, rng.normal(rng.standard_normal(num_features), 1), size)
        noise = rng.normal(0, math.sqrt(0.1), (size, num_classes))
        yield x, np.argmax(x @ weights[:-1] + weights[-1] + noise, axis=1)


def fedprox(
    spreads: tuple[float, float] | None,
    num_clients: int = 30,
    num_classes: int = 10,
    num_features: int = 60,
    seed: int = 0,
) -> Clients:
    """Synthetic(a, b) of Li et al. 2020: a spreads the clients' models, and b their features.

    With `spreads` None, all clients share one model and one distribution of features.
    """
    rng = np.random.RandomState(seed)
    sizes = rng.lognormal(4, 2, num_clients).astype(np.int64) + 50
    _check_size(int(sizes.sum()) * num_features)
    shape = (num_features + 1, num_classes)
    weights, centre = rng.standard_normal(shape), np.zeros(num_features)
    for size in sizes:
        if spreads is not None:
            weights = rng.normal(rng.normal(0, spreads[0]), 1, shape)
            centre = rng.normal(rng.normal(0, spreads[1]), 1, num_features)
        x = _features(rng, centre, size)
        yield x, np.argmax(weights[0] + x @ weights[1:], axis=1)


def read(path: Path | None, config: DataConfig) -> Pool:
    """Generates the variant that `config` names, or reads one that was written to files."""
    if path is not None:
        # Imported here, so that generating loads no file format's library.
        from fedjax_sim.data.readers.formats import read_any

        return read_any(path, config)
    for name in (*TABLE_SETTINGS, "impute", "encoding"):
        if getattr(config, name) is not None:
            raise UsageError(f"--{name} is for your own files: give --dataset=custom and --data.")
    variant, _, argument = (config.variant or "leaf").partition(":")
    check_choice("--variant of synthetic", variant, ("leaf", "paper", "fedprox"))
    if config.latent_size is not None and variant != "paper":
        raise UsageError("--latent_size needs --variant=paper.")
    if config.num_clusters is not None and variant == "fedprox":
        raise UsageError("--num_clusters needs --variant=leaf or --variant=paper.")
    if argument and variant != "fedprox":
        raise UsageError(f"--variant={variant} takes no argument.")
    names = ("num_clients", "num_features", "num_clusters", "latent_size")
    given = {name: getattr(config, name) for name in names} | {"seed": config.generator_seed}
    settings = {name: int(value) for name, value in given.items() if value is not None}
    classes = config.num_classes or (10 if variant == "fedprox" else 5)
    depth = config.latent_size or config.num_clusters or 10
    _check_size(classes * max(1000, (config.num_features or 60) * depth))
    _check_size(classes * _TYPICAL_SIZE * (config.num_clients or 1000))  # the examples' scores
    if variant == "fedprox":
        clients = fedprox(_spreads(argument), num_classes=classes, **settings)
    else:
        clients = (leaf if variant == "leaf" else paper)(num_classes=classes, **settings)
    xs, ys = zip(*((x.astype(np.float32), y) for x, y in clients), strict=True)
    owners = Categorical.runs([str(index) for index in range(len(ys))], [len(y) for y in ys])
    return Pool({"x": np.concatenate(xs), "y": np.concatenate(ys)}, owners, num_classes=classes)


def _spreads(argument: str) -> tuple[float, float] | None:
    if argument == "iid":
        return None
    try:
        a, b = map(float, argument.split(","))
    except ValueError:
        a = b = -1
    if not (0 <= a < math.inf and 0 <= b < math.inf):
        raise UsageError(
            "--variant=fedprox needs two numbers that are not negative, as in fedprox:0.5,0.5, "
            "or fedprox:iid."
        )
    return a, b


def _leaf_sizes(num_clients: int, num_features: int, seed: int) -> np.ndarray:
    draws = np.random.RandomState(seed).lognormal(3, 2, num_clients)
    sizes = np.minimum(draws.astype(np.int64) + 5, 1000)
    _check_size(int(sizes.sum()) * num_features)
    return sizes


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise UsageError(
            f"These settings would generate {values:,} numbers, past the limit of {MAX_VALUES:,}. "
            "Lower --num_clients, --num_features or --num_classes."
        )


def _features(rng: np.random.RandomState, centre: np.ndarray, size: int) -> np.ndarray:
    """Feature j, counted from 1, has variance j^-1.2."""
    # Python's power, because NumPy's vectorized one may differ in the last bit between CPUs.
    deviations = np.sqrt([j**-1.2 for j in range(1, len(centre) + 1)])
    return rng.standard_normal((size, len(centre))) * deviations + centre
