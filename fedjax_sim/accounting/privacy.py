"""Epsilon, from dp-accounting's accountants, which are imported late because that is slow."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import Correlated, ForClients, Guarantee, for_clients
from fedjax_sim.core.settings import check_count, check_number

_NOISES = (1e-2, 1e6)  # the range in which a multiplier is looked for

G = TypeVar("G", bound=Guarantee)


def epsilon_after(guarantee: ForClients, rounds: int) -> float:
    """The epsilon that `rounds` rounds under `guarantee` spend. It is infinite without noise."""
    if not (isinstance(guarantee, Correlated) and rounds):
        return sampled_epsilon(guarantee, guarantee.rate, rounds)
    import dp_accounting

    noise = guarantee.noise / sensitivity(guarantee, rounds)
    if guarantee.accountant == "pld":  # one Gaussian's privacy losses have a closed form
        return float(dp_accounting.get_epsilon_gaussian(noise, guarantee.delta))
    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(noise))
    return float(accountant.get_epsilon(guarantee.delta))


def sensitivity(guarantee: Correlated, rounds: int) -> float:
    """The most by which one client changes C times the rounds' sums, in units of the clip.

    C's entries are positive and fall, so the worst client joins as early and often as it may.
    """
    gap = guarantee.min_separation
    turns = -(-rounds // gap)
    later = np.power.outer(guarantee.THETA, np.arange(turns * gap - 1))
    column = np.append(1, guarantee.OMEGA @ later)
    # The sum of the columns 0, gap, 2 gap and so on, less those past the last participation.
    total = column.reshape(turns, gap).cumsum(axis=0)
    if (most := guarantee.max_participations or turns) < turns:
        total[most:] -= total[:-most].copy()
    return float(np.linalg.norm(total.ravel()[:rounds]))


@lru_cache(maxsize=2**16)
def sampled_epsilon(guarantee: Guarantee, rate: float, events: int) -> float:
    """The epsilon of so many Gaussian mechanisms, each on a Poisson sample at this rate."""
    from dp_accounting.rdp import compute_epsilon

    if not events:
        return 0.0
    if not guarantee.noise:
        return math.inf
    if guarantee.accountant == "pld":
        losses = _privacy_losses(rate, guarantee.noise).self_compose(events)
        return float(losses.get_epsilon_for_delta(guarantee.delta))
    orders, divergences = _divergences(rate, guarantee.noise)
    return float(compute_epsilon(orders, events * divergences, guarantee.delta)[0])


def largest_epsilon(guarantee: Guarantee, rates: np.ndarray, events: np.ndarray) -> float:
    """The largest `sampled_epsilon` of these pairs. It skips those that another tops in both."""
    order = np.lexsort((-events, -rates))
    most_before = np.maximum.accumulate(np.append(0, events[order]))[:-1]
    kept = order[events[order] > most_before]
    pairs = zip(rates[kept].tolist(), events[kept].tolist(), strict=True)
    return max((sampled_epsilon(guarantee, *pair) for pair in pairs), default=0.0)


def calibrate_noise(
    *,
    epsilon: float,
    rate: float,
    rounds: int,
    delta: float = Guarantee.delta,
    accountant: str = Guarantee.accountant,
    correlated: bool = False,
    min_separation: int | None = None,
    max_participations: int | None = None,
) -> float:
    """The least noise multiplier, to four digits, with which `privacy` stays within `epsilon`.

    Args:
        epsilon: What all the rounds together may spend.
        rate: The chance that a client joins a round.
        rounds: The length of the run.
        delta, accountant, correlated, min_separation, max_participations: As for `privacy`.
    """
    guarantee = for_clients(
        rate=rate,
        noise=1.0,
        delta=delta,
        accountant=accountant,
        correlated=correlated,
        min_separation=min_separation,
        max_participations=max_participations,
    )
    return least_noise(guarantee, lambda own: epsilon_after(own, rounds), epsilon, rounds)


def least_noise(guarantee: G, spent: Callable[[G], float], epsilon: float, rounds: int) -> float:
    """The least noise of a guarantee like this one, to four digits, that spends at most epsilon."""
    check_number("dp_epsilon", epsilon, positive=True)
    check_count("With dp_epsilon, rounds", rounds, least=1)
    if epsilon is None or callable(epsilon) or rounds is None:
        raise UsageError("dp_epsilon and rounds must each be one number.")

    def suffices(noise: float) -> bool:
        return spent(replace(guarantee, noise=noise)) <= epsilon

    low, high = _NOISES
    if guarantee.accountant == "pld":  # slow at little noise, so it is approached from above
        low = least_noise(replace(guarantee, accountant="rdp"), spent, epsilon, rounds)
        while suffices(low):
            low, high = float(f"{0.8 * low:.4g}"), low
    if suffices(low) or not suffices(high):
        raise UsageError(f"No noise multiplier from {low:g} to {high:g} gives epsilon {epsilon:g}.")
    # Bisected over short decimals, so that every machine finds the same one and a run can resume.
    while (middle := float(f"{np.sqrt(low * high):.4g}")) not in (low, high):
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@lru_cache(maxsize=2**12)
def _divergences(rate: float, noise: float) -> tuple[list[float], Any]:
    """The Renyi orders, and one event's divergence at each. Those of several events add up."""
    import dp_accounting

    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    accountant = dp_accounting.rdp.RdpAccountant()
    with _without_convergence_warnings():
        accountant.compose(event)
    return accountant.orders.tolist(), accountant.rdp


@lru_cache(maxsize=64)
def _privacy_losses(rate: float, noise: float) -> Any:
    """One event's privacy loss distribution, as PLDAccountant makes it."""
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(noise, sampling_prob=rate)


@contextmanager
def _without_convergence_warnings() -> Iterator[None]:
    """The accountant warns of each order whose series does not converge, and leaves it out."""

    def important(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(important)
    try:
        yield
    finally:
        logger.removeFilter(important)
