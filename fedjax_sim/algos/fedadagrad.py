"""FedAdagrad."""

from fedjax_sim.algos.compose.adaptive import adaptive
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.schedules import Schedule


def fedadagrad(
    *, b1: float | Schedule = 0.0, tau: float | Schedule = 1e-3, form: str = "paper"
) -> Algorithm:
    """FedAvg with Adagrad on the server. With D = sum(p_i * delta_i), elementwise:

        m = b1 * m + (1 - b1) * D
        v += D^2
        w += server_lr * m / (sqrt(v) + tau)

    The first step moves each weight by about `server_lr`, which therefore defaults to 0.01.

    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.

    Args:
        b1: The decay of m. The paper has no momentum here.
        tau: The larger it is, the less the step adapts.
        form: "paper" starts v at tau^2, and "code" at 0.

    >>> dict(fedadagrad(tau=0.01).hparams)
    {'b1': 0.0, 'tau': 0.01}
    """
    return adaptive("fedadagrad", lambda v, square, hparams: v + square, form, b1=b1, tau=tau)
