"""MOON: model-contrastive federated learning."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.algos.compose.stored_model import StoredModel
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import non_negative, positive
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward

EPSILON = 1e-16  # inside the root, which has no gradient at 0


def moon(*, mu: float | Schedule = 1.0, tau: float | Schedule = 0.5) -> Algorithm:
    """FedAvg with the loss CE + mu * ln(1 + exp((cos(z, z_p) - cos(z, z_g)) / tau)).

    z, z_g and z_p are an example's features, [rows, d], in the model in training, the global model
    and the model that this client last trained. The model must offer them as "features". On a
    client's first visit the global model stands in for its last one, so the term has no gradient.

    Li, He and Song, "Model-Contrastive Federated Learning", CVPR 2021.

    Args:
        mu: The weight of the contrastive term.
        tau: Its temperature.

    >>> sorted(moon(mu=5.0).needs)
    ['features']
    """

    def loss(forward: Forward, examples: Examples, local: Local) -> jax.Array:
        z_g, z_p = (
            local.task.apply(model, examples, train=False).extras["features"]
            for model in (local.received, local.state.or_else(local.received))
        )
        term = contrast(forward.extras["features"], z_g, z_p, local.hparams["tau"])
        return local.hparams["mu"] * term

    part = Part(
        name="moon",
        hparams={"mu": mu, "tau": tau},
        hparam_checks={"mu": non_negative, "tau": positive},
        needs=frozenset({"features"}),
        init_client=StoredModel.empty,
        loss=loss,
        finish=lambda trained, delta, local: (None, StoredModel.of(trained)),
    )
    return compose(part)


def contrast(z: jax.Array, z_g: jax.Array, z_p: jax.Array, tau: jax.Array) -> jax.Array:
    """The contrastive term of each row."""

    def unit(features: jax.Array) -> jax.Array:
        return features * jax.lax.rsqrt(jnp.sum(features**2, axis=1, keepdims=True) + EPSILON)

    return jax.nn.softplus(jnp.sum(unit(z) * (unit(z_p) - unit(z_g)), axis=1) / tau)
