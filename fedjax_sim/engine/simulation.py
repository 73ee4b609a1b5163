"""Simulation: an algorithm on a task and its data, one round at a time."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import DivergedError, UsageError
from fedjax_sim.core.plan import Plan, Sampler
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.engine import columns, evaluation, server
from fedjax_sim.engine.devices import Devices
from fedjax_sim.engine.kernels import accelerated
from fedjax_sim.engine.layout import Lane, Layout
from fedjax_sim.engine.planning import Planner
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.rehearsal import Rehearsal
from fedjax_sim.engine.runner import Runner
from fedjax_sim.engine.sizing import Sizing
from fedjax_sim.engine.state import Metrics, State, Stores
from fedjax_sim.engine.store import ExampleStore, make_store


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
        sampler: Draws cohorts, in place of the algorithm's sampler.
        chunk_size: The clients that run side by side on a device. 0 chooses it.
        devices: The devices to divide clients over. By default all local ones.
        debug: Runs one client at a time with nothing jitted or padded, so that `print` and a
            debugger see real values.

    Raises:
        UsageError: The settings do not fit each other or the data. Nothing has been compiled.
    """

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        algorithm: Algorithm,
        training: Training | None = None,
        *,
        clients_per_round: int | None = None,
        seed: int = 0,
        sampler: Sampler | None = None,
        chunk_size: int = 0,
        devices: Sequence[Any] | None = None,
        debug: bool = False,
    ) -> None:
        check_count("seed", seed)
        check_count("chunk_size", chunk_size)
        self.task, self.data, self.algorithm, self.seed = task, data, algorithm, seed
        self.training = training or Training()
        self._by_client = Program(algorithm, task, self.training, data.splits, data.scaling)
        self._program = program = _pooled(self._by_client) if algorithm.pooled else self._by_client
        self._planner = Planner(program, clients_per_round, sampler or algorithm.sampler)
        self.clients_per_round = self._planner.count
        self._devices = on = Devices(devices, debug=debug)
        self._rehearsal = Rehearsal(program)
        self._sizing = Sizing(program, self._rehearsal, on)
        self._sizing.check_fits(self.clients_per_round)
        if algorithm.check_client:
            train = data.splits["train"]
            for index in np.flatnonzero(train.sizes).tolist():
                algorithm.check_client(str(data.client_ids[index]), train.client(index))
        chosen = int(chunk_size) or self._sizing.chunk_size(self.clients_per_round)
        self.chunk_size = 1 if debug else min(chosen, math.ceil(self.clients_per_round / on.count))

        self._on_device = cache(lambda split: columns.place(data.splits[split].fields, on.whole))
        self._runner = self._make_runner(program, self.chunk_size)
        self._initialize = on.compile(partial(server.initialize, program), out_shardings=on.whole)
        self._update = on.compile(self._server_half, out_shardings=on.whole)
        self._global_model = on.compile(
            lambda state, clock: algorithm.global_model(state, program.context(clock))
        )
        self._diagnose = on.compile(
            lambda state, clock: algorithm.diagnose(state, program.context(clock))
        )
        self._global_scorer = evaluation.GlobalScorer(program, on)
        self._client_scorer = cache(self._make_client_scorer)

    @property
    def compile_seconds(self) -> float:
        """The time spent so far on tracing and compiling."""
        return self._devices.compile_seconds

    @property
    def batches(self) -> Batches:
        """The batch plan of local training: the Training's, unless the algorithm has its own."""
        return self._program.routes[self._program.main].batches

    def init(self) -> State:
        """The state before the first round."""
        program = self._program
        initial = self._initialize(program.clock(self.seed, 0))
        split = program.example_split
        stores = Stores(
            make_store(initial.client, self.data.num_clients, self._devices),
            None if split is None else ExampleStore(initial.example, split),
            0 if jax.tree.leaves((initial.client, initial.example)) else None,
        )
        return State(0, initial.server, stores)

    def plan(self, round: int) -> Plan:
        """The plan of the step from a state that has completed `round` rounds."""
        return self._planner.draw(keys.generator(self.seed, round, "cohort"))

    def step(self, state: State, plan: Plan | None = None) -> tuple[State, Metrics]:
        """Runs one round, by `self.plan(state.round)` unless another plan is given.

        Raises:
            DivergedError: A loss or the server's state is not finite. `state` is still usable.
        """
        stores, round = _current(state), state.round
        plan = self.plan(round) if plan is None else self._planner.checked(plan)
        clock = self._program.clock(self.seed, round)
        layout, outcome = self._runner.run(
            plan, clock, state.server, stores.clients, stores.examples
        )
        new, found, finite = state.server, {}, True
        if plan.delivered.any() or self.algorithm.updates_when_empty:
            arrivals = None
            if self.algorithm.needs_each:
                sent = outcome.slots._replace(state=None)
                chosen: Any = (layout.slots[plan.delivered], plan.clients[plan.delivered])
                arrivals = server.Arrivals(sent, *chosen)
            new, found, finite = self._update(state.server, outcome.uploads, arrivals, clock)

        metrics = self._account(round + 1, plan, layout, outcome.slots.metrics, found)
        losses = metrics.by_client.get("train_loss", np.zeros(len(plan.clients)))
        if not (np.isfinite(losses[plan.delivered]).all() and np.asarray(finite)):
            raise DivergedError(
                f"Training diverged in round {round + 1}: the loss or the model is no longer "
                "finite. A lower learning rate, or scaled features, may help.",
                round + 1,
            )
        if stores.round is not None:
            delivered = Lane.read(layout.lanes.T).delivered > 0
            stores.clients.write(layout.clients, outcome.slots.state, delivered)
            if stores.examples is not None:
                stores.examples.write(layout, outcome.examples, plan.delivered)
            stores.round = round + 1
        return State(round + 1, new, stores), metrics

    def evaluate(
        self, state: State, split: str = "test", *, finetune: Training | None = None
    ) -> Metrics:
        """Scores every client that has examples in `split`.

        Keys are such as "test_accuracy" (over all examples), "test_accuracy_client_mean",
        "test_accuracy_p10" (over clients) and "test_accuracy_weighted_p10" (over examples).

        Args:
            state: It is left as it is.
            split: "train", "val" or "test".
            finetune: Each client first trains a copy of its model on its own training examples
                with these settings.
        """
        if not len(self.data.splits.get(split, ())):
            raise UsageError(f"The data has no {split!r} split. It has {list(self.data.splits)}.")
        chosen = self.data.splits[split]
        if finetune or self.algorithm.client_model or self.task.batch_statistics == "always":
            scorer = self._client_scorer(split, finetune)
            found = scorer(state.server, _current(state).clients, self.seed, state.round)
        else:
            clock = self._program.clock(self.seed, state.round)
            found = self._global_scorer(self.model(state), chosen.fields, clock)
        return evaluation.by_client(self.task, found, chosen, split)

    def evaluate_server(self, state: State) -> Metrics:
        """Scores the global model on the server's test set, as "global_test_accuracy" and so on."""
        if self.data.server_test is None:
            raise UsageError("The data has no server-side test set.")
        clock = self._program.clock(self.seed, state.round)
        found = self._global_scorer(self.model(state), self.data.server_test, clock)
        return Metrics(evaluation.overall(self.task, found, "global_test"), {}, found)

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
        return jax.tree.map(lambda rows: rows[0], _current(state).clients.read(np.array([client])))

    def example_state(self, state: State) -> Tree:
        """The algorithm's state for each example, [examples, ...], or None if it keeps none."""
        examples = _current(state).examples
        return examples and jax.tree.map(np.copy, examples.table)

    def costs(self) -> dict[str, float]:
        """The costs that are the same in every round. Unknown ones are NaN. Compiles a step."""
        costs = self._rehearsal.costs
        memory = costs.step_memory(self._program.routes[self._program.main].microbatch)
        return {
            "client_bytes_down": costs.bytes_down,
            "client_bytes_up": costs.bytes_up,
            "step_memory_traffic_bytes": memory.traffic,
            "step_peak_memory_bytes": memory.peak,
            "server_flops_per_round": self._rehearsal.server_flops(self.clients_per_round),
        }

    def _server_half(self, *args: Any) -> tuple[Tree, Any, jax.Array]:
        update: Any = partial(server.update, self._program)
        if not self._devices.debug and self._devices.platform == "cpu":
            update = accelerated(update, self._devices.platform)
        new, found = update(*args)
        return new, found, server.is_finite(new)

    def _account(
        self, round: int, plan: Plan, layout: Layout, by_slot: Any, from_server: Any
    ) -> Metrics:
        costs, main = self._rehearsal.costs, self._program.main
        steps, examples = [w.steps for w in layout.walks], [w.examples for w in layout.walks]
        started = time.perf_counter()
        flops = costs.flops(steps, examples)  # the first call lowers the client's hooks
        self._devices.compile_seconds += time.perf_counter() - started
        spent = {
            "local_steps": steps[main],
            "examples_trained": examples[main],
            "flops": flops,
            "bytes_down": np.full(len(plan.clients), costs.bytes_down),
            "bytes_up": costs.bytes_up * plan.delivered,
        }
        found = {name: np.asarray(values)[layout.slots] for name, values in by_slot.items()}
        weights = examples[main][plan.delivered]
        overall: dict[str, Any] = {"round": round, "clients": len(plan.clients)}
        overall["delivered"] = len(weights)
        for name, values in found.items():
            total = float(values[plan.delivered] @ weights)
            overall[name] = total / int(weights.sum()) if weights.any() else math.nan
        overall |= {name: values.sum().item() for name, values in spent.items()}
        overall |= {name: np.asarray(value).item() for name, value in from_server.items()}
        sizes = self._program.splits["train"].sizes[plan.clients]
        table = {"client": plan.clients, "num_examples": sizes, "delivered": plan.delivered}
        return Metrics(overall, table | spent | found)

    def _make_runner(self, program: Program, chunk_size: int) -> Runner:
        return Runner(program, chunk_size, self._devices, self._on_device, self.data.client_ids)

    def _make_client_scorer(self, split: str, finetune: Training | None) -> evaluation.ClientScorer:
        def make_runner(scoring: Program) -> Runner:
            return self._make_runner(scoring, min(self.chunk_size, self._sizing.widest(scoring)))

        state_bytes = trees.nbytes(self._rehearsal.initial.client)
        return evaluation.ClientScorer(self._by_client, split, finetune, make_runner, state_bytes)


def _pooled(program: Program) -> Program:
    splits = {
        name: Split(split.fields, split.offsets[[0, -1]]) for name, split in program.splits.items()
    }
    return replace(program, splits=splits)


def _current(state: State) -> Stores:
    if state._stores.round not in (None, state.round):
        raise UsageError(
            f"This state of round {state.round} was used up by a step, which changed its clients' "
            "state in place. Go on from the state that the step returned."
        )
    return state._stores
