"""Engine: all that a simulation traces and compiles, which its variants share."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Split
from fedjax_sim.engine import polling, server
from fedjax_sim.engine.backend.device_data import DeviceData
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.evaluation.by_client import ClientScorer
from fedjax_sim.engine.evaluation.global_model import GlobalScorer
from fedjax_sim.engine.evaluation.own_models import AdaptedModels
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.round import Round
from fedjax_sim.engine.runner import Runner
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.shapes import Shapes
from fedjax_sim.engine.sizing import Chunking, Sizing


def pooled(program: Program) -> Program:
    """The program with one client that holds every example."""
    splits = {
        name: Split(split.fields, split.offsets[[0, -1]]) for name, split in program.splits.items()
    }
    return replace(program, splits=splits)


class Engine:
    """The compiled functions of a program. Each is compiled when it is first called.

    Args:
        program: The algorithm on the data's own clients, as they are evaluated.
        trained: The same as it trains, which for a pooled algorithm is with one client.
        shapes: Those of `trained`.
        devices: Where it runs.
        client_ids: The clients' names, for messages.
        cohort: The usual number of clients in a round.
        chunk_size: The lanes of a chunk, or 0 to choose them.

    Attributes:
        round: The round with its phases compiled one by one, as a step runs it.
        runner: Prepares plans for that round.
        frozen: The task's frozen weights, on the devices.
    """

    def __init__(
        self,
        program: Program,
        trained: Program,
        shapes: Shapes,
        devices: Devices,
        client_ids: np.ndarray,
        cohort: int,
        chunk_size: int,
    ) -> None:
        self.program, self.shapes, self.devices, self.cohort = trained, shapes, devices, cohort
        self._by_client, self._client_ids, self.asked_chunk_size = program, client_ids, chunk_size
        self.server_structure: Any = jax.tree.structure(shapes.initial.server)
        self.sizing = Sizing(trained, shapes, devices)
        self.sizing.check_fits(cohort)
        self.chunking = self.sizing.chunking(cohort, 1 if devices.debug else chunk_size)
        self._data = DeviceData(program.splits, program.task.frozen, devices)
        self.frozen = self._data.frozen
        self.runner = self._make_runner(trained, self.chunking)

        self._server_phase = devices.accelerate(partial(server.server_phase, trained))
        update = devices.compile(
            self._server_phase, tiny=self.chunking.tiny, out_shardings=devices.whole
        )
        phase: Callable[..., Any] = self.runner
        if trained.algorithm.poll:
            answer = devices.compile(partial(polling.answer, trained), out_shardings=devices.whole)
            poll = self._make_runner(polling.poll_of(trained), self.chunking)
            phase = polling.Polled(poll, answer, phase)
        self.round = Round(phase, update, trained.main)

        nestable = partial(devices.compile, nestable=True)
        initialize = nestable(self._initialize, brief=True, out_shardings=devices.whole)
        self.initialize = partial(initialize, self.frozen, trained.task.pretrained)
        self.global_model = self._with_context(nestable, trained.algorithm.global_model)
        self.diagnose = self._with_context(devices.compile, trained.algorithm.diagnose)
        self.global_scorer = GlobalScorer(trained, self.frozen, devices, tiny=self.chunking.tiny)
        self.client_scorer = cache(self._make_client_scorer)
        self.adapted_models = cache(self._make_adapted_models)
        self.whole_round = cache(self._make_whole_round)
        self.compile_once = cache(devices.compile_across)
        self.count_flops = cache(self._count_flops)

    @cached_property
    def hparams_read(self) -> set[str]:
        """The traced numbers that some hook reads from its context."""
        return self.shapes.hparams_read(self.cohort)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Hashes of what the task's parts, and then all the hooks, compile to."""
        hooks = self.shapes.digest(self.cohort)
        return self.shapes.task_digests() | {"the algorithm, or an optimizer,": hooks}

    @cached_property
    def costs(self) -> dict[str, float]:
        """The costs that are the same in every round."""
        costs, program = self.shapes.billed[0], self.program
        memory = costs.step_memory(program.routes[program.main].microbatch)
        once = {"client_bytes_frozen": trees.nbytes(self.frozen)} if self.frozen else {}
        return once | {
            "client_bytes_down": costs.bytes_down,
            "client_bytes_up": costs.bytes_up,
            "step_memory_traffic_bytes": memory.traffic,
            "step_peak_memory_bytes": memory.peak,
            "server_flops_per_round": self.shapes.server_flops(self.cohort),
        }

    @cached_property
    def pure_rounds(self) -> dict[bool, Callable[..., Any]]:
        """`whole_round` for one trial, jitted, by whether it is to be differentiated."""
        _, round = self.whole_round(1)
        plain = replace(round, server_phase=partial(server.server_phase, self.program))
        jit = partial(self.devices.compile, nestable=True)
        return {False: jit(round), True: jit(jax.checkpoint(plain.__call__))}

    def _make_whole_round(self, trials: int) -> tuple[Runner, Round]:
        """The round as one function to trace, in chunks that suit so many trials under `vmap`."""
        # Trials fill a device's width without padding, so their chunks can be narrower.
        width = self.chunking.chunk_size if trials == 1 else self.asked_chunk_size
        chunking = self.sizing.chunking(self.cohort, width, trials)._replace(streams=1)
        runner = self._make_runner(self.program, chunking)
        phase = runner.phase
        if self.program.algorithm.poll:
            poll = self._make_runner(polling.poll_of(self.program), chunking).phase
            phase = polling.Polled(poll, partial(polling.answer, self.program), phase)
        return runner, Round(phase, self._server_phase, self.program.main)

    def _initialize(
        self, frozen: Params, pretrained: Params, scalars: RoundScalars, model: Model | None
    ) -> server.Initial:
        context = self.program.context(scalars, frozen)
        model = model or context.draw_model().updated(pretrained)  # which are no constants
        return server.initialize(self.program, context, model)

    def _with_context(
        self, compile: Callable[..., Any], hook: Callable[[Tree, Context], Tree]
    ) -> Callable[[Tree, RoundScalars], Tree]:
        def run(frozen: Params, state: Tree, scalars: RoundScalars) -> Tree:
            return hook(state, self.program.context(scalars, frozen))

        return partial(compile(run), self.frozen)

    def _count_flops(self) -> None:
        """Lowers the client's hooks for their FLOPs, which counts as compiling."""
        started, none = time.perf_counter(), [np.zeros(0)] * len(self.program.routes)
        for costs in self.shapes.billed:
            costs.flops(none, none)
        self.devices.compile_seconds += time.perf_counter() - started

    def _make_runner(self, program: Program, chunking: Chunking) -> Runner:
        return Runner(program, self.cohort, chunking, self.devices, self._data, self._client_ids)

    def _make_adapted_models(self, source: str) -> AdaptedModels:
        return AdaptedModels(
            self._by_client, source, partial(self._make_runner, chunking=Chunking(1, 1))
        )

    def _make_client_scorer(self, split: str, finetune: Training | None) -> ClientScorer:
        def make_runner(scoring: Program) -> Runner:
            return self._make_runner(scoring, self.sizing.narrowed(self.chunking, scoring))

        state_bytes = trees.nbytes(self.shapes.initial.client)
        return ClientScorer(self._by_client, split, finetune, make_runner, state_bytes)
