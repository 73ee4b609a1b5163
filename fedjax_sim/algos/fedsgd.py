"""FedSGD."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.training import BY_SGD, Batches


def fedsgd() -> Algorithm:
    """One gradient step a round: w -= client_lr * sum(p_i * G_i).

    G_i is the gradient of client i's mean loss on all its examples. The run's batch size, epochs
    and steps do not apply. With every client taking part, this is centralized gradient descent.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
    AISTATS 2017.

    >>> fedsgd().passes[0].batches
    Batches(size=0, epochs=1, steps=None, fraction=None)
    """
    return compose(Part(name="fedsgd", batches=Batches(), defaults=BY_SGD))
