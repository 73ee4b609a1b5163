"""FedAvgM."""

import optax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.schedules import Schedule


def fedavgm(*, momentum: float | Schedule = 0.9) -> Algorithm:
    """FedAvg with momentum on the server: m = momentum * m + D, then w += server_lr * m.

    D is the cohort's mean update, sum(p_i * delta_i), and m starts at zero.

    Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution for Federated
    Visual Classification", arXiv:1909.06335.

    Args:
        momentum: The share of m that is kept in each round.

    >>> dict(fedavgm(momentum=0.7).hparams)
    {'momentum': 0.7}
    """

    def optimizer(context: Context) -> optax.GradientTransformation:
        return optax.sgd(context.hparams["server_lr"], context.hparams["momentum"])

    part = Part(
        name="fedavgm",
        hparams={"momentum": momentum},
        hparam_checks={"momentum": zero_to_one},
        server_optimizer=optimizer,
    )
    return compose(part)
