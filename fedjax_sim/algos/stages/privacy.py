"""Client-level differential privacy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed, Payload
from fedjax_sim.algos.compose.part import equal_weight
from fedjax_sim.algos.stages import stage
from fedjax_sim.core import jaxprs, keys, trees
from fedjax_sim.core.algorithm import Algorithm, Client, Context, Guarantee, Upload, Uploads
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import non_negative, positive
from fedjax_sim.core.plan import poisson, uniform
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

_NAME = "privacy"


def privacy(
    *, clip: float | Schedule, noise: float, rate: float, delta: float = Guarantee.delta
) -> Algorithm:
    """DP-FedAvg. Each of the N clients joins a round with the chance `rate`, and the server uses

        (sum of u_i * min(1, clip / |u_i|) + Gaussian noise of deviation noise * clip) / (rate * N)

    as the mean of the updates u_i, also when nobody has joined. An update that is not finite counts
    as zero. Every round logs the "epsilon" spent so far. A method or a setting for which that
    figure would not hold is refused. On your own data the noise and the cohorts are secret, unless
    the Simulation has a `dp_seed`.

    McMahan, Ramage, Talwar and Zhang, "Learning Differentially Private Recurrent Language Models",
    ICLR 2018.

    Args:
        clip: The largest norm of an update.
        noise: The noise multiplier. `calibrate_noise` finds it from a target epsilon.
        rate: The chance that a client joins a round. It takes the place of `clients_per_round`.
        delta: The delta at which epsilon is stated. It can be at most 1 / N.

    >>> dict(privacy(clip=1.0, noise=0.8, rate=0.1).hparams)
    {'dp_clip': 1.0, 'dp_noise': 0.8}
    """
    guarantee = Guarantee(rate=rate, noise=noise, delta=delta)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        _check_method(inner, method)

        def init_server(model: Model, context: Context) -> Tree:
            if delta * (clients := context.population.num_training_clients) > 1:
                raise UsageError(
                    f"dp_delta is {delta:g}, which would allow some of the {clients:,} clients' "
                    f"data to be published outright. Set it below {1 / clients:.2g}."
                )
            return inner.init_server(model, context)

        def end(carry: Tree, client: Client) -> Upload:
            upload = inner.end(carry, client)
            _check_upload(inner, upload, rate)
            return upload._replace(weight=1.0)

        def receive(message: Tree, client: Client) -> Payload:
            # Clipped as decoded, so the bound holds whatever compression or a fault did to it.
            message = stage.as_floats(inner.receive(message, client))
            limit = client.hparams["dp_clip"]
            arrays = [array.astype(limit.dtype) for array in stage.update_arrays(message)]
            if len(arrays) < len(jax.tree.leaves(message.model.params)):
                stage.refuse(_NAME, inner, "only an update of real numbers can be clipped")
            norm = trees.norm(arrays)
            clipped = trees.scale(limit / jnp.maximum(norm, limit), arrays)
            # No noise hides a NaN, and no factor removes one.
            bounded = trees.where(jnp.isfinite(norm), clipped, trees.zeros_like(clipped))
            return stage.with_update_arrays(message, bounded)

        def update(
            server: Tree, uploads: Uploads, context: Context
        ) -> tuple[Tree, Mapping[str, Scalar]]:
            deviation = context.hparams["dp_noise"] * context.hparams["dp_clip"]
            key = _noise_key(context)
            noisy = [
                total + deviation * jax.random.normal(keys.derive(key, _NAME, i), total.shape)
                for i, total in enumerate(stage.update_arrays(uploads.sum))
            ]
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

        return replace(
            inner,
            init_server=init_server,
            end=end,
            receive=receive,
            update=update,
            sampler=poisson,
            updates_when_empty=True,
            contains_divergence=True,
            # Read from hparams, so that the noise that is accounted is the noise that is added.
            guarantee=replace(guarantee, noise=cast(float, inner.hparams["dp_noise"])),
        )

    hparams = {"dp_clip": clip, "dp_noise": guarantee.noise}
    checks = {"dp_clip": positive, "dp_noise": non_negative}
    return stage.staged(stage.Stage(stage.Kind.PRIVACY, wrap, "", hparams, checks))


def _noise_key(context: Context) -> jax.Array:
    """Equals `context.key` where the noise's seed is the run's."""
    if context.noise_seed is None:  # a context that was built by hand
        return context.key
    words = jax.lax.bitcast_convert_type(jnp.stack(context.noise_seed), jnp.uint32)
    return keys.derive(jax.random.wrap_key_data(words, impl="threefry2x32"), "round", context.round)


def _check_method(inner: Algorithm, method: Algorithm) -> None:
    if not isinstance(method, Composed):
        stage.refuse(_NAME, inner, "the guarantee is proved only for federated averaging")
    if inner.needs_each:
        stage.refuse(_NAME, inner, "its server reads single updates, and only their sum gets noise")
    if inner.sampler not in (uniform, poisson):
        stage.refuse(
            _NAME, inner, "it draws its own cohorts, and the accounting is for Poisson ones"
        )
    if inner.revise_plan:
        stage.refuse(_NAME, inner, "it revises the plan, so one client could change others' work")
    if any(part.weight not in (None, equal_weight) for part in method.parts):
        stage.refuse(_NAME, inner, "it weights clients unequally, so one could exceed the clip")


def _check_upload(inner: Algorithm, upload: Upload, rate: float) -> None:
    if jax.tree.leaves(upload.message.parts):
        stage.refuse(_NAME, inner, "it sends a second message, which is neither clipped nor noised")
    if names := list(upload.message.model.buffers):
        raise UsageError(
            f"privacy does not cover the model's running statistics, such as {names[0]}, which are "
            "neither clipped nor noised. Use a model without BatchNorm. A reference model keeps "
            "none with evaluate_by_batch."
        )
    if rate < 1 and jax.tree.leaves(upload.state):
        reason = "its clients keep state, and the accounting of sampled cohorts assumes none"
        stage.refuse(_NAME, inner, reason)
