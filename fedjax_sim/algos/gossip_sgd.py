"""Decentralized parallel SGD."""

import os

from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.structures.gossip import Exchange, gossip, one_step
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.task import Params


def gossip_sgd(*, topology: str | os.PathLike[str] = "ring") -> Algorithm:
    """D-PSGD: each node averages its neighbours' models, and takes a step from its own.

        x_i = sum(W_ij * x_j) - client_lr * g_i(x_i)

    W has Metropolis's weights. A round is one step, unless `local_steps` or `local_epochs` is set.

    Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms?", NeurIPS 2017.

    Args:
        topology: "ring", "torus", "complete", "random:DEGREE", or a table's file with the columns
            "source" and "target". The nodes are the clients that have training examples.

    >>> dict(gossip_sgd(topology="random:4").constants)
    {'topology': 'random:4'}
    """

    def rule(nodes: Exchange) -> tuple[Params, None]:
        return trees.add(nodes.mix(nodes.params), nodes.deltas), None

    return gossip(Part(name="gossip_sgd", batches=one_step), topology, rule)
