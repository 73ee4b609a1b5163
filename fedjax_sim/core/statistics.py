"""The distribution of a score over clients. Needs no JAX."""

import numpy as np

PERCENTILES = (10, 25, 50, 75, 90)


def percentiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`np.percentile` at PERCENTILES of the values, each repeated `weights` (integer) times."""
    order = np.argsort(values)
    values, ends = values[order], np.cumsum(weights[order])
    position = np.array(PERCENTILES) / 100 * (ends[-1] - 1)
    below, above = (
        values[np.searchsorted(ends, rank, side="right")]
        for rank in (np.floor(position), np.ceil(position))
    )
    with np.errstate(invalid="ignore"):
        return below + (position % 1) * (above - below)


def describe(name: str, values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """The mean by client, and percentiles by client and by sample, of the values that exist."""
    defined = ~np.isnan(values)
    values, sizes = values[defined], sizes[defined]
    summary = {f"{name}_client_mean": float(values.mean()) if len(values) else np.nan}
    for prefix, weights in (("p", np.ones_like(sizes)), ("weighted_p", sizes)):
        found = percentiles(values, weights) if len(values) else [np.nan] * len(PERCENTILES)
        for level, value in zip(PERCENTILES, found, strict=True):
            summary[f"{name}_{prefix}{level}"] = float(value)
    return summary
