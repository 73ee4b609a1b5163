"""A round whose cohort a Selector chooses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import SECONDS, Charges, Plan, Table
from fedjax_sim.core.selection import Pool, Selector
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.plan.sampling import Planner, distinct
from fedjax_sim.engine.plan.tariff import COSTS
from fedjax_sim.engine.server import check_same_shapes

Losses = Callable[[np.ndarray], list[np.ndarray]]
"""Distinct clients in ascending order -> the loss on each of each one's training examples."""


class Selection(NamedTuple):
    """What a State holds for a Selector. It stays on the host."""

    clock: Any
    state: Tree


def first_selection(selector: Selector, num_clients: int) -> Selection:
    """That of a State before the first round."""
    return Selection(np.zeros(()), _arrays(selector, selector.init(num_clients)))


class Selecting:
    """One round of a Selector: `plan` before the clients train, and `after` once they have."""

    def __init__(
        self, planner: Planner, before: Selection, seed: int, round: int, losses: Losses
    ) -> None:
        assert planner.selector is not None
        self._planner, self._selector, self._before = planner, planner.selector, before
        self._seed, self._losses = seed, losses
        self._polled = np.zeros(0, np.int64)
        self._wait, online = planner.online(float(before.clock))
        self._pool = Pool(
            generator=planner.generator(seed, round),
            round=round,
            clock=float(before.clock) + self._wait,
            count=min(planner.started, len(online)),
            clients=online.copy(),
            sizes=planner.roster.sizes,
            seconds=planner.whole_seconds,
            losses=self._poll,
        )

    def plan(self) -> Plan:
        planner, pool = self._planner, self._pool
        chosen = self._selector.choose(_arrays(self._selector, self._before.state), pool)
        clients = np.sort(self._among("choice", chosen, pool.clients, "online clients that train"))
        tariff, wait, polling = planner.tariff, self._wait, None
        if len(self._polled):
            polling = tariff.polling(self._polled)
            if (seconds := tariff.seconds(polling)) is not None:
                polling, wait = polling | {SECONDS: seconds}, wait + seconds.max()
            tariff = tariff.after_sending_to(self._polled)
        clock = float(self._before.clock)
        plan = planner.charged(clients, self._seed, pool.round, pool.generator, clock, wait, tariff)
        assert plan.charges is not None
        if polling is None:
            return plan
        return plan.having(Charges(_added(plan.charges.by_client, polling), plan.charges.totals))

    def after(self, by_client: Table, seconds: float) -> Selection:
        """The Selection after a round that had these rows and took so long."""
        reports = {name: column[by_client["delivered"]] for name, column in by_client.items()}

        def losses(clients: ArrayLike) -> list[np.ndarray]:
            return self._of(
                self._among("losses", clients, reports["client"], "clients that report")
            )

        selector, old = self._selector, self._before.state
        new = selector.update(_arrays(selector, old), reports, replace(self._pool, losses=losses))
        new = _arrays(selector, new)
        check_same_shapes(f"{selector.name}'s state", old, new)
        return Selection(np.array(self._before.clock + seconds), new)

    def _poll(self, clients: ArrayLike) -> list[np.ndarray]:
        asked = self._among("losses", clients, self._pool.clients, "online clients that train")
        self._polled = np.union1d(self._polled, asked)
        return self._of(asked)

    def _of(self, clients: np.ndarray) -> list[np.ndarray]:
        ordered = np.sort(clients)
        found = self._losses(ordered) if len(clients) else []
        return [found[at] for at in np.searchsorted(ordered, clients)]

    def _among(self, what: str, given: ArrayLike, allowed: np.ndarray, who: str) -> np.ndarray:
        owner = f"The clients of {self._selector.name}'s {what}"
        clients = distinct(owner, given, len(self._pool.sizes))
        if len(others := np.setdiff1d(clients, allowed)):
            raise UsageError(f"{owner} must be {who}, and client {others[0]} is none of those.")
        return clients


def _arrays(selector: Selector, state: Tree) -> Tree:
    """A copy of a Selector's state, with arrays for numbers."""
    state = jax.tree.map(np.array, state)
    if any(leaf.dtype.kind not in "biuf" for leaf in jax.tree.leaves(state)):
        raise UsageError(f"{selector.name}'s state can hold only numbers and arrays of numbers.")
    return state


def _added(table: Table, more: Table) -> Table:
    """`table` with the costs of `more` added to its clients' rows, and then the other rows."""
    is_new = ~np.isin(more["client"], table["client"])
    joined = {name: np.concatenate([table[name], more[name][is_new]]) for name in table}
    order = np.argsort(table["client"])
    rows = order[np.searchsorted(table["client"][order], more["client"][~is_new])]
    for name in {*COSTS, SECONDS} & table.keys():
        joined[name][rows] += more[name][~is_new]
    return joined
