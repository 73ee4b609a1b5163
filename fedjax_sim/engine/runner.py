"""Runs a program's clients for a plan, compiled or plainly."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Uploads
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend.cpu.streams import launch
from fedjax_sim.engine.backend.device_data import Supply
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.clients import CompiledCohort, Outcome, Shared
from fedjax_sim.engine.columns import Columns
from fedjax_sim.engine.debug import PlainCohort
from fedjax_sim.engine.plan.layout import Arranger, Lane, Layout
from fedjax_sim.engine.program import Clock, Program
from fedjax_sim.engine.sizing import Shape
from fedjax_sim.engine.state.stores import ClientStore, ExampleStore


class Prepared(NamedTuple):
    """All of a round's input that no earlier round affects, so that it can be made ahead."""

    plan: Plan
    layout: Layout
    data: dict[str, Columns]  # by split


class Runner:
    """The clients' half of a round. It reads the stores, and leaves writing to its caller."""

    def __init__(
        self,
        program: Program,
        shape: Shape,
        devices: Devices,
        supply: Supply,
        client_ids: np.ndarray,
    ) -> None:
        chunk_size, self._streams, tiny = shape
        splits = [] if devices.debug else sorted({route.one.split for route in program.routes})
        # Under `vmap`, a step's branch around a loop of microbatches copies the data for each lane.
        loops = any(route.largest_batch > route.microbatch for route in program.routes)
        fits = partial(supply.fits, copied=loops)
        # A pooled client's examples are the whole split, so streaming would only copy it anew.
        self.streamed = [s for s in splits if not (fits(s) or program.algorithm.pooled)]
        self._resident = [split for split in splits if split not in self.streamed]
        self._supply = supply
        self._arranger = Arranger(program, chunk_size, devices.count * self._streams, self.streamed)
        self.cohort: Any = (
            PlainCohort(program, client_ids)
            if devices.debug
            else CompiledCohort(program, chunk_size, devices.mesh)
        )
        self._compiled = devices.compile_across(self.cohort, tiny=tiny, donate_argnums=2)  # state
        self._join = devices.compile(_join, donate_argnums=0)

    def prepare(self, plan: Plan, seed: int, round: int) -> Prepared:
        layout = self._arranger.arrange(plan, seed, round)
        data = {split: self._supply.whole(split) for split in self._resident}
        for split, capacity in layout.data_capacity.items():
            data[split] = self._supply.of_clients(split, plan.clients, capacity)
        return Prepared(plan, layout, data)

    def run(
        self,
        prepared: Prepared,
        clock: Clock,
        server: Tree,
        clients: ClientStore,
        examples: ExampleStore | None,
    ) -> Outcome:
        layout = prepared.layout
        shared = Shared(server, clock, prepared.data, layout.order)
        table = examples and examples.read(layout)
        if self._streams == 1:
            return self._compiled(shared, layout.lanes, clients.read(layout.clients), table)
        shares = layout.lanes.reshape(self._streams, -1, layout.lanes.shape[1])
        states = [clients.read(Lane.read(lanes.T).index) for lanes in shares]
        outcomes = [
            launch(stream, self._compiled, shared, lanes, own, table)
            for stream, (lanes, own) in enumerate(zip(shares, states, strict=True))
        ]
        return self._join(outcomes[0].uploads, [outcomes[0]._replace(uploads=None), *outcomes[1:]])


def _join(first: Uploads, outcomes: list[Outcome]) -> Outcome:
    """The streams' outcomes, as so many devices would have given them. The sums reuse `first`."""
    uploads = reduce(trees.add, [one.uploads for one in outcomes[1:]], first)
    rest = [(one.slots, one.examples) for one in outcomes]
    return Outcome(uploads, *jax.tree.map(lambda *parts: jnp.concatenate(parts), *rest))
