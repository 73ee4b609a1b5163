"""Simulation: an algorithm on a task and its data, one round at a time."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.plan import Plan, Sampler
from fedjax_sim.core.selection import Selector
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.training import Batches, Training, scaled_rate
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine import checks
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.compiled import Engine, pooled
from fedjax_sim.engine.evaluation import by_client
from fedjax_sim.engine.evaluation.global_model import Statistics
from fedjax_sim.engine.inputs import Fixed, Inputs
from fedjax_sim.engine.metrics import Ledger, Metrics
from fedjax_sim.engine.plan.fleet import Fleet
from fedjax_sim.engine.plan.sampling import Planner
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.rates import default_client_lr
from fedjax_sim.engine.round import Outputs
from fedjax_sim.engine.scalars import hparams_at
from fedjax_sim.engine.shapes import Shapes
from fedjax_sim.engine.state import stores
from fedjax_sim.engine.state.state import State, check_state
from fedjax_sim.engine.stepper import Stepper


class Simulation:
    """Runs federated rounds. A round is `state, metrics = simulation.step(state)`.

    The same round is the pure function `round`, for JAX's `jit`, `scan`, `vmap` and `grad`.

    Args:
        task: The model with its loss and metrics.
        data: The clients' examples.
        algorithm: The federated method.
        training: Local training and the server's step. What it leaves at None comes from the
            algorithm's `defaults`, the task's, the optimizers, and SGD's `client_lr` from the data.
        clients_per_round: The size of a cohort. By default 10, or everyone if there are fewer or
            the algorithm needs them all.
        seed: Draws the initial model, the cohorts and the batches.
        dp_seed: Draws a private algorithm's noise and cohorts, which anyone can then reproduce. By
            default the system's entropy draws them, or `seed` on a named public data set.
        sampler: Draws cohorts, in place of the algorithm's sampler: a name such as "size" or
            "oort", a Selector, or a function (generator, the sizes of the clients that can train,
            clients_per_round) -> distinct positions in those sizes.
        fleet: The clients' simulated devices, which give each round a duration.
        chunk_size: The clients that run side by side on a device. 0 chooses it.
        devices: The devices to divide clients over. By default all, in all processes.
        precision: Of float32 products on an accelerator: "float32", "tensorfloat32", or by default
            "tensorfloat32_convolutions", as in PyTorch.
        deterministic: Makes a rerun on a GPU give the same bits, by turning autotuning off.
        debug: Runs one client at a time with nothing jitted or padded, so that `print` and a
            debugger see real values.
        differentiable: Lets `jax.grad` through `round`, which then has loops of static length and
            no kernel rewrites. It does not change `step`.

    Attributes:
        training_in_force: `training` with those defaults filled in.

    Raises:
        UsageError: The settings do not fit each other or the data. Nothing has been compiled.
    """

    # Set by a sweep, which scores the global models of several variants in one pass.
    joint_scorer: Callable[..., Statistics | None] | None = None

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        algorithm: Algorithm,
        training: Training | None = None,
        *,
        clients_per_round: int | None = None,
        seed: int = 0,
        dp_seed: int | None = None,
        sampler: Sampler | Selector | str | None = None,
        fleet: Fleet | None = None,
        chunk_size: int = 0,
        devices: Sequence[Any] | None = None,
        precision: str | None = None,
        deterministic: bool = True,
        debug: bool = False,
        differentiable: bool = False,
    ) -> None:
        checks.check_kinds(task=task, data=data, algorithm=algorithm, fleet=fleet, devices=devices)
        check_count("chunk_size", chunk_size)
        if algorithm.metrics:
            task = replace(task, metrics={**task.metrics, **algorithm.metrics})
        self.task, self.data, self.sampler, self.fleet = task, data, sampler, fleet
        self.differentiable, self._asked_cohort = differentiable, clients_per_round
        check_count("clients_per_round", clients_per_round, least=1)
        self._sgd_rate = cache(partial(default_client_lr, task, data, cohort=clients_per_round))
        self._set(algorithm, training or Training(), seed, dp_seed)
        if debug and self.training_in_force.compute_dtype != "float32":
            raise UsageError(
                "debug runs every step as it is written, so it takes no compute_dtype."
            )
        if not (data.has_clients or algorithm.pooled):
            raise UsageError("The data has no clients yet. Partition it with rearrange(data, ...).")
        timed = algorithm.schedule is not None
        self.hardware = (fleet or Fleet()).equip(data, timed=timed) if fleet or timed else None
        program = Program.on(data, algorithm, task, self.training_in_force, self.hardware)
        trained = pooled(program) if algorithm.pooled else program
        on = Devices(devices, debug=debug, precision=precision, deterministic=bool(deterministic))
        if not debug:
            checks.check_short_batches(trained)
        shapes = Shapes(trained)
        self._tariff = shapes.tariff(self.hardware)
        planner = self._planner()
        self.clients_per_round = planner.count
        self.engine = Engine(
            program, trained, shapes, on, data.client_ids, planner.count, int(chunk_size)
        )
        checks.check_clients(algorithm, data)
        self.stepper = self._stepper(planner)

    @property
    def has_secret_noise(self) -> bool:
        """Whether the system's entropy draws a private algorithm's noise and cohorts."""
        return isinstance(self._privacy_seed, bytes)

    def reseed_privacy(self, seed: keys.PrivacySeed) -> None:
        """Draws privacy's noise and cohorts from `seed` from now on. All processes must agree."""
        self._privacy_seed, self._is_seed_shared = seed, True
        self.stepper = self._stepper(self._planner())

    @property
    def chunk_size(self) -> int:
        """The clients that run side by side on a device."""
        return self.engine.chunking.chunk_size

    @property
    def compile_seconds(self) -> float:
        """The time spent so far on tracing and compiling."""
        return self.engine.devices.compile_seconds

    @property
    def batches(self) -> Batches:
        """The batches of local training: the Training's, unless the algorithm has its own."""
        return self.engine.program.routes[self.engine.program.main].batches

    @property
    def shared_arrays(self) -> str:
        """Whether the global model has "all" of the model's arrays, "some" or "none"."""
        return self.engine.shapes.shared_arrays

    @property
    def traced(self) -> tuple[str, ...]:
        """The names of the numbers that compiled rounds take as arguments."""
        return self.engine.program.traced

    def init(
        self, model: Model | None = None, *, folder: Path | None = None, **hparams: Any
    ) -> State:
        """The state before the first round.

        Args:
            model: The initial model, in place of the one that the seed draws.
            folder: Where the clients' state goes if it needs a disk.
            hparams: As for `inputs`, for an algorithm whose initial state depends on them.
        """
        model = None if model is None else checks.fitted_model(model, self.task)
        return self.stepper.first_state(model, folder, hparams)

    def plan(self, round: int) -> Plan:
        """The plan of the step from a state that has completed `round` rounds."""
        return copy.deepcopy(self.stepper.planner.draw(self.seed, *checks.listed_rounds([round])))

    def step(self, state: State, plan: Plan | None = None) -> tuple[State, Metrics]:
        """Runs one round, by `self.plan(state.round)` unless another plan is given.

        Raises:
            DivergedError: A loss or the server's state is not finite. `state` is still usable.
        """
        checks.check_concrete(self.engine, state, "step", stores=True)
        if self.engine.devices.spans_processes and not self._is_seed_shared:
            self.reseed_privacy(bytes.fromhex(hosts.from_writer(keys.new_secret().hex())))
        losses = partial(
            by_client.example_losses, self.task, partial(self.evaluate, state, "train")
        )
        return self.stepper.step(state, plan, losses)

    def fixed(self) -> Fixed:
        """The first argument of `round`: the data and the frozen weights, on the devices."""
        checks.check_traceable(self.engine)
        return self.engine.runner.fixed()

    def inputs(self, rounds: Iterable[int], **hparams: Any) -> Inputs:
        """The last argument of `round` for each of these rounds, with a leading round axis.

        Args:
            rounds: Counted from 0, so `range(20)` follows `init`. Each has the cohort and the
                batches that `step` would give it.
            hparams: Values in place of those named in `traced`, such as `client_lr`: a number, or
                an array with one for each round. They may be tracers. Decay, warm-up and named
                schedules still apply to them.

        Raises:
            UsageError: The data or the clients' state does not fit on the device.
        """
        checks.check_traceable(self.engine)
        numbers = checks.listed_rounds(rounds)
        return self.stepper.inputs(numbers, hparams, differentiable=self.differentiable)

    def round(self, fixed: Fixed, state: State, inputs: Inputs) -> tuple[State, Outputs]:
        """One round as a pure function. It raises nothing for divergence: see `Outputs.diverged`.

            state, outputs = jax.lax.scan(
                functools.partial(sim.round, sim.fixed()), sim.init(), sim.inputs(range(20))
            )

        Args:
            fixed: From `fixed`.
            state: It is left as it is.
            inputs: One round's slice of `inputs`.
        """
        checks.check_round_arguments(self.engine, fixed, state, inputs)
        return self.engine.pure_rounds[self.differentiable](fixed, state, inputs)

    def evaluate(
        self,
        state: State,
        split: str = "test",
        *,
        finetune: Training | None = None,
        clients: ArrayLike | None = None,
        global_model: bool = False,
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
            global_model: Scores the global model as it is, even if clients have their own.
        """
        checks.check_concrete(self.engine, state, "evaluate")
        check_kind("finetune", finetune, Training | None, "a Training")
        source = checks.named_split(self.data, split)
        chosen = by_client.scored_clients(source, clients, split)
        if global_model and (finetune or self.shared_arrays != "all"):
            raise UsageError("global_model needs a whole global model, and takes no finetune.")
        own = self.algorithm.client_model or self.task.batch_statistics == "always"
        if finetune or (own and not global_model):
            check_state(state)
            finetune = finetune and self._with_rates(finetune, {})
            scorer = self.engine.client_scorer(split, finetune and by_client.form_of(finetune))
            found = scorer(state, self.stepper.scoring_scalars(state.round, finetune), chosen)
        else:
            rows = None if clients is None else source.rows(chosen)
            found = self._score_globally(state, source.fields, rows)
        return by_client.by_client(self.task, found, source, chosen, split)

    def evaluate_server(
        self, state: State, test_set: str | None = None, *, clients: ArrayLike | None = None
    ) -> Metrics:
        """Scores the global model on the server's test set, as "global_test_accuracy" and so on.

        With the name of one of the data's `test_sets`, it scores that, as "NAME_test_accuracy".
        Without a whole global model, a score is the mean over the own models of `clients`: by
        default all that have training examples.
        """
        checks.check_concrete(self.engine, state, "evaluate_server")
        fields = checks.named_test_set(self.data, test_set)
        prefix = f"{test_set or 'global'}_test"
        if self.shared_arrays == "all":
            found = self._score_globally(state, fields, None)
            return Metrics(by_client.overall(self.task, found, prefix), {}, found)
        owners = by_client.scored_clients(self.data.splits["train"], clients, "train").tolist()
        score, scalars = self.engine.global_scorer, self.stepper.scalars(state.round)
        each = (score(self.model(state, owner), fields, scalars, None) for owner in owners)
        return by_client.mean_over_models(self.task, each, prefix)

    def diagnose(self, state: State) -> Metrics:
        """The algorithm's own measurements of its server state, if it has any."""
        check_state(state, stores=False)
        found = self.engine.diagnose(state.server, self.stepper.scalars(state.round))
        return Metrics({name: np.asarray(value).item() for name, value in found.items()}, {})

    def model(self, state: State, client: int | None = None) -> Model:
        """The shared arrays, or the model that the client with this index is evaluated with."""
        if client is None and self.shared_arrays == "none":
            raise UsageError(f"{self.algorithm.name} has no global model. Name a client.")
        checks.check_own(self.engine, state)
        check_count("client", client, most=self.data.num_clients - 1)
        if client is None or self.algorithm.client_model is None:
            return self.engine.global_model(state.server, self.stepper.scalars(state.round))
        if self.algorithm.adaptation:
            checks.check_concrete(self.engine, state, "A client's adaptation")
        check_state(state)
        return self.stepper.own_model(state, client)

    def client_state(self, state: State, client: int) -> Tree:
        """The algorithm's state on the client with this index."""
        check_state(state)
        check_count("client", client, most=self.data.num_clients - 1)
        return stores.one_row(state.clients, client)

    def example_state(self, state: State) -> Tree:
        """The algorithm's state for each example, [examples, ...], or None if it keeps none."""
        check_state(state)
        return stores.all_rows(state.examples)

    def costs(self) -> dict[str, float]:
        """The costs that are the same in every round. Unknown ones are NaN. Compiles a step."""
        return dict(self.engine.costs)

    def variant(
        self, algorithm: Algorithm, training: Training, seed: int, dp_seed: int | None = None
    ) -> "Simulation":
        """This simulation with another seed and other traced numbers. It compiles nothing anew.

        The variant runs this simulation's hooks. Compare `digest` first unless `algorithm` and
        `training` are known to differ only in numbers that those hooks read from `hparams`.
        """
        other = copy.copy(self)
        other._set(algorithm, training, seed, dp_seed)
        if (traced := tuple(hparams_at(algorithm, other.training_in_force, 0))) != self.traced:
            raise UsageError(f"A program that takes {self.traced} cannot run {traced}.")
        other.stepper = other._stepper(other._planner())
        other.joint_scorer = None
        return other

    def digest(self) -> str:
        """A hash of what this simulation's own algorithm and training settings would compile to."""
        program = replace(
            self.engine.program, algorithm=self.algorithm, training=self.training_in_force
        )
        return Shapes(program).digest(self.clients_per_round)

    def _set(
        self, algorithm: Algorithm, training: Training, seed: int, dp_seed: int | None
    ) -> None:
        checks.check_kinds(algorithm=algorithm, training=training)
        check_count("seed", seed)
        self.algorithm, self.training, self.seed = algorithm, training, seed
        self.training_in_force = self._with_rates(
            training, algorithm.defaults, algorithm.rate_factor
        )
        check_count("dp_seed", dp_seed, most=2**63 - 1)
        if dp_seed is not None and not algorithm.guarantee:
            raise UsageError(f"dp_seed has no effect on {algorithm.name}, which is not private.")
        is_secret = bool(algorithm.guarantee) and dp_seed is None and not self.data.is_public
        self.dp_seed, self._is_seed_shared = dp_seed, not is_secret
        known = seed if dp_seed is None else dp_seed
        self._privacy_seed = keys.new_secret() if is_secret else known

    def _with_rates(
        self, training: Training, defaults: Mapping[str, Any], factor: float = 1
    ) -> Training:
        filled = training.with_defaults(defaults, self.task.defaults)
        rate = filled.client_lr or scaled_rate(self._sgd_rate(filled.batch_size), factor)
        return replace(filled, client_lr=rate)

    def _planner(self) -> Planner:
        algorithm, sampler = self.algorithm, self.sampler or self.algorithm.sampler
        return Planner(algorithm, self._asked_cohort, sampler, self._tariff, self._privacy_seed)

    def _stepper(self, planner: Planner) -> Stepper:
        algorithm, ledger = self.algorithm, Ledger(planner, self.algorithm.guarantee, self.seed)
        return Stepper(self.engine, algorithm, self.training_in_force, self.seed, planner, ledger)

    def _score_globally(self, state: State, fields: Mapping[str, Any], rows: Any) -> Statistics:
        if self.joint_scorer and (found := self.joint_scorer(state, fields, rows)):
            return found
        model = self.model(state)
        return self.engine.global_scorer(model, fields, self.stepper.scalars(state.round), rows)
