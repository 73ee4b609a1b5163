"""The round, as one pure function. Steps, runs, sweeps and users' own scans all go through it.

    carried  = read(state, cohort)                     # the server's state and the cohort's rows
    outcome  = the clients' phase (carried, inputs)
    update   = the server's phase (carried.server, outcome)
    state    = commit(state, cohort, proposal)         # writes the delivered clients' rows

A Round is given its two phases, either as plain functions to trace or compiled one by one. So the
clients' phase can run on several CPU streams, and a step can look at a proposal before it commits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.clients import Outcome, Shared
from fedjax_sim.engine.inputs import Cohort, Fixed, Inputs
from fedjax_sim.engine.server import Arrivals, Update
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import Rows


class Carried(NamedTuple):
    """The part of a State that one round reads."""

    server: Tree
    clients: Rows  # by slot
    examples: Rows | None  # by row of the cohort's table


class Proposal(NamedTuple):
    """A round's results, before any of them is written to a store."""

    update: Update
    measured: Mapping[str, Any]  # the clients' metrics, [slots]
    clients: Tree  # the clients' new state, [slots, ...]
    examples: Tree  # the examples' new state, [capacity, ...]


class Outputs(NamedTuple):
    """What `Simulation.round` measured. After a scan, each array has a leading round axis.

    Attributes:
        metrics: "train_loss" and the clients' other metrics, as means over the examples that the
            delivered clients trained on; "clients" and "delivered"; and the server's metrics. A
            figure that a round lacks, because nothing arrived, is NaN.
        by_client: The columns "client", "delivered" and the clients' metrics, [slots]. Their order
            is arbitrary, and "client" is -1 in a slot that is empty.
        diverged: Whether the server's state or a delivered client's loss is no longer finite.
    """

    metrics: dict[str, jax.Array]
    by_client: dict[str, jax.Array]
    diverged: jax.Array


@dataclass(frozen=True)
class Round:
    """A federated round.

    Attributes:
        clients_phase: As `clients.ClientsPhase`.
        server_phase: As `server.server_phase`, bound to its program.
        main: The position of the pass named "train".
    """

    clients_phase: Callable[..., Outcome]
    server_phase: Callable[..., Update]
    main: int

    def __call__(self, fixed: Fixed, state: State, inputs: Inputs) -> tuple[State, Outputs]:
        proposal = self.propose(fixed, read(state, inputs.cohort), inputs)
        return commit(state, inputs.cohort, proposal), self._outputs(inputs.cohort, proposal)

    def propose(
        self, fixed: Fixed, carried: Carried, inputs: Inputs, ceiling: Any = None
    ) -> Proposal:
        """Both phases. `ceiling` is the maximum of the lane tables of trials under one `vmap`."""
        outcome = run_clients(self.clients_phase, fixed, carried, inputs, ceiling)
        return self.conclude(fixed, carried.server, outcome, inputs)

    def conclude(self, fixed: Fixed, server: Tree, outcome: Outcome, inputs: Inputs) -> Proposal:
        """The server's phase, on what the clients' phase gave."""
        cohort = inputs.cohort

        def update(messages: int | None) -> Update:
            if messages is None:
                return Update(server, {}, False)
            arrivals = None
            if cohort.arrivals is not None:
                uploads = outcome.slots._replace(state=None)
                arrivals = Arrivals(uploads, *cohort.arrivals[:, :messages])
            return self.server_phase(
                server,
                outcome.uploads,
                arrivals,
                inputs.scalars,
                fixed.frozen,
                cohort.fields,
                fixed.public,
            )

        cases = [partial(update, messages) for messages in cohort.cases]
        updated = cases[0]() if len(cases) == 1 else _switch(cohort.case, cases)
        examples = example_state(outcome, cohort)
        return Proposal(updated, outcome.slots.metrics, outcome.slots.state, examples)

    def _outputs(self, cohort: Cohort, proposal: Proposal) -> Outputs:
        slots, delivered = cohort.slots, cohort.delivered
        weights = jnp.where(delivered, slots.batch_plans[self.main].examples, 0)
        shares = weights / jnp.maximum(weights.sum(), 1)
        measured = {k: v for k, v in proposal.measured.items() if not k.startswith("_")}
        means = {
            name: jnp.where(weights.any(), jnp.where(delivered, values, 0) @ shares, jnp.nan)
            for name, values in measured.items()
        }
        counts = {"clients": slots.occupied.sum(), "delivered": delivered.sum()}
        columns = {"client": jnp.where(slots.occupied, slots.index, -1), "delivered": delivered}
        metrics = counts | means | dict(proposal.update.metrics)
        return Outputs(metrics, columns | measured, jnp.asarray(proposal.update.diverged))


def read(state: State, cohort: Cohort) -> Carried:
    """What a round needs of a state. Rows that wait on the host or on disk are fetched."""
    rows = cohort.example_rows
    examples = None if rows is None else state.examples.select(rows.index)
    return Carried(state.server, state.clients.select(cohort.client_rows), examples)


def run_clients(
    phase: Callable[..., Outcome],
    fixed: Fixed,
    carried: Carried,
    inputs: Inputs,
    ceiling: Any = None,
) -> Outcome:
    """The clients' phase alone."""
    cohort = inputs.cohort
    data = fixed.data | cohort.streamed
    layout = (cohort.fields, cohort.order, cohort.room, cohort.limits)
    shared = Shared(carried.server, inputs.scalars, data, fixed.frozen, *layout)
    return phase(shared, cohort.lanes, carried.clients, carried.examples, ceiling)


def example_state(outcome: Outcome, cohort: Cohort) -> Tree:
    """The cohort's table of example state, each row from the device or stream that changed it."""
    rows = cohort.example_rows
    return None if rows is None else _from_shares(outcome.examples, rows.share)


def commit(state: State, cohort: Cohort, proposal: Proposal) -> State:
    """The state after a round. Only the clients whose updates arrived keep their new state."""
    rows, examples = cohort.example_rows, state.examples
    clients = state.clients.write(cohort.client_rows, proposal.clients, cohort.delivered)
    if rows is not None:
        examples = examples.write(rows.index, proposal.examples, rows.keep)
    return State(state.round + 1, proposal.update.server, clients, examples)


@jax.jit
def _from_shares(tables: Tree, share: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[share, jnp.arange(len(share))], tables)


def _switch(case: jax.Array, cases: Sequence[Callable[[], Update]]) -> Update:
    """`lax.switch`, with NaN for the metrics that only the other cases have."""
    traced = [jax.jit(one, inline=True) for one in cases]  # once, for names and values alike
    names = sorted({name for one in traced for name in jax.eval_shape(one).metrics})

    def with_all_metrics(run: Callable[[], Update]) -> Update:
        update = run()
        metrics = {name: jnp.asarray(update.metrics.get(name, jnp.nan), float) for name in names}
        return Update(update.server, metrics, jnp.asarray(update.diverged, bool))

    return lax.switch(case, [partial(with_all_metrics, one) for one in traced])
