"""Simulation: an algorithm on a task and its data, one round at a time."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import Plan, Sampler
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.engine import server
from fedjax_sim.engine.backend.device_data import Supply
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.evaluation import by_client
from fedjax_sim.engine.evaluation.global_model import GlobalScorer, Statistics
from fedjax_sim.engine.metrics import Ledger
from fedjax_sim.engine.plan.fleet import Fleet
from fedjax_sim.engine.plan.sampling import Planner
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.runner import Prepared, Runner
from fedjax_sim.engine.shapes import Rehearsal
from fedjax_sim.engine.sizing import Shape, Sizing
from fedjax_sim.engine.state.state import Metrics, State, Stores
from fedjax_sim.engine.state.stores import ExampleStore, make_store
from fedjax_sim.engine.stepper import ServerHalf, commit


class Simulation:
    """Runs federated rounds. A round is `state, metrics = simulation.step(state)`.

    Args:
        task: The model with its loss and metrics.
        data: The clients' examples.
        algorithm: The federated method.
        training: Local training and the server's step.
        clients_per_round: The size of a cohort. By default 10, or everyone if there are fewer or
            the algorithm needs them all.
        seed: Draws the initial model, the cohorts and the batches.
        sampler: Draws cohorts, in place of the algorithm's sampler: "uniform", "size", "poisson"
            or a function (generator, the sizes of the clients that can train, clients_per_round)
            -> distinct positions in those sizes.
        fleet: The clients' simulated devices, which give each round a duration.
        chunk_size: The clients that run side by side on a device. 0 chooses it.
        devices: The devices to divide clients over. By default all, in all processes.
        debug: Runs one client at a time with nothing jitted or padded, so that `print` and a
            debugger see real values.

    Raises:
        UsageError: The settings do not fit each other or the data. Nothing has been compiled.
    """

    _ahead: dict[int, Prepared]  # the next round's input, by its round

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        algorithm: Algorithm,
        training: Training | None = None,
        *,
        clients_per_round: int | None = None,
        seed: int = 0,
        sampler: Sampler | str | None = None,
        fleet: Fleet | None = None,
        chunk_size: int = 0,
        devices: Sequence[Any] | None = None,
        debug: bool = False,
    ) -> None:
        check_count("seed", seed)
        check_count("chunk_size", chunk_size)
        if not isinstance(fleet, Fleet | None):
            raise UsageError(f"fleet must be a Fleet, as in Fleet('lognormal'), not {fleet!r}.")
        self.task, self.data, self.seed = task, data, seed
        self.algorithm, self.training = algorithm, training or Training()
        if debug and self.training.compute_dtype != "float32":
            raise UsageError(
                "debug runs every step as it is written, so it takes no compute_dtype."
            )
        self._by_client = Program(algorithm, task, self.training, data.splits, data.scaling)
        self._program = program = _pooled(self._by_client) if algorithm.pooled else self._by_client
        self._devices = on = Devices(devices, debug=debug)
        self._rehearsal = Rehearsal(program)
        self.hardware = fleet.equip(data) if fleet else None
        self._cohorts = (clients_per_round, sampler)
        self._keep_books()
        self.clients_per_round = self._planner.count
        self._sizing = Sizing(program, self._rehearsal, on)
        self._sizing.check_fits(self.clients_per_round)
        if algorithm.check_client:
            train = data.splits["train"]
            for index in np.flatnonzero(train.sizes).tolist():
                algorithm.check_client(str(data.client_ids[index]), train.client(index))
        self._shape = self._sizing.shape(self.clients_per_round, 1 if debug else int(chunk_size))

        self._supply = Supply(data.splits, on)
        self._runner = self._make_runner(program, self._shape)
        self._initialize = on.compile(partial(server.initialize, program), out_shardings=on.whole)
        self._serve = ServerHalf(program, on)
        self._global_model = on.compile(
            lambda state, clock: algorithm.global_model(state, program.context(clock))
        )
        self._diagnose = on.compile(
            lambda state, clock: algorithm.diagnose(state, program.context(clock))
        )
        self._global_scorer = GlobalScorer(program, on)
        self._client_scorer = cache(self._make_client_scorer)
        self._lower_costs = cache(self._make_costs)
        self._fixed_costs = cache(self._measure_costs)
        self._side_by_side = cache(partial(self._make_side_by_side, int(chunk_size)))

    @property
    def chunk_size(self) -> int:
        """The clients that run side by side on a device."""
        return self._shape.chunk_size

    @property
    def compile_seconds(self) -> float:
        """The time spent so far on tracing and compiling."""
        return self._devices.compile_seconds

    @property
    def batches(self) -> Batches:
        """The batch plan of local training: the Training's, unless the algorithm has its own."""
        return self._program.routes[self._program.main].batches

    @property
    def traced(self) -> tuple[str, ...]:
        """The names of the numbers that compiled rounds take as arguments."""
        return tuple(self._program.hparams(0))

    def init(self, folder: Path | None = None) -> State:
        """The state before the first round. Client state that needs a disk goes to `folder`."""
        program = self._program
        initial = self._initialize(program.clock(self.seed, 0))
        split = program.example_split
        stores = Stores(
            make_store(initial.client, self.data.num_clients, self._devices, folder),
            None if split is None else ExampleStore(initial.example, split),
            0 if jax.tree.leaves((initial.client, initial.example)) else None,
        )
        return State(0, initial.server, stores)

    def plan(self, round: int) -> Plan:
        """The plan of the step from a state that has completed `round` rounds."""
        return self._planner.draw(self.seed, round)

    def step(self, state: State, plan: Plan | None = None) -> tuple[State, Metrics]:
        """Runs one round, by `self.plan(state.round)` unless another plan is given.

        Raises:
            DivergedError: A loss or the server's state is not finite. `state` is still usable.
        """
        stores, clock = current_stores(state), self._program.clock(self.seed, state.round)
        self._lower_costs()
        if plan is not None:
            prepared = self._runner.prepare(self._planner.given(plan), self.seed, state.round)
        elif state.round in self._ahead:
            prepared = self._ahead.pop(state.round)
        else:
            prepared = self._prepare(state.round)
        outcome = self._runner.run(prepared, clock, state.server, stores.clients, stores.examples)
        served = self._serve(state.server, prepared, outcome, clock)
        if plan is None and self._planner.predictable:  # the devices are busy now, and we are not
            self._ahead = {state.round + 1: self._prepare(state.round + 1)}
        return commit(state, prepared, outcome, served, self._ledger)

    def evaluate(
        self,
        state: State,
        split: str = "test",
        *,
        finetune: Training | None = None,
        clients: ArrayLike | None = None,
    ) -> Metrics:
        """Scores every client that has examples in `split`.

        Keys are such as "test_accuracy" (over all examples), "test_accuracy_client_mean",
        "test_accuracy_p10" (over clients) and "test_accuracy_weighted_p10" (over examples).

        Args:
            state: It is left as it is.
            split: "train", "val" or "test".
            finetune: Each client first trains a copy of its model on its own training examples
                with these settings.
            clients: The indices of the only clients to score.
        """
        if not len(self.data.splits.get(split, ())):
            raise UsageError(f"The data has no {split!r} split. It has {list(self.data.splits)}.")
        source = self.data.splits[split]
        chosen = by_client.scored_clients(source, clients, split)
        if finetune or self.algorithm.client_model or self.task.batch_statistics == "always":
            form = finetune and by_client.without_numbers(finetune)
            numbers = replace(self._program, training=finetune or self.training)
            clock = numbers.clock(self.seed, state.round)
            scorer = self._client_scorer(split, form)
            found = scorer(state.server, current_stores(state).clients, clock, chosen)
        else:
            rows = None if clients is None else source.rows(chosen)
            found = self._score_globally(state, source.fields, rows)
        return by_client.by_client(self.task, found, source, chosen, split)

    def evaluate_server(self, state: State) -> Metrics:
        """Scores the global model on the server's test set, as "global_test_accuracy" and so on."""
        if self.data.server_test is None:
            raise UsageError("The data has no server-side test set.")
        found = self._score_globally(state, self.data.server_test, None)
        return Metrics(by_client.overall(self.task, found, "global_test"), {}, found)

    def diagnose(self, state: State) -> Metrics:
        """The algorithm's own measurements of its server state, if it has any."""
        found = self._diagnose(state.server, self._program.clock(self.seed, state.round))
        return Metrics({name: np.asarray(value).item() for name, value in found.items()}, {})

    def model(self, state: State, client: int | None = None) -> Model:
        """The global model, or the one that the client with this index is evaluated with."""
        clock = self._program.clock(self.seed, state.round)
        if client is None or self.algorithm.client_model is None:
            return self._global_model(state.server, clock)
        own = self.client_state(state, client)
        counts = np.array([client, self.data.splits["train"].sizes[client], 0], np.int32)
        context = replace(self._program.context(clock).client(*counts), state=own)
        return self.algorithm.client_model(state.server, context)

    def client_state(self, state: State, client: int) -> Tree:
        """The algorithm's state on the client with this index."""
        check_count("client", client, most=self.data.num_clients - 1)
        return jax.tree.map(
            lambda rows: rows[0], current_stores(state).clients.read(np.array([client]))
        )

    def example_state(self, state: State) -> Tree:
        """The algorithm's state for each example, [examples, ...], or None if it keeps none."""
        examples = current_stores(state).examples
        return examples and jax.tree.map(np.copy, examples.table)

    def costs(self) -> dict[str, float]:
        """The costs that are the same in every round. Unknown ones are NaN. Compiles a step."""
        return dict(self._fixed_costs())

    def _measure_costs(self) -> dict[str, float]:
        costs = self._rehearsal.costs
        memory = costs.step_memory(self._program.routes[self._program.main].microbatch)
        return {
            "client_bytes_down": costs.bytes_down,
            "client_bytes_up": costs.bytes_up,
            "step_memory_traffic_bytes": memory.traffic,
            "step_peak_memory_bytes": memory.peak,
            "server_flops_per_round": self._rehearsal.server_flops(self.clients_per_round),
        }

    def _variant(self, algorithm: Algorithm, training: Training, seed: int) -> "Simulation":
        """This simulation with another seed and other traced numbers. It compiles nothing anew."""
        check_count("seed", seed)
        other = copy.copy(self)
        other.algorithm, other.training, other.seed = algorithm, training, seed
        other._program = replace(self._program, algorithm=algorithm, training=training)
        vars(other._program)["routes"] = self._program.routes  # where the cached property looks
        if other.traced != self.traced:
            raise UsageError(f"A program that takes {self.traced} cannot run {other.traced}.")
        other._keep_books()
        return other

    def _keep_books(self) -> None:
        """Sets up all that runs on the host, and so may read the settings themselves."""
        (count, sampler), hardware = self._cohorts, self.hardware
        program, costs = self._program, self._rehearsal.costs
        self._planner = Planner(program, count, sampler or self.algorithm.sampler, costs, hardware)
        self._ledger = Ledger(program, costs, hardware)
        self._ahead = {}
        self._scored_together: Callable[..., Statistics | None] | None = None

    def _score_globally(self, state: State, fields: Any, rows: Any) -> Statistics:
        if self._scored_together and (found := self._scored_together(state, fields, rows)):
            return found
        clock = self._program.clock(self.seed, state.round)
        return self._global_scorer(self.model(state), fields, clock, rows)

    def _prepare(self, round: int) -> Prepared:
        return self._runner.prepare(self.plan(round), self.seed, round)

    def _make_costs(self) -> None:
        """Lowers the client's hooks for their FLOPs, which counts as compiling."""
        started, none = time.perf_counter(), [np.zeros(0)] * len(self.algorithm.passes)
        self._rehearsal.costs.flops(none, none)
        self._devices.compile_seconds += time.perf_counter() - started

    def _make_side_by_side(
        self, chunk_size: int, trials: int, round: Callable[..., Any]
    ) -> tuple[Runner, Callable[..., Any]]:
        """A Runner for so many trials at once, and their `round` compiled with its two halves."""
        # Trials fill the lanes without padding, so their chunks can be narrower.
        shape = self._sizing.shape(self.clients_per_round, chunk_size, trials)
        runner = self._make_runner(self._program, shape)
        serve = None if self.algorithm.needs_each else self._serve.update
        return runner, self._devices.compile_across(partial(round, runner.cohort, serve))

    def _make_runner(self, program: Program, shape: Shape) -> Runner:
        return Runner(program, shape, self._devices, self._supply, self.data.client_ids)

    def _make_client_scorer(self, split: str, finetune: Training | None) -> by_client.ClientScorer:
        def make_runner(scoring: Program) -> Runner:
            return self._make_runner(scoring, self._sizing.narrowed(self._shape, scoring))

        state_bytes = trees.nbytes(self._rehearsal.initial.client)
        return by_client.ClientScorer(self._by_client, split, finetune, make_runner, state_bytes)


def _pooled(program: Program) -> Program:
    splits = {
        name: Split(split.fields, split.offsets[[0, -1]]) for name, split in program.splits.items()
    }
    return replace(program, splits=splits)


def current_stores(state: State) -> Stores:
    if state._stores.round not in (None, state.round):
        raise UsageError(
            f"This state of round {state.round} was used up by a step, which changed its clients' "
            "state in place. Go on from the state that the step returned."
        )
    return state._stores
