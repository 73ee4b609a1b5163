"""Robust estimates of a mean. `rows` are arrays [updates, ...], of which the first n are real."""

import jax
import jax.numpy as jnp

Rows = list[jax.Array]
_FEW_ROWS = 64  # beyond this, a sort is quicker than comparing all pairs
_WEISZFELD_PASSES, _SMOOTHING = 8, 1e-6


def trimmed_mean(rows: jax.Array, n: jax.Array, cut: jax.Array) -> jax.Array:
    """The mean of the first n rows, without the `cut` least and greatest of each coordinate."""
    place = _by_row(jnp.arange(len(rows)), rows)
    # Padding, and a value that is no number, sort last.
    values = jnp.where((place < n) & ~jnp.isnan(rows), rows, jnp.inf).astype(jnp.float32)
    if len(rows) <= _FEW_ROWS:
        # Counting runs across coordinates at once. A CPU would sort them one after another.
        place = sum(
            (jnp.where(i < place, row <= values, row < values) for i, row in enumerate(values)),
            jnp.zeros((), int),
        )
    else:
        values = jnp.sort(values, axis=0)
    return jnp.where((cut <= place) & (place < n - cut), values, 0).sum(axis=0) / (n - 2 * cut)


def median(rows: jax.Array, n: jax.Array) -> jax.Array:
    """Each coordinate's median."""
    return trimmed_mean(rows, n, (n - 1) // 2)


def krum(rows: Rows, n: jax.Array, faulty: jax.Array) -> jax.Array:
    """The position of the update that lies closest to its neighbours."""
    return _krum_scores(_all_distances(rows), _real(rows, n), faulty).argmin()


def multi_krum(rows: Rows, n: jax.Array, faulty: jax.Array) -> Rows:
    """The mean of the n - f updates that lie closest to their neighbours."""
    scores = _krum_scores(_all_distances(rows), _real(rows, n), faulty)
    return _mean(rows, (scores.argsort().argsort() < n - faulty).astype(float))


def bulyan(rows: Rows, n: jax.Array, faulty: jax.Array) -> Rows:
    """Krum picks n - 2f in turn. Of those, each coordinate's n - 4f nearest its median count."""
    distances, real = _all_distances(rows), _real(rows, n)

    def pick(left: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
        scores = _krum_scores(distances, left, faulty)
        # The last one left has no neighbour, and so an infinite score like those that are gone.
        best = jnp.lexsort((scores, ~left))[0]
        return left.at[best].set(left[best] & (turn >= n - 2 * faulty)), None

    is_picked = real & ~jax.lax.scan(pick, real, jnp.arange(len(real)))[0]
    order, found = jnp.argsort(~is_picked), []
    for array in rows:
        picked, place = array[order], _by_row(jnp.arange(len(array)), array)
        gaps = jnp.abs(picked - median(picked, n - 2 * faulty))
        ranks = jnp.where(place < n - 2 * faulty, gaps, jnp.nan).argsort(axis=0).argsort(axis=0)
        found.append(jnp.where(ranks < n - 4 * faulty, picked, 0).sum(axis=0) / (n - 4 * faulty))
    return found


def geometric_median(rows: Rows, n: jax.Array) -> Rows:
    """Weiszfeld's iteration, from the coordinates' medians so that no outlier sets the start."""

    def improve(centre: Rows, _: None) -> tuple[Rows, None]:
        distances = jnp.sqrt(jnp.maximum(_distances(rows, centre), _SMOOTHING**2))
        return _mean(rows, jnp.where(_real(rows, n), 1 / distances, 0)), None

    return jax.lax.scan(improve, [median(array, n) for array in rows], length=_WEISZFELD_PASSES)[0]


def centered_clipping(rows: Rows, n: jax.Array, centre: Rows, radius: jax.Array | None) -> Rows:
    """`centre` plus the mean of the differences from it, each cut to `radius` or their median."""
    lengths = jnp.sqrt(jnp.maximum(_distances(rows, centre), _SMOOTHING**2))
    radius = median(lengths, n) if radius is None else radius
    shares = jnp.where(_real(rows, n), jnp.minimum(1, radius / lengths), 0) / n
    return [c + _sum(array - c, shares) for array, c in zip(rows, centre, strict=True)]


def _real(rows: Rows, n: jax.Array) -> jax.Array:
    return jnp.arange(len(rows[0])) < n


def _by_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _sum(array: jax.Array, weights: jax.Array) -> jax.Array:
    """A weighted sum, to which a row of weight zero adds nothing even if it is not finite."""
    weights = _by_row(weights, array)
    return (weights * jnp.where(weights > 0, array, 0)).sum(axis=0)


def _mean(rows: Rows, weights: jax.Array) -> Rows:
    return [_sum(array, weights / weights.sum()) for array in rows]


def _distances(rows: Rows, point: Rows) -> jax.Array:
    """Each update's squared distance from a point. One that is no number is infinitely far."""
    # By differences: a Gram matrix would lose the distances between updates that are alike.
    gaps = (a.astype(jnp.float32) - b for a, b in zip(rows, point, strict=True))
    total = jnp.asarray(sum((gap.reshape(len(gap), -1) ** 2).sum(axis=1) for gap in gaps))
    return jnp.where(jnp.isnan(total), jnp.inf, total)


def _all_distances(rows: Rows) -> jax.Array:
    return jax.lax.map(lambda point: _distances(rows, point), rows)


def _krum_scores(distances: jax.Array, among: jax.Array, faulty: jax.Array) -> jax.Array:
    """For each of some updates, the sum of its squared distances to the nearest of the others."""
    place = jnp.arange(len(among))
    nearest = jnp.sort(jnp.where(among & (place != place[:, None]), distances, jnp.inf))
    scores = jnp.where(place < jnp.maximum(among.sum() - faulty - 2, 1), nearest, 0).sum(axis=1)
    return jnp.where(among, scores, jnp.inf)
