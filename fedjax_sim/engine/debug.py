"""The clients' half of a round as a Python loop: one client at a time, unpadded and unjitted."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Client, Upload
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.batches import Route, Walk
from fedjax_sim.engine.clients import Outcome, Shared, conclude, connect, contribution
from fedjax_sim.engine.plan.layout import Lane
from fedjax_sim.engine.program import Program


@dataclass(frozen=True, eq=False)
class PlainCohort:
    """Runs a layout of chunk size 1 with concrete arrays, so `print` and a debugger work."""

    program: Program
    client_ids: np.ndarray

    def __call__(self, shared: Shared, lanes: np.ndarray, states: Tree, examples: Tree) -> Outcome:
        program, context = self.program, self.program.context(shared.clock)
        table = jax.tree.map(np.array, examples)
        total = None
        uploads: list[Upload] = []
        for slot, row in enumerate(lanes):
            lane = Lane.read(row.tolist())
            if slot and not lane.occupied:  # an empty first slot still gives the sums their shape
                uploads.append(uploads[0])
                continue
            state = jax.tree.map(lambda rows, slot=slot: jnp.asarray(rows[slot]), states)
            try:
                client = connect(program, context, shared.server, Lane.read(jnp.array(row)), state)
                carry = None
                for route, walk in zip(program.routes, lane.walks, strict=True):
                    carry = route.one.begin(carry, client)
                    for number in range(walk.steps):
                        carry = self._step(route, walk, number, shared.order, carry, client, table)
                upload = conclude(program, carry, client)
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
        walk: Walk,
        number: int,
        order: np.ndarray,
        carry: Tree,
        client: Client,
        table: Tree,
    ) -> Tree:
        epoch, batch = divmod(number, walk.steps_per_epoch)
        own = order[walk.order + epoch * walk.size :] if route.shuffled else np.arange(walk.size)
        own = own[: walk.drawn][batch * walk.batch :][: walk.batch]

        def microbatch(part: int, **extra: Any) -> Any:
            rows = walk.first + own[part * route.microbatch :][: route.microbatch]
            stored = {name: column[rows] for name, column in route.split.fields.items()}
            return self.program.examples(route, stored, client, number, part, **extra)

        if not route.one.per_example:
            parts = [microbatch(part) for part in range(-(-len(own) // route.microbatch))]
            return route.one.step(carry, Batch.of(self.program.task, parts), client)
        state = jax.tree.map(lambda rows: jnp.asarray(rows[walk.state + own]), table)
        carry, written = route.one.step(carry, microbatch(0, state=state), client)
        for rows, values in zip(jax.tree.leaves(table), jax.tree.leaves(written), strict=True):
            rows[walk.state + own] = values
        return carry
