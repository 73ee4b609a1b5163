"""DFedAvgM."""

import os
from dataclasses import replace

from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.stages.stage import with_client
from fedjax_sim.algos.structures.gossip import Exchange, gossip
from fedjax_sim.algos.structures.structure import own_hparam
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params
from fedjax_sim.core.training import BY_SGD


def dfedavgm(
    *, momentum: float | Schedule = 0.9, topology: str | os.PathLike[str] = "ring"
) -> Algorithm:
    """Each node trains its model x_i into y_i, and then averages with its neighbours.

        x_i = sum(W_ij * y_j)

    Momentum lengthens the steps, so the default `client_lr` is a fifth of the usual.

    Sun, Li and Wang, "Decentralized Federated Averaging", IEEE TPAMI 2022.

    Args:
        momentum: That of local SGD. It restarts in each round.
        topology: As for `gossip_sgd`.

    >>> dict(dfedavgm().hparams)
    {'momentum': 0.9}
    """

    def with_momentum(client: Client) -> Client:
        if client.training.client_momentum or client.training.client_optimizer != "sgd":
            raise UsageError(
                "dfedavgm trains by SGD with its own momentum, which hparams sets. It takes no "
                "client_momentum or client_optimizer."
            )
        own = own_hparam(client, "dfedavgm", "momentum")
        return replace(client, hparams={**client.hparams, "client_momentum": own})

    def rule(nodes: Exchange) -> tuple[Params, None]:
        return nodes.mix(trees.add(nodes.params, nodes.deltas)), None

    part = Part(
        name="dfedavgm",
        hparams={"momentum": momentum},
        hparam_checks={"momentum": zero_to_one},
        defaults=BY_SGD,
        rate_factor=0.2,
    )
    return gossip(part, topology, rule, local=lambda inner: with_client(inner, with_momentum))
