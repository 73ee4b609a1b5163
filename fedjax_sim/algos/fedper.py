"""FedPer."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.heads import HEAD, check_pattern
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm


def fedper(*, personal: str = HEAD) -> Algorithm:
    """FedAvg on a shared base, with the other arrays kept and trained by each client.

    Personal arrays cost no bytes, and each client is evaluated with its own. A client that has
    never taken part has the initial ones, as does the saved global model.

    Arivazhagan et al., "Federated Learning with Personalization Layers", arXiv:1912.00818.

    Args:
        personal: A regular expression, searched for in the names of parameters and BatchNorm
            statistics. The reference models call their last layer "head".

    >>> fedper(personal="head|norm").client_model is not None
    True
    """
    check_pattern("personal", personal)
    return compose(Part(name="fedper", personal=personal))
