"""A private clip that follows a quantile of the updates' norms."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.algos.compose.hooks import Payload, Server
from fedjax_sim.algos.stages import stage
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import (
    ForClients,
)
from fedjax_sim.core.hparams import non_negative, zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

CHECKS = {"dp_quantile": zero_to_one, "dp_clip_lr": non_negative}
_CLIP, _CLIP_LR = "adaptive_clip", 0.2
_COUNT_NOISE = 1 / 20  # of the expected cohort


def hparams_of(
    clip: float | Schedule, quantile: float | None, clip_lr: float | None, correlated: bool
) -> dict[str, float]:
    """The further hyperparameters of `privacy`, which are none unless its clip adapts."""
    if quantile is None:
        if clip_lr is not None:
            raise UsageError("dp_clip_lr has no effect without dp_quantile.")
        return {}
    if callable(clip):
        raise UsageError("With dp_quantile, dp_clip is only the first clip, and so no schedule.")
    if correlated:
        raise UsageError(
            "dp_quantile would void the guarantee of dp_correlated: each round's count of clipped "
            "updates is released with noise that its accounting does not cover."
        )
    return {"dp_quantile": quantile, "dp_clip_lr": _CLIP_LR if clip_lr is None else clip_lr}


def around(private: Algorithm, decode: Callable[[Tree, Client], Tree]) -> Algorithm:
    """`private` with a clip C that the server keeps. With m the expected cohort:

        b = 1/2 + (sum of (1 if |u_i| <= C else 0) - 1/2, plus noise of deviation m / 20) / m
        C *= exp(-clip_lr * (b - quantile))

    The updates get so much more noise that both sums together are one Gaussian mechanism of the
    stated multiplier. `decode` gives an update as it is before clipping.
    """
    guarantee = cast(ForClients, private.guarantee)

    def cohort(context: Context) -> float:
        return guarantee.rate * context.population.num_training_clients

    def init_server(model: Model, context: Context) -> Server:
        if guarantee.noise >= (most := 2 * _COUNT_NOISE * cohort(context)):
            raise UsageError(
                f"With dp_quantile, cohorts of {cohort(context):g} allow a dp_noise below "
                f"{most:g}, and it is {guarantee.noise:g}. Raise clients_per_round above ten times "
                "the noise."
            )
        return private.init_server(model, context).with_part(_CLIP, context.hparams["dp_clip"])

    def end(carry: Tree, client: Client) -> Upload:
        upload = local.end(carry, client)
        # The bit is charged here, and set in `receive`, where the update is clipped as decoded.
        return upload._replace(message=(upload.message, jnp.array(False), Aside(client.down[1])))

    def receive(message: Tree, client: Client) -> tuple[Payload, jax.Array]:
        sent, _, (clip,) = message
        norm = trees.norm(stage.update_arrays(stage.as_floats(decode(sent, client))))
        return private.receive(sent, _with(client, dp_clip=clip)), (norm <= clip) - 0.5

    def update(
        server: Server, uploads: Uploads, context: Context
    ) -> tuple[Server, Mapping[str, Scalar]]:
        (total, count), clip, hparams = uploads.sum, server.parts[_CLIP], context.hparams
        z, deviation = hparams["dp_noise"], _COUNT_NOISE * cohort(context)
        z_u = z * lax.rsqrt(1 - jnp.square(z / (2 * deviation)))
        own = _with(context, dp_clip=clip, dp_noise=z_u)
        server, metrics = private.update(server, uploads._replace(sum=total), own)
        count += (z > 0) * deviation * jax.random.normal(keys.derive(context.secret_key, _CLIP))
        excess = 0.5 + count / cohort(context) - hparams["dp_quantile"]
        moved = clip * jnp.exp(-hparams["dp_clip_lr"] * excess)
        return server.with_part(_CLIP, moved), {**metrics, "dp_clip": clip}

    local = stage.with_client(private, lambda client: replace(client, down=client.down[0]))
    return replace(
        local,
        init_server=init_server,
        broadcast=lambda server, client: (private.broadcast(server, client), server.parts[_CLIP]),
        end=end,
        receive=receive,
        update=update,
    )


def _with(context: Any, **hparams: jax.Array) -> Any:
    return replace(context, hparams={**context.hparams, **hparams})
