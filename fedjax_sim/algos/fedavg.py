"""FedAvg."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.core.algorithm import Algorithm


def fedavg() -> Algorithm:
    """Federated averaging.

    Each client trains from the global model w and returns its change, delta_i. With p_i the
    client's share of the cohort's examples, the server sets w += server_lr * sum(p_i * delta_i).

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
    AISTATS 2017.

    >>> fedavg().name
    'fedavg'
    """
    return compose()
