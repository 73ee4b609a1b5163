"""Which sampler and which size of cohort an algorithm can run with."""

import inspect
from typing import Any

import numpy as np

from fedjax_sim.algos.selectors import named_sampler
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import Correlated, ForClients, ForExamples, Sampled
from fedjax_sim.core.plan import SAMPLERS, Sampler, poisson, uniform
from fedjax_sim.core.selection import Selector

_DEFAULT_COHORT = 10
_ACCOUNTED = {
    Sampled: "cohorts drawn by Poisson sampling",
    Correlated: "cohorts that keep its limits on participation",
    ForExamples: "steps that follow from the seed",
}


def void(what: str, algorithm: Algorithm) -> UsageError:
    """The refusal of a setting under which a private algorithm's epsilon would not hold."""
    accounted = next(v for kind, v in _ACCOUNTED.items() if isinstance(algorithm.guarantee, kind))
    return UsageError(
        f"{what} would void the guarantee of {algorithm.name}: the accounting is for {accounted}."
    )


def resolved_sampler(
    algorithm: Algorithm, sampler: Sampler | Selector | str, cutoffs: tuple[str, ...]
) -> Sampler | Selector:
    """The sampler itself, if it is given by name. One that the algorithm cannot take is refused."""
    sampler = named_sampler(sampler) if isinstance(sampler, str) else sampler
    try:
        if not isinstance(sampler, Selector):
            inspect.signature(sampler).bind(None, None, None)
    except (TypeError, ValueError):
        raise UsageError(
            "A sampler is a function of (generator, sizes, count), or a Selector."
        ) from None
    if isinstance(algorithm.guarantee, ForClients):
        if sampler is not (poisson if isinstance(algorithm.guarantee, Sampled) else uniform):
            raise void("Another sampler", algorithm)
        for name in cutoffs:
            if name != "deadline":  # with the others, one client's presence displaces another's
                raise void(name, algorithm)
    elif algorithm.guarantee and sampler not in SAMPLERS.values():
        raise void("A sampler that may look at results", algorithm)
    if algorithm.pooled and sampler is not algorithm.sampler:
        raise UsageError(f"A sampler cannot be combined with {algorithm.name}: it has no clients.")
    if algorithm.schedule and (sampler is poisson or sampler not in SAMPLERS.values()):
        raise UsageError(
            f"{algorithm.name} draws clients one at a time, so its sampler is uniform or size."
        )
    return sampler


def mean_cohort(algorithm: Algorithm, count: int | None, everyone: int) -> float:
    """A whole number, unless a guarantee's rate sets it."""
    if count and count > everyone and not algorithm.pooled:
        raise UsageError(
            f"clients_per_round is {count}, but only {everyone} clients have training examples."
        )
    if isinstance(algorithm.guarantee, ForClients):
        mean = algorithm.guarantee.rate * everyone
        if count is not None and count != max(1, round(mean)):
            raise UsageError(
                f"clients_per_round is {count}, but the rate of {algorithm.name} gives cohorts of "
                f"{mean:g} on average. Leave it out."
            )
        return min(mean, everyone)
    if count is None or algorithm.pooled:
        whole = algorithm.full_participation or algorithm.everyone_by_default
        count = everyone if whole else min(algorithm.default_cohort or _DEFAULT_COHORT, everyone)
    if algorithm.full_participation and count < everyone:
        raise UsageError(
            f"{algorithm.name} needs all {everyone} clients in every round, and "
            f"clients_per_round is {count}."
        )
    return int(count)


def distinct(what: str, given: Any, limit: int) -> np.ndarray:
    """`given` as indices below `limit`, of which none may repeat. `what` names them."""
    indices = np.asarray(given)
    whole = indices.ndim == 1 and (indices.dtype.kind in "iu" or not len(indices))
    within = whole and ((indices >= 0) & (indices < limit)).all()
    if not within or len(set(indices.tolist())) < len(indices):
        raise UsageError(f"{what} must be distinct, and from 0 to {limit - 1}, as whole numbers.")
    return indices.astype(np.int64)
