"""The distribution of a score over clients. Needs no JAX."""

import numpy as np

PERCENTILES = (10, 25, 50, 75, 90)
_SHARES = np.array(PERCENTILES) / 100


def describe(name: str, values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """The mean by client, and percentiles by client and by sample, of the values that exist."""
    defined = ~np.isnan(values)
    values, sizes = values[defined], sizes[defined]
    names = [f"{name}_{prefix}{level}" for prefix in ("p", "weighted_p") for level in PERCENTILES]
    if not len(values):
        return dict.fromkeys([f"{name}_client_mean", *names], np.nan)
    order = values.argsort()
    ends = (np.arange(1, len(values) + 1), sizes[order].cumsum())
    found = np.concatenate([_of_sorted(values[order], one) for one in ends]).tolist()
    return {f"{name}_client_mean": float(values.mean()), **dict(zip(names, found, strict=True))}


def _of_sorted(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`np.percentile` of sorted values that are repeated, given the running total of repeats."""
    position = _SHARES * (ends[-1] - 1)
    ranks = np.array([np.floor(position), np.ceil(position)], ends.dtype)
    below, above = values[ends.searchsorted(ranks, side="right")]
    with np.errstate(invalid="ignore"):
        return below + (position % 1) * (above - below)
