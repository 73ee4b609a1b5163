"""Aggregation that withstands faulty clients."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.compose.part import single_uploads
from fedjax_sim.algos.stages import stage
from fedjax_sim.core.algorithm import Algorithm, Context, Uploads
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_number
from fedjax_sim.core.trees import Scalar, Tree

_DEFAULT_TRIM = 0.2
_FEW_ROWS = 64  # beyond this, a sort is quicker than comparing all pairs


def robust(rule: str, *, trim: float | Schedule | None = None) -> Algorithm:
    """Gives the server a robust estimate from the n delivered updates, in place of their mean.

    Clients count equally, because a faulty one could claim any weight. With f = floor(trim * n):

        "median"        the median of each coordinate
        "trimmed_mean"  the mean of each coordinate without its f least and f greatest values
        "krum"          the update with the least sum of squared distances to its n - f - 2 nearest

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", ICML
    2018; Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient
    Descent", NeurIPS 2017.

    Args:
        rule: One of the three.
        trim: The share of a cohort that may be faulty, below a half; 0.2 by default. The median
            takes none.

    >>> dict(robust("krum").hparams)
    {'robust_trim': 0.2}
    """
    check_choice("robust rule", rule, ("median", "trimmed_mean", "krum"))
    if rule == "median" and trim is not None:
        raise UsageError("robust_trim has no effect on the median.")
    hparams = {} if rule == "median" else {"robust_trim": _DEFAULT_TRIM if trim is None else trim}

    def estimate(rows: list[jax.Array], n: jax.Array, context: Context) -> list[jax.Array]:
        cut = (n - 1) // 2
        if rule != "median":
            # Nudged, because 0.29 * 100 is just below 29.
            faulty = jnp.floor(context.hparams["robust_trim"] * n * (1 + 1e-6)).astype(n.dtype)
            cut = jnp.minimum(faulty, cut)
        if rule == "krum":
            chosen = krum(rows, n, cut)
            return [array[chosen] for array in rows]
        return [trimmed_mean(array, n, cut) for array in rows]

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        own_rule = method.needs_each
        if isinstance(method, Composed):  # a diagnostic reads single updates too, and may stay
            own_rule = any(part.aggregate for part in method.parts)
        if own_rule:
            stage.refuse("robust", method, "both set how updates are aggregated")

        def update(
            server: Tree, uploads: Uploads, context: Context
        ) -> tuple[Tree, Mapping[str, Scalar]]:
            rows = stage.update_arrays(single_uploads(uploads).messages)
            sums = [uploads.weight * one for one in estimate(rows, uploads.delivered, context)]
            each = uploads.each if inner.needs_each else None
            uploads = uploads._replace(sum=stage.with_update_arrays(uploads.sum, sums), each=each)
            return inner.update(server, uploads, context)

        def receive(message: Tree, client: Tree) -> Tree:
            message = stage.as_floats(inner.receive(message, client))
            if not stage.update_arrays(message):
                stage.refuse("robust", method, "it sends no update")
            return message

        return replace(
            inner,
            receive=receive,
            update=update,
            needs_each=True,
            contains_divergence=True,
            pads_each=not inner.needs_each,
        )

    checks = {"robust_trim": _check_trim}
    return stage.staged(stage.Stage(stage.Kind.ROBUST, wrap, rule, hparams, checks))


def _check_trim(name: str, value: float | Schedule) -> None:
    check_number(name, value, most=0.5)
    if value == 0.5:
        raise UsageError(f"{name} must be below 0.5, or nothing would be left.")


def trimmed_mean(rows: jax.Array, n: jax.Array, cut: jax.Array) -> jax.Array:
    """The mean of the first n rows, without the `cut` least and greatest of each coordinate."""
    place = jnp.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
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


def krum(rows: list[jax.Array], n: jax.Array, faulty: jax.Array) -> jax.Array:
    """The position, among the first n rows, of the update that lies closest to its neighbours."""
    flat = [array.reshape(len(array), -1).astype(jnp.float32) for array in rows]
    place = jnp.arange(len(flat[0]))

    def score(own: jax.Array) -> jax.Array:
        # By differences: a Gram matrix would lose the distances between updates that are alike.
        distances = sum(((array - array[own]) ** 2).sum(axis=1) for array in flat)
        usable = (place < n) & (place != own) & ~jnp.isnan(distances)
        nearest = jnp.sort(jnp.where(usable, distances, jnp.inf))
        return jnp.where(place < jnp.maximum(n - faulty - 2, 1), nearest, 0).sum()

    return jnp.where(place < n, jax.lax.map(score, place), jnp.inf).argmin()
