"""FedRolex."""

from fedjax_sim.algos.heterofl import narrowed
from fedjax_sim.algos.structures.tiers import Capacities
from fedjax_sim.core.algorithm import Algorithm


def fedrolex(*, capacities: Capacities = (1, 0.5, 0.25)) -> Algorithm:
    """HeteroFL with a cyclic window of units, which moves on by one unit in each round.

    So all units are trained, even if no client can hold the whole model.

    Alam, Liu, Yan and Zhang, "FedRolex: Model-Heterogeneous Federated Learning with Rolling
    Sub-Model Extraction", NeurIPS 2022.

    Args:
        capacities: As for `heterofl`.

    >>> fedrolex(capacities=0.5).constants["capacities"]
    '0.5'
    """
    return narrowed("fedrolex", capacities, rolls=True)
