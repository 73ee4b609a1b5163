"""The host's plan for a round: who takes part, how much they do, and whose update arrives."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

SECONDS = "simulated_seconds"
Table = dict[str, np.ndarray]  # columns with a row for each client


class Charges(NamedTuple):
    """What a round costs, where that does not follow from its clients and their steps alone."""

    by_client: Table  # the plan's clients, in its order; then any whose work is not simulated
    totals: Mapping[str, Any]  # the round's figures besides the sums of the clients' costs


class _Columns(NamedTuple):
    clients: np.ndarray
    steps: np.ndarray
    delivered: np.ndarray


class Plan(_Columns):
    """A round's cohort, as a tuple of three columns. Samplers, dropout and deadlines act on it.

    Attributes:
        clients: int [cohort]: indices into the data's clients, each at most once.
        steps: int [cohort]: each one's budget of steps in the pass named "train".
        delivered: bool [cohort]: whether its update arrives and its state is kept.
        charges: Set by whatever timed the round. A changed copy, as from `_replace`, has none.
        fields: int [cohort], for each of the algorithm's `plan_fields`. Nor has a copy these.
    """

    charges: Charges | None = None
    fields: Mapping[str, np.ndarray] = MappingProxyType({})

    def having(self, charges: Charges | None, **fields: np.ndarray) -> "Plan":
        """A plan of the same columns, with these charges and fields."""
        plan = Plan(*self)
        plan.charges, plan.fields = charges, fields
        return plan

    @classmethod
    def of(cls, charges: Charges, cohort: int, **fields: np.ndarray) -> "Plan":
        """The plan in which the clients of the first `cohort` rows do what they are charged for."""
        columns = (charges.by_client[name] for name in ("client", "local_steps", "delivered"))
        return cls(*(column[:cohort].copy() for column in columns)).having(charges, **fields)


Sampler = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]
"""(generator, sizes of the clients that can train, clients_per_round) -> positions in sizes."""


def uniform(generator: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """Draws `count` clients, all equally likely, without replacement."""
    return generator.choice(len(sizes), count, replace=False)


def by_size(generator: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """Draws clients without replacement, each with a chance in proportion to its examples."""
    return generator.choice(len(sizes), count, replace=False, p=sizes / sizes.sum())


def poisson(generator: np.random.Generator, sizes: np.ndarray, count: float) -> np.ndarray:
    """Takes each client independently, with the chance that makes `count` the mean cohort."""
    # The same distribution as a coin for each client, at a cost that follows the cohort.
    return uniform(generator, sizes, generator.binomial(len(sizes), count / len(sizes)))


SAMPLERS: dict[str, Sampler] = {"uniform": uniform, "size": by_size, "poisson": poisson}
