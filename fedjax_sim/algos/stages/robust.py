"""Aggregation that withstands faulty clients."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.compose.part import single_uploads
from fedjax_sim.algos.stages import rules, stage
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hparams import positive
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_number
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

_DEFAULT_TRIM = 0.2
_TRIMMING = ("trimmed_mean", "krum", "multi_krum", "bulyan")
_CLIPPING, _CENTRE = "centered_clipping", "robust_centre"
RULES = ("median", *_TRIMMING, "geometric_median", _CLIPPING)


def robust(
    rule: str, *, trim: float | Schedule | None = None, tau: float | Schedule | None = None
) -> Algorithm:
    """Gives the server a robust estimate from the n delivered updates, in place of their mean.

    Clients count equally, because a faulty one could claim any weight. With f = floor(trim * n):

        "median"             the median of each coordinate
        "trimmed_mean"       the mean of each coordinate without its f least and f greatest values
        "krum"               the update with the least squared distances to its n - f - 2 nearest
        "multi_krum"         the mean of the n - f that are best by that measure
        "bulyan"             a trimmed mean of n - 2f that Krum picks; f is at most (n - 3) / 4
        "geometric_median"   the point with the least sum of distances to the updates
        "centered_clipping"  the last round's estimate, moved by at most tau toward each update

    Yin et al., ICML 2018 (the first two); Blanchard et al., NeurIPS 2017 (Krum); El Mhamdi et al.,
    ICML 2018 (Bulyan); Pillutla et al., IEEE TSP 2022; Karimireddy et al., ICML 2021.

    Args:
        rule: One of those.
        trim: For the rules that have an f, the share of a cohort that may be faulty, below a half;
            0.2 by default.
        tau: The radius of centered clipping. By default the median of the round's distances.

    >>> dict(robust("krum").hparams)
    {'robust_trim': 0.2}
    """
    check_choice("robust rule", rule, RULES)
    for name, value, takers in (("trim", trim, _TRIMMING), ("tau", tau, (_CLIPPING,))):
        if value is not None and rule not in takers:
            raise UsageError(f"robust_{name} has no effect on the {rule.replace('_', ' ')}.")
    hparams = {} if tau is None else {"robust_tau": tau}
    if rule in _TRIMMING:
        hparams["robust_trim"] = _DEFAULT_TRIM if trim is None else trim

    def estimate(rows: rules.Rows, n: jax.Array, server: Tree, context: Context) -> rules.Rows:
        if rule == "median":
            return [rules.median(array, n) for array in rows]
        if rule == "geometric_median":
            return rules.geometric_median(rows, n)
        if rule == _CLIPPING:
            radius = context.hparams.get("robust_tau")
            return rules.centered_clipping(rows, n, server.parts[_CENTRE], radius)
        # Nudged, because 0.29 * 100 is just below 29.
        faulty = jnp.floor(context.hparams["robust_trim"] * n * (1 + 1e-6)).astype(n.dtype)
        faulty = jnp.minimum(faulty, (n - 1) // 2)
        if rule == "bulyan":
            return rules.bulyan(rows, n, jnp.clip((n - 3) // 4, 0, faulty))
        if rule == "multi_krum":
            return rules.multi_krum(rows, n, faulty)
        if rule == "krum":
            chosen = rules.krum(rows, n, faulty)
            return [array[chosen] for array in rows]
        return [rules.trimmed_mean(array, n, faulty) for array in rows]

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        own_rule = method.needs_each
        if isinstance(method, Composed):  # a diagnostic reads single updates too, and may stay
            own_rule = any(part.aggregate for part in method.parts)
        if own_rule:
            stage.refuse("robust", method, "both set how updates are aggregated")
        if rule == _CLIPPING and not isinstance(method, Composed):
            stage.refuse("robust", method, "centered clipping is only for federated averaging")

        def init_server(model: Model, context: Context) -> Tree:
            server = inner.init_server(model, context)
            if rule != _CLIPPING:
                return server
            shared = jax.eval_shape(method.broadcast, server, context.client(0, 1, 1))
            centre = trees.zeros_like(stage.update_arrays(shared))
            return server.with_part(_CENTRE, centre)

        def update(
            server: Tree, uploads: Uploads, context: Context
        ) -> tuple[Tree, Mapping[str, Scalar]]:
            rows = stage.update_arrays(single_uploads(uploads).messages)
            found = estimate(rows, uploads.delivered, server, context)
            if rule == _CLIPPING:
                server = server.with_part(_CENTRE, found)
            sums = [uploads.weight * one for one in found]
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
            init_server=init_server,
            receive=receive,
            update=update,
            needs_each=True,
            contains_divergence=True,
            pads_each=not inner.needs_each,
        )

    checks = {"robust_trim": _check_trim, "robust_tau": positive}
    return stage.staged(stage.Stage(stage.Kind.ROBUST, wrap, rule, hparams, checks))


def _check_trim(name: str, value: float | Schedule) -> None:
    check_number(name, value, most=0.5)
    if value == 0.5:
        raise UsageError(f"{name} must be below 0.5, or nothing would be left.")
