"""FedAdam."""

from fedjax_sim.algos.compose.adaptive import adaptive, default_b2
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.schedules import Schedule


def fedadam(
    *,
    b1: float | Schedule = 0.9,
    b2: float | Schedule | None = None,
    tau: float | Schedule = 1e-3,
    form: str = "paper",
) -> Algorithm:
    """FedAvg with Adam on the server. With D = sum(p_i * delta_i), elementwise:

        m = b1 * m + (1 - b1) * D
        v = b2 * v + (1 - b2) * D^2
        w += server_lr * m / (sqrt(v) + tau)

    A step moves each weight by about `server_lr`, which therefore defaults to 0.01.

    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.

    Args:
        b1: The decay of m.
        b2: The decay of v: by default 0.99 for "paper" and 0.999 for "code".
        tau: The larger it is, the less the step adapts.
        form: "paper" starts v at tau^2. "code" starts it at 0, and multiplies step t, from 1, by
            sqrt(1 - b2^t) / (1 - b1^t).

    >>> dict(fedadam(form="code").hparams)
    {'b1': 0.9, 'b2': 0.999, 'tau': 0.001}
    """
    return adaptive(
        "fedadam",
        lambda v, square, hparams: hparams["b2"] * v + (1 - hparams["b2"]) * square,
        form,
        b1=b1,
        b2=default_b2(b2, form),
        tau=tau,
    )
