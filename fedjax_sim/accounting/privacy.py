"""Epsilon, from dp-accounting's Renyi accountant, which is imported late because that is slow."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fedjax_sim.core.algorithm import Guarantee
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, check_number

_NOISES = (1e-2, 1e6)  # the range in which a multiplier is looked for


def epsilon_after(guarantee: Guarantee, rounds: int) -> float:
    """The epsilon that `rounds` rounds under `guarantee` spend. It is infinite without noise."""
    from dp_accounting.rdp import compute_epsilon

    if not rounds:
        return 0.0
    orders, divergences = _one_round(guarantee)
    return float(compute_epsilon(orders, rounds * divergences, guarantee.delta)[0])


def calibrate_noise(
    *, epsilon: float, rate: float, rounds: int, delta: float = Guarantee.delta
) -> float:
    """The least noise multiplier, to four digits, with which `privacy` stays within `epsilon`.

    Args:
        epsilon: What all the rounds together may spend.
        rate: The chance that a client joins a round.
        rounds: The length of the run.
        delta: The delta at which epsilon is stated.
    """
    check_number("dp_epsilon", epsilon, positive=True)
    check_count("With dp_epsilon, rounds", rounds, least=1)
    if epsilon is None or callable(epsilon) or rounds is None:
        raise UsageError("dp_epsilon and rounds must each be one number.")
    guarantee = Guarantee(rate=rate, noise=1.0, delta=delta)

    def suffices(noise: float) -> bool:
        return epsilon_after(replace(guarantee, noise=noise), rounds) <= epsilon

    low, high = _NOISES
    if suffices(low) or not suffices(high):
        raise UsageError(f"No noise multiplier from {low:g} to {high:g} gives epsilon {epsilon:g}.")
    # Bisected over short decimals, so that every machine finds the same one and a run can resume.
    while (middle := float(f"{np.sqrt(low * high):.4g}")) not in (low, high):
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@lru_cache(maxsize=256)
def _one_round(guarantee: Guarantee) -> tuple[list[float], Any]:
    """The Renyi orders, and a round's divergence at each. Those of several rounds add up."""
    import dp_accounting

    noise = dp_accounting.GaussianDpEvent(guarantee.noise)
    accountant = dp_accounting.rdp.RdpAccountant()
    with _without_convergence_warnings():
        accountant.compose(dp_accounting.PoissonSampledDpEvent(guarantee.rate, noise))
    return accountant.orders.tolist(), accountant.rdp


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
