"""Runs a program's clients for a plan, compiled or plainly."""

from collections.abc import Callable

import numpy as np

from fedjax_sim.core.plan import Plan
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.cohort import CompiledCohort, Outcome, Shared
from fedjax_sim.engine.columns import Columns
from fedjax_sim.engine.devices import Devices
from fedjax_sim.engine.layout import Arranger, Layout
from fedjax_sim.engine.plain import PlainCohort
from fedjax_sim.engine.program import Clock, Program
from fedjax_sim.engine.store import ClientStore, ExampleStore


class Runner:
    """The clients' half of a round. It reads the stores, and leaves writing to its caller."""

    def __init__(
        self,
        program: Program,
        chunk_size: int,
        devices: Devices,
        on_device: Callable[[str], Columns],
        client_ids: np.ndarray,
    ) -> None:
        self._splits = set() if devices.debug else {route.one.split for route in program.routes}
        self._on_device = on_device
        self._arranger = Arranger(program, chunk_size, devices.count)
        self._cohort = devices.compile(
            PlainCohort(program, client_ids)
            if devices.debug
            else CompiledCohort(program, chunk_size, devices.mesh),
            donate_argnums=2,  # the rows of client state
        )

    def run(
        self,
        plan: Plan,
        clock: Clock,
        server: Tree,
        clients: ClientStore,
        examples: ExampleStore | None,
    ) -> tuple[Layout, Outcome]:
        layout = self._arranger.arrange(plan, *clock.counters.tolist())
        data = {split: self._on_device(split) for split in self._splits}
        return layout, self._cohort(
            Shared(server, clock, data, layout.order),
            layout.lanes,
            clients.read(layout.clients),
            examples and examples.read(layout),
        )
