"""Samplers that look at the clients' losses: power-of-choice and Oort."""

from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.plan import SAMPLERS, Sampler, Table, by_size
from fedjax_sim.core.selection import Pool, Selector
from fedjax_sim.core.settings import check_count

_WINDOW = 20  # the rounds over which Oort's pacer sums utility


def power_of_choice(d: int | None = None) -> Selector:
    """Draws d candidates in proportion to their sizes, and takes those with the highest loss.

    Cho, Wang and Joshi, "Towards Understanding Biased Client Selection in Federated Learning",
    AISTATS 2022.

    Args:
        d: The number of candidates, each of which downloads the model and reports its mean loss.
            By default three times the cohort.

    >>> power_of_choice(30).name
    'power_of_choice:30'
    """
    check_count("The number of candidates", d, least=1)

    def choose(state: None, pool: Pool) -> np.ndarray:
        if d is not None and d < pool.count:
            raise UsageError(f"power_of_choice cannot choose {pool.count} of {d} candidates.")
        count = min(d or 3 * pool.count, len(pool.clients))
        candidates = pool.clients[by_size(pool.generator, pool.sizes[pool.clients], count)]
        losses = np.array([own.mean() for own in pool.losses(candidates)])
        return candidates[np.argsort(-losses, kind="stable")[: pool.count]]

    return Selector(name=f"power_of_choice:{d}" if d else "power_of_choice", choose=choose)


def oort() -> Selector:
    """Prefers clients with high losses and quick devices, and goes on trying unseen ones.

    A client's utility is the examples that it trained on, times the root of its mean squared loss.
    A share of the cohort, from 0.9 down to 0.2, is unseen clients. The others are drawn by
    `oort_scores`. Clients slower than a percentile of the durations are penalized, and that
    percentile rises by 5 whenever 20 rounds gather within 10% of the utility of the 20 before.

    Lai, Zhu, Madhyastha and Chowdhury, "Oort: Efficient Federated Learning via Guided Participant
    Selection", OSDI 2021.

    >>> oort().name
    'oort'
    """

    def init(num_clients: int) -> dict[str, Any]:
        return {
            "utility": np.zeros(num_clients),
            "last_round": np.zeros(num_clients, np.int64),  # counted from 1; 0 if unseen
            "percentile": 10.0,
            "gathered": np.zeros(2 * _WINDOW),
        }

    def choose(state: dict[str, Any], pool: Pool) -> np.ndarray:
        clients, generator = pool.clients, pool.generator
        pace = np.ones(len(clients))
        if pool.seconds is not None:
            seconds = pool.seconds[clients]
            pace = slowness_penalty(seconds, np.percentile(seconds, state["percentile"]))
        is_seen = state["last_round"][clients] > 0
        seen, unseen = clients[is_seen], clients[~is_seen]
        wanted = round(max(0.2, 0.9 * 0.95**pool.round) * pool.count)
        known = min(len(seen), pool.count - min(wanted, len(unseen)))
        chosen = [_draw(generator, unseen, pool.sizes[unseen] * pace[~is_seen], pool.count - known)]
        if known:
            own = state["utility"][seen], state["last_round"][seen]
            scores = oort_scores(*own, pool.round + 1) * pace[is_seen]
            near = scores >= 0.7 * np.sort(scores)[-known]
            chosen.append(_draw(generator, seen[near], scores[near], known))
        return np.concatenate(chosen)

    def update(state: dict[str, Any], reports: Table, pool: Pool) -> dict[str, Any]:
        clients, round = reports["client"], pool.round + 1
        spread = [np.sqrt(np.square(own, dtype=float).mean()) for own in pool.losses(clients)]
        utility = np.nan_to_num(reports["examples_trained"] * np.array(spread), posinf=0)
        state["utility"][clients], state["last_round"][clients] = utility, round
        state["gathered"] = np.append(state["gathered"][1:], utility.sum())
        before, latest = state["gathered"].reshape(2, _WINDOW).sum(axis=1)
        if round % _WINDOW == 0 and round > _WINDOW and abs(latest - before) <= 0.1 * before:
            state["percentile"] = min(100.0, state["percentile"] + 5)
        return state

    return Selector(name="oort", choose=choose, init=init, update=update)


def oort_scores(utility: np.ndarray, last_round: np.ndarray, round: int) -> np.ndarray:
    """Utility, capped and scaled to run from 0 to 1, plus a bonus for a long absence."""
    capped = np.minimum(utility, np.percentile(utility, 98))
    scaled = (capped - capped.min()) / (np.ptp(capped) or 1)
    return scaled + np.sqrt(0.1 * np.log(round) / last_round)


def slowness_penalty(seconds: np.ndarray, preferred: float) -> np.ndarray:
    """The factor on the score of a client whose round takes so long.

    >>> slowness_penalty(np.array([1.0, 3.0, 6.0]), 3.0).tolist()
    [1.0, 1.0, 0.25]
    """
    return np.square(preferred / np.maximum(seconds, preferred))


def _draw(
    generator: np.random.Generator, clients: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    return clients[by_size(generator, weights, count)] if count else clients[:0]


def named_sampler(name: str) -> Sampler | Selector:
    """The sampler of a name such as "size", "oort" or "power_of_choice:30"."""
    kind, _, candidates = name.partition(":")
    if kind == "power_of_choice" and candidates.isdecimal():
        return power_of_choice(int(candidates))
    known: dict[str, Any] = {**SAMPLERS, "power_of_choice": power_of_choice(), "oort": oort()}
    check_choice("sampler", name, known)
    return known[name]
