"""LEAF's minibatch SGD."""

import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_number
from fedjax_sim.core.training import BY_SGD, Batches


def minibatch_sgd(*, f: float = 0.1) -> Algorithm:
    """One SGD step a round on b_i = max(1, floor(f * n_i)) examples of each client.

    Clients are weighted by b_i, so a round is one step on all the drawn examples together. The
    run's batch size, epochs and steps do not apply.

    Caldas et al., "LEAF: A Benchmark for Federated Settings", arXiv:1812.01097.

    Args:
        f: The fraction of its examples that a client draws, without replacement. 1 is FedSGD.

    >>> minibatch_sgd(f=0.25).passes[0].batches.fraction
    0.25
    """
    check_number("f", f, most=1, positive=True)
    if f is None or callable(f):
        raise UsageError("f must be one number for the whole run, above 0 and at most 1.")
    part = Part(
        name="minibatch_sgd",
        defaults=BY_SGD,
        batches=Batches(fraction=f),
        # b_i is read off the batch: floor(f * n_i) in float32 can be off by one.
        begin=lambda local: jnp.ones((), int),
        step=lambda b_i, batch, local: jnp.asarray(batch.size, b_i.dtype),
        weight=lambda local: local.carry,
    )
    return compose(part)
