"""Example-level differential privacy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose import optimizers
from fedjax_sim.algos.compose.averaging import Composed, compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.algos.stages import stage
from fedjax_sim.algos.stages.privacy import clipped
from fedjax_sim.core import jaxprs, keys, trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import (
    ForExamples,
    Guarantee,
)
from fedjax_sim.core.hparams import non_negative, positive
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Model
from fedjax_sim.core.training import PoissonBatches
from fedjax_sim.core.trees import Scalar, Tree

_NAME = "dp_sgd"


def example_privacy(
    *,
    clip: float | Schedule,
    noise: float,
    delta: float = Guarantee.delta,
    accountant: str = Guarantee.accountant,
) -> Algorithm:
    """DP-SGD on every client. A step takes each of its n examples with chance B / n, and follows

        (sum of g_j * min(1, clip / |g_j|) + Gaussian noise of deviation noise * clip) / B

    for their gradients g_j and the batch size B. Each client's rows have its own "epsilon", for all
    the steps that it has taken, and each round logs the largest of any client. The server need not
    be trusted, so compression, robust rules and secure aggregation go with this.

    Abadi et al., "Deep Learning with Differential Privacy", CCS 2016.

    Args:
        clip: The largest norm of an example's gradient.
        noise: The noise multiplier.
        delta: The delta at which epsilon is stated. It can be at most 1 / n on every client.
        accountant: As for `privacy`.

    >>> example_privacy(clip=1.0, noise=1.1).name
    'dp_sgd+privacy(example)'
    """
    guarantee = ForExamples(noise=noise, delta=delta, accountant=accountant)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        if not isinstance(method, Composed):
            stage.refuse(_NAME, method, "the guarantee is proved only for federated averaging")

        def init_server(model: Model, context: Context) -> Tree:
            _check(model, context, delta)
            return inner.init_server(model, context)

        def update(
            server: Tree, uploads: Uploads, context: Context
        ) -> tuple[Tree, Mapping[str, Scalar]]:
            def step(metrics: Tree, measured: Tree) -> Tree:
                seen = uploads._replace(metrics=metrics, measured=measured)
                return inner.update(server, seen, context)

            secrets = (uploads.metrics, uploads.measured)
            if jaxprs.reads_arguments(lambda *exact: step(*exact)[0], *secrets):
                stage.refuse(
                    _NAME, inner, "its server reads the clients' metrics, which get no noise"
                )
            return step(*secrets)

        own = replace(guarantee, noise=cast(float, inner.hparams["dp_noise"]))
        return replace(inner, init_server=init_server, update=update, guarantee=own)

    elsewhere = ("survey", "personal_batches", "step", "review")
    part = Part(
        name=_NAME,
        forbids=dict.fromkeys(elsewhere, "the other also reads examples outside the noisy steps"),
        batches=lambda training: PoissonBatches(**vars(training.batches)),
        begin=lambda local: jnp.zeros((), jnp.int32),
        step=lambda steps, batch, local: steps + 1,
        gradient=_noisy_gradient,
    )
    hparams = {"dp_clip": clip, "dp_noise": guarantee.noise}
    checks = {"dp_clip": positive, "dp_noise": non_negative}
    own = stage.Stage(stage.Kind.PRIVACY, wrap, "example", hparams, checks)
    return stage.staged(own, method=compose(part))


def _check(model: Model, context: Context, delta: float) -> None:
    task, params, optimizer = context.task, model.params, optimizers.client_optimizer(context)
    if task.batch_statistics != "never" or model.buffers:
        raise UsageError(
            "dp_sgd needs a model without BatchNorm: through a batch's statistics, one example "
            "changes the others' gradients."
        )
    if delta * (most := context.roster.sizes.max()) > 1:
        raise UsageError(
            f"dp_delta is {delta:g}, which would allow some of a client's {most:,} examples to "
            f"be published outright. Set it below {1 / most:.2g}."
        )
    update: Any = partial(optimizer.update, params, optimizer.init(params), params)
    if jaxprs.reads_arguments(lambda loss: update(value=loss), jnp.zeros(())):
        raise UsageError("This client_optimizer reads the batch's loss, which gets no noise.")


def _noisy_gradient(gradient_at: Any, model: Model, local: Local) -> Gradient:
    batch, clip = local.batch, local.hparams["dp_clip"]

    def of_one(fields: dict[str, jax.Array], key: jax.Array) -> Gradient:
        alone = Examples({name: column[None] for name, column in fields.items()}, key)
        found = Batch.of(batch.task, [alone]).gradient(model, local.objective)
        return found._replace(grads=clipped(found.grads, clip))

    total = batch.sum(lambda e: jax.vmap(of_one)(e.fields, jax.random.split(e.key, len(e.x))))
    key = keys.derive(local.secret_key, _NAME, local.index, local.carry)
    noise = {
        k: jax.random.normal(keys.derive(key, k), v.shape, v.dtype) for k, v in total.grads.items()
    }
    noisy = trees.add(total.grads, trees.scale(local.hparams["dp_noise"] * clip, noise))
    size = local.training.batch_size
    expected = jnp.minimum(size, local.size) if size else local.size
    loss = total.loss / jnp.maximum(batch.size, 1)
    return Gradient(
        trees.scale(1 if batch.task.summed_loss else 1 / expected, noisy), loss, loss, {}
    )
