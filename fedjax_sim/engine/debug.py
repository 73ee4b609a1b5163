"""The clients' phase of a round as a Python loop: one client at a time, unpadded and unjitted."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Upload
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.batches import BatchPlan, Route
from fedjax_sim.engine.clients import Outcome, Shared, connect, contribution, receive
from fedjax_sim.engine.plan.layout import Lane
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.state.stores import Rows


@dataclass(frozen=True, eq=False)
class DebugPhase:
    """Runs a layout of chunk size 1 with concrete arrays, so `print` and a debugger work."""

    program: Program
    client_ids: np.ndarray

    def __call__(
        self, shared: Shared, lanes: np.ndarray, states: Rows, examples: Rows | None, ceiling: None
    ) -> Outcome:
        program = self.program
        context = program.context(shared.scalars, shared.frozen, shared.fields)
        by_slot = states.gather()
        table = None if examples is None else jax.tree.map(np.array, examples.gather())
        total = None
        uploads: list[Upload] = []
        for slot, row in enumerate(lanes):
            lane = Lane.read(row.tolist())
            if slot and not lane.occupied:  # an empty first slot still gives the sums their shape
                uploads.append(uploads[0])
                continue
            state = jax.tree.map(lambda rows, slot=slot: jnp.asarray(rows[slot]), by_slot)
            try:
                client = connect(program, context, shared.server, Lane.read(jnp.array(row)), state)
                carry = None
                for route, batches in zip(program.routes, lane.batch_plans, strict=True):
                    carry = route.pass_.begin(carry, client)
                    for number in range(batches.steps):
                        carry = self._step(
                            route, batches, number, shared.order, carry, client, table
                        )
                upload = receive(program, program.algorithm.end(carry, client), client)
            except Exception as error:
                name = str(self.client_ids[lane.index])
                error.add_note(f"While running client {name!r} in round {context.round + 1}.")
                raise
            term = contribution(upload, bool(lane.delivered), bool(lane.occupied))
            total = term if total is None else trees.add(total, term)
            uploads.append(
                upload if program.algorithm.needs_each else upload._replace(message=None)
            )
        assert total is not None
        slots = jax.tree.map(lambda *leaves: jnp.stack(leaves), *uploads)
        return Outcome(total, slots, jax.tree.map(lambda rows: rows[None], table))

    def _step(
        self,
        route: Route,
        batches: BatchPlan,
        number: int,
        order: np.ndarray,
        carry: Tree,
        client: Client,
        table: Tree,
    ) -> Tree:
        def rows_of(number: int) -> np.ndarray:
            if route.is_poisson:
                drawn, size = route.poisson_rows(batches, client, number)
                return np.asarray(drawn)[: int(size)]
            epoch, batch = divmod(number, batches.steps_per_epoch)
            own = order[batches.order_of(epoch) :] if route.shuffled else np.arange(batches.size)
            return own[: batches.drawn][batch * batches.batch :][: batches.batch]

        def microbatch(number: int, own: np.ndarray, part: int, **extra: Any) -> Any:
            rows = batches.first + own[part * route.microbatch :][: route.microbatch]
            stored = {name: column[rows] for name, column in route.split.fields.items()}
            return self.program.examples(route, stored, client, number, part, **extra)

        def batch(number: int) -> Batch:
            if not len(own := rows_of(number)):
                return Batch(client.task, 0, lambda f: trees.zeros_like(f(client.sample)))
            parts = [microbatch(number, own, at) for at in range(-(-len(own) // route.microbatch))]
            found = Batch.of(client.task, parts)
            return replace(found, others=lambda steps: batch(batches.following(number, steps)))

        if not route.pass_.per_example:
            return route.pass_.step(carry, batch(number), client)
        own = rows_of(number)
        state = jax.tree.map(lambda rows: jnp.asarray(rows[batches.state + own]), table)
        carry, written = route.pass_.step(carry, microbatch(number, own, 0, state=state), client)
        for rows, values in zip(jax.tree.leaves(table), jax.tree.leaves(written), strict=True):
            rows[batches.state + own] = values
        return carry
