"""FedProx."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params


def fedprox(*, mu: float | Schedule = 0.1) -> Algorithm:
    """FedAvg with the penalty (mu / 2) |y - w|^2 on each client's model y.

    Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.

    Args:
        mu: The pull toward the global model w. Training is stable while client_lr * mu < 2.

    >>> dict(fedprox(mu=1.0).hparams)
    {'mu': 1.0}
    """

    def pull(params: Params, local: Local) -> Params:
        return trees.scale(local.hparams["mu"], trees.sub(params, local.params))

    part = Part(
        name="fedprox", hparams={"mu": mu}, hparam_checks={"mu": non_negative}, correction=pull
    )
    return compose(part)
