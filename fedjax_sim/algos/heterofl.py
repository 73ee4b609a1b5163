"""HeteroFL."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.part import Part, equal_weight
from fedjax_sim.algos.structures.tiers import TIER, Capacities, Widths, listed_capacities, tiered
from fedjax_sim.algos.structures.units import find_units
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model


def heterofl(*, capacities: Capacities = (1, 0.5, 0.25)) -> Algorithm:
    """A client of capacity r trains the first ceil(r * n) of each hidden layer's n units.

    In its training those units' outputs are divided by r. Each entry of the global model becomes
    its mean over the clients that held it, or stays if none did. The default `client_lr` is the
    usual one times the least capacity.

    Diao, Ding and Tarokh, "HeteroFL: Computation and Communication Efficient Federated Learning
    for Heterogeneous Clients", ICLR 2021.

    Args:
        capacities: The values of r. Equally many clients have each, so repeat one to make it more
            common. The fastest devices of a fleet have the largest.

    >>> len(heterofl(capacities="1,1/2,1/2").tiers.algorithms)
    2
    """
    return narrowed("heterofl", capacities, rolls=False)


def narrowed(name: str, capacities: Capacities, *, rolls: bool) -> Algorithm:
    """A method whose clients train some of each hidden layer's units."""
    # Dividing the units' outputs by a capacity lengthens the steps.
    part = Part(name=name, weight=equal_weight, rate_factor=min(listed_capacities(capacities)))
    return tiered(part, capacities, find_units, _mean_over_holders, rolls=rolls)


def _mean_over_holders(widths: Widths, model: Model, uploads: Uploads, context: Context) -> Model:
    """Each entry's mean change on the clients that held it."""
    holders = widths.held(model, uploads.sum.parts[TIER])
    return jax.tree.map(lambda total, n: total / jnp.where(n > 0, n, 1), uploads.sum.model, holders)
