"""Gradient tracking."""

import os
from typing import NamedTuple

import jax.numpy as jnp

from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.structures.gossip import Exchange, gossip, one_step
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.task import Params
from fedjax_sim.core.training import BY_SGD


class Trackers(NamedTuple):
    """What the nodes keep beside their models, [nodes, ...]."""

    mixed: Params  # W s, to which the next gradient's change is yet to be added
    gradients: Params  # each node's last


def gradient_tracking(*, topology: str | os.PathLike[str] = "ring") -> Algorithm:
    """Each node steps along s_i, which tracks the mean gradient of all nodes.

        s_i = sum(W_ij * s_j) + g_i(x_i) - the node's last gradient
        x_i = sum(W_ij * x_j) - client_lr * s_i

    So it reaches the optimum at a constant rate, however the nodes' data differ. A round is one
    step; with `local_steps` or `local_epochs`, g_i is the sum of the gradients along those steps.

    Nedic, Olshevsky and Shi, "Achieving Geometric Convergence for Distributed Optimization over
    Time-Varying Graphs", SIAM Journal on Optimization, 2017.

    Args:
        topology: As for `gossip_sgd`.

    >>> gradient_tracking().everyone_by_default
    True
    """

    def rule(nodes: Exchange) -> tuple[Params, Trackers]:
        (mixed, last), rate = nodes.state, nodes.context.hparams["client_lr"]
        new = trees.scale(-1 / jnp.where(rate > 0, rate, 1), nodes.deltas)
        gradients = nodes.where_active(trees.where(rate > 0, new, last), last)
        s = trees.add(mixed, trees.sub(gradients, last))
        stepped = trees.sub(nodes.mix(nodes.params), trees.scale(rate, s))
        return nodes.where_active(stepped, nodes.params), Trackers(nodes.mix(s), gradients)

    def init(params: Params) -> Trackers:
        return Trackers(trees.zeros_like(params), trees.zeros_like(params))

    part = Part(name="gradient_tracking", batches=one_step, defaults=BY_SGD)
    return gossip(part, topology, rule, init=init, vectors=2)
