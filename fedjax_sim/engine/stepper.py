"""One round from end to end: its clients, the server's half, and the commit of its results."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.algorithm import Uploads
from fedjax_sim.core.errors import DivergedError
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import server
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.clients import Outcome
from fedjax_sim.engine.metrics import Ledger
from fedjax_sim.engine.plan.layout import Lane
from fedjax_sim.engine.program import Clock, Program
from fedjax_sim.engine.runner import Prepared
from fedjax_sim.engine.state.state import Metrics, State


class Served(NamedTuple):
    """The result of the server's half."""

    server: Tree
    metrics: Mapping[str, Any]
    finite: Any


class ServerHalf:
    """The algorithm's update, compiled."""

    def __init__(self, program: Program, devices: Devices) -> None:
        self._algorithm = program.algorithm
        self._update: Any = partial(server.update, program)
        if not devices.debug and devices.platform == "cpu":
            self._update = backend_for("cpu").accelerate(self._update)
        self._compiled = devices.compile(self.update, out_shardings=devices.whole)

    def update(
        self, state: Tree, uploads: Uploads, arrivals: server.Arrivals | None, clock: Clock
    ) -> Served:
        new, found = self._update(state, uploads, arrivals, clock)
        return Served(new, found, server.is_finite(new))

    def is_due(self, prepared: Prepared) -> bool:
        return bool(prepared.plan.delivered.any()) or self._algorithm.updates_when_empty

    def __call__(self, state: Tree, prepared: Prepared, outcome: Outcome, clock: Clock) -> Served:
        if not self.is_due(prepared):
            return Served(state, {}, True)
        arrivals = None
        if self._algorithm.needs_each:
            plan, slots = prepared.plan, prepared.layout.slots
            chosen: Any = (slots[plan.delivered], plan.clients[plan.delivered])
            if self._algorithm.pads_each:  # by repeats, up to a length that seldom changes
                chosen = [np.resize(one, len(prepared.layout.lanes)) for one in chosen]
            arrivals = server.Arrivals(outcome.slots._replace(state=None), *chosen)
        return self._compiled(state, outcome.uploads, arrivals, clock)


def commit(
    state: State, prepared: Prepared, outcome: Outcome, served: Served, ledger: Ledger
) -> tuple[State, Metrics]:
    """Waits for a round's results and, unless it diverged, writes its clients' state."""
    plan, layout, stores, round = prepared.plan, prepared.layout, state._stores, state.round + 1
    metrics = ledger.account(round, plan, layout, outcome.slots.metrics, served.metrics)
    if ledger.losses_diverged(metrics) or not np.asarray(served.finite):
        raise DivergedError(
            f"Training diverged in round {round}: the loss or the model is no longer "
            "finite. A lower learning rate, or scaled features, may help.",
            round,
        )
    if stores.round is not None:
        delivered = Lane.read(layout.lanes.T).delivered > 0
        stores.clients.write(layout.clients, outcome.slots.state, delivered)
        if stores.examples is not None:
            stores.examples.write(layout, outcome.examples, plan.delivered)
        stores.round = round
    return State(round, served.server, stores), metrics
