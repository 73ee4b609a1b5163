"""FedExP."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import OnServer, Part
from fedjax_sim.core import numerics, trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Uploads
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule


def fedexp(*, eps: float | Schedule = 1e-3) -> Algorithm:
    """The server extrapolates: its step is longer the more the clients' updates disagree.

        D = sum(p_i * delta_i)
        w += max(1, sum(p_i * |delta_i|^2) / (2 * (|D|^2 + eps))) * D

    Such steps oscillate, so the model that is scored and saved is the mean of the last two. Each
    round logs the factor as "extrapolation".

    Jhunjhunwala, Wang and Joshi, "FedExP: Speeding Up Federated Averaging via Extrapolation",
    ICLR 2023.

    Args:
        eps: Keeps the step finite where D is small.

    >>> dict(fedexp(eps=0.1).hparams)
    {'eps': 0.1}
    """

    def factor(squares: Uploads, server: OnServer) -> jax.Array:
        mean = server.deltas.mean
        agreed = trees.dot(mean, mean) + server.hparams["eps"]
        return jnp.maximum(1, numerics.divide(squares.mean.value, 2 * agreed))

    part = Part(
        name="fedexp",
        hparams={"eps": eps},
        hparam_checks={"eps": non_negative},
        forbids=dict.fromkeys(("delta", "aggregate"), "it extrapolates the plain updates' mean"),
        init_server=lambda params, context: trees.zeros_like(params),
        # The server could take each norm itself, so this costs no bytes.
        finish=lambda trained, delta, local: (Aside(trees.dot(delta, delta)), None),
        scale=factor,
        update=lambda last_change, squares, server: server.change,
        metrics=lambda deltas, squares, change, server: {"extrapolation": factor(squares, server)},
        global_params=lambda params, last_change: trees.sub(params, trees.scale(0.5, last_change)),
    )
    return compose(part)
