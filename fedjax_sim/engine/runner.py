"""Runner: the clients' phase in one chunking, with the host's work that feeds it."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Uploads
from fedjax_sim.core.context import PUBLIC
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.backend.device_data import DeviceData
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.clients import ClientsPhase, Outcome, Shared
from fedjax_sim.engine.debug import DebugPhase
from fedjax_sim.engine.inputs import Cohort, Fixed
from fedjax_sim.engine.plan.layout import Arranger, Capacity, Layout
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.sizing import Chunking
from fedjax_sim.engine.state.stores import Rows


class Prepared(NamedTuple):
    """Plans that are ready to run: as the host accounts for them, and as a round takes them."""

    layout: Layout
    cohort: Cohort


class Runner:
    """Prepares plans for a program's clients' phase. Calling it runs that phase, compiled.

    Attributes:
        phase: The phase itself, to be traced as a part of a larger function.
        arranger: Lays plans out for it.
        streamed: The splits that are too large for the device, and reach it a cohort at a time.
        tiny: As in its Chunking.
    """

    def __init__(
        self,
        program: Program,
        cohort: int,
        chunking: Chunking,
        devices: Devices,
        data: DeviceData,
        client_ids: np.ndarray,
    ) -> None:
        self._program, self._devices, self._data = program, devices, data
        chunk_size, self._streams, self.tiny, inner_steps = chunking
        splits = [] if devices.debug else sorted({route.pass_.split for route in program.routes})
        # Under `vmap`, a step's branch around a loop of microbatches copies the data for each lane.
        loops = any(route.largest_batch > route.microbatch for route in program.routes)
        fits = partial(data.fits, copied=loops)
        # A pooled client's examples are the whole split, so streaming would only copy it anew.
        self.streamed = [s for s in splits if not (fits(s) or program.algorithm.pooled)]
        self._resident = [split for split in splits if split not in self.streamed]
        shares = devices.count * self._streams
        self.arranger = Arranger(program, cohort, chunk_size, shares, self.streamed)
        self.phase: Callable[..., Outcome] = (
            DebugPhase(program, client_ids)
            if devices.debug
            else ClientsPhase(program, chunk_size, devices, inner_steps)
        )
        self._compiled = devices.compile_across(self.phase, tiny=self.tiny)
        self._join = devices.compile(_join, brief=True, donate_argnums=0)

    def fixed(self) -> Fixed:
        """The splits that are whole on the device, and the frozen weights."""
        data = self._data
        public = data.whole(PUBLIC) if PUBLIC in self._program.algorithm.needs else None
        return Fixed({split: data.whole(split) for split in self._resident}, data.frozen, public)

    def prepare(
        self, plan: Plan, seed: int, round: int, capacity: Capacity | None = None
    ) -> Prepared:
        """Lays a plan out, in its own capacity unless given one, and fetches its streamed data."""
        layout, cohort = self.prepare_rounds([plan], seed, [round], capacity)
        return Prepared(layout.one(), cohort.at(0))

    def prepare_rounds(
        self,
        plans: Sequence[Plan],
        seed: int,
        rounds: Sequence[int],
        capacity: Capacity | None = None,
    ) -> Prepared:
        """As `prepare`, with a leading round axis. With streamed data there must be one round."""
        layout = self.arranger.arrange_rounds(plans, seed, rounds, capacity)
        streamed = {
            split: self._data.of_clients(split, layout.plan.clients, rows)
            for split, rows in zip(self.streamed, layout.capacity.data, strict=True)
        }
        return Prepared(layout, Cohort.of(self._program.algorithm, layout, streamed))

    def __call__(
        self, shared: Shared, lanes: np.ndarray, states: Rows, examples: Rows | None, ceiling: None
    ) -> Outcome:
        if self._streams == 1:
            return self._compiled(shared, lanes, states, examples, ceiling)
        launch, size, outcomes = self._devices.backend.launch, len(lanes) // self._streams, []
        for stream in range(self._streams):
            share = slice(stream * size, (stream + 1) * size)
            own = states if states.index is None else Rows(states.table, states.index[share])
            arguments: Any = (shared, lanes[share], own, examples, ceiling)
            outcomes.append(launch(stream, self._compiled, *arguments))
        return self._join(outcomes[0].uploads, [outcomes[0]._replace(uploads=None), *outcomes[1:]])


def _join(first: Uploads, outcomes: list[Outcome]) -> Outcome:
    """The streams' outcomes, as so many devices would have given them. The sums reuse `first`."""
    uploads = reduce(trees.add, [one.uploads for one in outcomes[1:]], first)
    rest = [(one.slots, one.examples) for one in outcomes]
    return Outcome(uploads, *jax.tree.map(lambda *parts: jnp.concatenate(parts), *rest))
