"""Client-level differential privacy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.compose.hooks import Payload
from fedjax_sim.algos.compose.part import equal_weight
from fedjax_sim.algos.stages import adaptive_clipping, stage
from fedjax_sim.core import jaxprs, keys, trees
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import Correlated, Guarantee, for_clients
from fedjax_sim.core.hparams import non_negative, positive
from fedjax_sim.core.plan import poisson, uniform
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

_NAME, _BUFFERS = "privacy", "noise_buffers"


def privacy(
    *,
    clip: float | Schedule,
    noise: float,
    rate: float,
    delta: float = Guarantee.delta,
    accountant: str = Guarantee.accountant,
    quantile: float | None = None,
    clip_lr: float | None = None,
    correlated: bool = False,
    min_separation: int | None = None,
    max_participations: int | None = None,
) -> Algorithm:
    """DP-FedAvg. Each of the N clients joins a round with the chance `rate`, and the server uses

        (sum of u_i * min(1, clip / |u_i|) + Gaussian noise of deviation noise * clip) / (rate * N)

    as the mean of the updates u_i, also when nobody has joined. An update that is not finite counts
    as zero. Every round logs the "epsilon" spent so far. A method or a setting for which that
    figure would not hold is refused. On your own data the noise and the cohorts are secret, unless
    the Simulation has a `dp_seed`.

    McMahan, Ramage, Talwar and Zhang, "Learning Differentially Private Recurrent Language Models",
    ICLR 2018; Andrew et al., "Differentially Private Learning with Adaptive Clipping", NeurIPS
    2021; McMahan, Xu and Zhang, "A Hassle-free Algorithm for Private Learning in Practice", 2024.

    Args:
        clip: The largest norm of an update.
        noise: The noise multiplier. `calibrate_noise` finds it from a target epsilon.
        rate: The chance that a client joins a round. It takes the place of `clients_per_round`.
        delta: The delta at which epsilon is stated. It can be at most 1 / N.
        accountant: "rdp", or "pld", which gives a smaller epsilon and takes longer.
        quantile: Makes `clip` only the first clip. It then follows this quantile of the norms.
        clip_lr: The rate at which it does so; 0.2 by default.
        correlated: DP-FTRL with BLT noise, which largely cancels from round to round. A cohort is
            then rate * N of the clients that the next two limits allow.
        min_separation: The least rounds from one of a client's rounds to its next. By default the
            most that still fills the cohorts, 1 / rate.
        max_participations: The most rounds that a client joins.

    >>> dict(privacy(clip=1.0, noise=0.8, rate=0.1).hparams)
    {'dp_clip': 1.0, 'dp_noise': 0.8}
    """
    guarantee = for_clients(
        rate=rate,
        noise=noise,
        delta=delta,
        accountant=accountant,
        correlated=correlated,
        min_separation=min_separation,
        max_participations=max_participations,
    )
    adaptive = adaptive_clipping.hparams_of(clip, quantile, clip_lr, correlated)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        _check_method(inner, method)

        def init_server(model: Model, context: Context) -> Tree:
            if delta * (clients := context.population.num_training_clients) > 1:
                raise UsageError(
                    f"dp_delta is {delta:g}, which would allow some of the {clients:,} clients' "
                    f"data to be published outright. Set it below {1 / clients:.2g}."
                )
            server = inner.init_server(model, context)
            if not correlated:
                return server
            shared = jax.eval_shape(method.broadcast, server, context.client(0, 1, 1))
            shapes = (array.shape for array in stage.update_arrays(shared))
            return server.with_part(
                _BUFFERS, [jnp.zeros((len(Correlated.THETA), *one)) for one in shapes]
            )

        def end(carry: Tree, client: Client) -> Upload:
            upload = inner.end(carry, client)
            _check_upload(inner, upload, rate < 1 and not correlated)
            return upload._replace(weight=1.0)

        def receive(message: Tree, client: Client) -> Payload:
            # Clipped as decoded, so the bound holds whatever compression or a fault did to it.
            message = stage.as_floats(inner.receive(message, client))
            limit = client.hparams["dp_clip"]
            arrays = [array.astype(limit.dtype) for array in stage.update_arrays(message)]
            if len(arrays) < len(jax.tree.leaves(message.model.params)):
                stage.refuse(_NAME, inner, "only an update of real numbers can be clipped")
            return stage.with_update_arrays(message, clipped(arrays, limit))

        def update(
            server: Tree, uploads: Uploads, context: Context
        ) -> tuple[Tree, Mapping[str, Scalar]]:
            deviation = context.hparams["dp_noise"] * context.hparams["dp_clip"]
            totals, key = stage.update_arrays(uploads.sum), context.secret_key
            drawn = [
                jax.random.normal(keys.derive(key, _NAME, i), a.shape) for i, a in enumerate(totals)
            ]
            if correlated:  # in units of the deviation, so that the clip may follow a schedule
                pairs = list(map(_correlated, drawn, server.parts[_BUFFERS]))
                drawn = [one for one, _ in pairs]
                server = server.with_part(_BUFFERS, [buffers for _, buffers in pairs])
            noisy = trees.add(totals, trees.scale(deviation, drawn))
            released = uploads._replace(
                sum=stage.with_update_arrays(uploads.sum, noisy),
                weight=jnp.asarray(rate * context.population.num_training_clients, float),
            )

            def step(delivered: jax.Array, metrics: Tree, measured: Tree) -> Tree:
                seen = released._replace(delivered=delivered, metrics=metrics, measured=measured)
                return inner.update(server, seen, context)

            secrets = (uploads.delivered, uploads.metrics, uploads.measured)
            if jaxprs.reads_arguments(step, *secrets):
                reason = "its server reads the clients' metrics or their number, which get no noise"
                stage.refuse(_NAME, inner, reason)
            return step(*secrets)

        private = replace(
            inner,
            init_server=init_server,
            end=end,
            receive=receive,
            update=update,
            sampler=uniform if correlated else poisson,
            updates_when_empty=True,
            contains_divergence=True,
            # Read from hparams, so that the noise that is accounted is the noise that is added.
            guarantee=replace(guarantee, noise=cast(float, inner.hparams["dp_noise"])),
        )
        return adaptive_clipping.around(private, inner.receive) if adaptive else private

    hparams = {"dp_clip": clip, "dp_noise": guarantee.noise, **adaptive}
    checks = {"dp_clip": positive, "dp_noise": non_negative, **adaptive_clipping.CHECKS}
    options = "correlated" if correlated else "adaptive" if adaptive else ""
    return stage.staged(stage.Stage(stage.Kind.PRIVACY, wrap, options, hparams, checks))


def clipped(arrays: Tree, limit: jax.Array) -> Tree:
    """`arrays`, scaled down to a norm of at most `limit`, or zeros if they are not finite."""
    norm = trees.norm(arrays)
    short = trees.scale(limit / jnp.maximum(norm, limit), arrays)
    # No noise hides a NaN, and no factor removes one.
    return trees.where(jnp.isfinite(norm), short, trees.zeros_like(short))


def _correlated(fresh: jax.Array, buffers: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next row of C^-1 n from that of n, and the next buffers, [4, ...]."""
    theta, omega = (
        jnp.array(one, float).reshape(-1, *[1] * fresh.ndim)
        for one in (Correlated.THETA, Correlated.OMEGA)
    )
    noise = fresh - (omega * buffers).sum(axis=0)
    return noise, theta * buffers + noise


def _check_method(inner: Algorithm, method: Algorithm) -> None:
    if not isinstance(method, Composed):
        stage.refuse(_NAME, inner, "the guarantee is proved only for federated averaging")
    if inner.needs_each:
        stage.refuse(_NAME, inner, "its server reads single updates, and only their sum gets noise")
    if inner.charge:
        stage.refuse(_NAME, inner, "its server clips single updates, which a secure sum hides")
    if inner.sampler not in (uniform, poisson):
        stage.refuse(
            _NAME, inner, "it draws its own cohorts, and the accounting is for Poisson ones"
        )
    if inner.revise_plan:
        stage.refuse(_NAME, inner, "it revises the plan, so one client could change others' work")
    if any(part.weight not in (None, equal_weight) for part in method.parts):
        stage.refuse(_NAME, inner, "it weights clients unequally, so one could exceed the clip")


def _check_upload(inner: Algorithm, upload: Upload, is_sampled: bool) -> None:
    if jax.tree.leaves(upload.message.parts):
        stage.refuse(_NAME, inner, "it sends a second message, which is neither clipped nor noised")
    if names := list(upload.message.model.buffers):
        raise UsageError(
            f"privacy does not cover the model's running statistics, such as {names[0]}, which are "
            "neither clipped nor noised. Use a model without BatchNorm. A reference model keeps "
            "none with evaluate_by_batch."
        )
    if is_sampled and jax.tree.leaves(upload.state):
        reason = "its clients keep state, and the accounting of sampled cohorts assumes none"
        stage.refuse(_NAME, inner, reason)
