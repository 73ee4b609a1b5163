"""FedYogi."""

import jax.numpy as jnp

from fedjax_sim.algos.compose.adaptive import adaptive, default_b2
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.schedules import Schedule


def fedyogi(
    *,
    b1: float | Schedule = 0.9,
    b2: float | Schedule | None = None,
    tau: float | Schedule = 1e-3,
    form: str = "paper",
) -> Algorithm:
    """FedAvg with Yogi on the server. With D = sum(p_i * delta_i), elementwise:

        m = b1 * m + (1 - b1) * D
        v -= (1 - b2) * D^2 * sign(v - D^2)
        w += server_lr * m / (sqrt(v) + tau)

    Unlike Adam's, this v shrinks by no more than (1 - b2) * D^2 a round, so small updates do not
    quickly enlarge the step. `server_lr` defaults to 0.01, as for `fedadam`.

    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.

    Args:
        b1, b2, tau, form: As in `fedadam`.

    >>> dict(fedyogi(form="code").hparams)
    {'b1': 0.9, 'b2': 0.999, 'tau': 0.001}
    """
    return adaptive(
        "fedyogi",
        lambda v, square, hparams: v - (1 - hparams["b2"]) * square * jnp.sign(v - square),
        form,
        b1=b1,
        b2=default_b2(b2, form),
        tau=tau,
    )
