"""The host's side of a round: it draws the plan before, and does the accounts after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import DivergedError, UsageError, check_choice, check_kind
from fedjax_sim.core.plan import SECONDS, Plan
from fedjax_sim.core.schedules import at_round
from fedjax_sim.core.task import Model
from fedjax_sim.core.training import TRACED, USUAL_RATE, Training
from fedjax_sim.engine.compiled import Engine
from fedjax_sim.engine.evaluation.own_models import own_examples
from fedjax_sim.engine.inputs import Inputs, Limits
from fedjax_sim.engine.metrics import Ledger, Metrics
from fedjax_sim.engine.plan.sampling import Planner
from fedjax_sim.engine.plan.selecting import Losses, Selecting, first_selection
from fedjax_sim.engine.round import Proposal, commit, read
from fedjax_sim.engine.runner import Prepared
from fedjax_sim.engine.scalars import RoundScalars, hparams_at
from fedjax_sim.engine.state import stores
from fedjax_sim.engine.state.state import State


class Stepper:
    """Feeds an engine the rounds of one seed and one set of hyperparameters."""

    def __init__(
        self,
        engine: Engine,
        algorithm: Algorithm,
        training: Training,
        seed: int,
        planner: Planner,
        ledger: Ledger,
    ) -> None:
        self._engine, self._algorithm, self._training = engine, algorithm, training
        self._seed, self.planner, self.ledger = seed, planner, ledger
        self._ahead: dict[int, Prepared] = {}  # the next round's plan, by its round

    def scalars(self, round: Any, training: Training | None = None) -> RoundScalars:
        """The numbers of a round, which may be traced. `training` takes the place of the run's."""
        if isinstance(round, jax.core.Tracer):  # schedules are Python functions of an int
            like = self.scalars(0, training)
            return jax.pure_callback(
                lambda known: self.scalars(known, training), like, round, vmap_method="sequential"
            )
        with jax.ensure_compile_time_eval():  # an optax schedule, inside a user's `jit`
            hparams = hparams_at(self._algorithm, training or self._training, int(round))
        return RoundScalars.of(self._seed, int(round), hparams, self.planner.dp_seed)

    def scoring_scalars(self, round: int, finetune: Training | None = None) -> RoundScalars:
        """The numbers with which clients fine-tune, and then those with which they adapt."""
        scalars = self.scalars(round, finetune)
        if not self._algorithm.adaptation:
            return scalars
        # A rate that has decayed to zero, or has yet to warm up, would adapt nothing.
        rounds = (0, *(2**power for power in range(int(round).bit_length())))
        rate = max(at_round(self._training.client_lr or USUAL_RATE, one) for one in rounds)
        own = hparams_at(self._algorithm, self._training, int(round))
        own |= {"client_lr": rate, "lr_factor": 1.0}
        adapting = np.array(list(own.values()), scalars.hparams.dtype)
        return scalars._replace(hparams=np.concatenate([scalars.hparams, adapting]))

    def first_state(
        self, model: Model | None, folder: Path | None, hparams: Mapping[str, Any]
    ) -> State:
        """As `Simulation.init`."""
        engine, selector = self._engine, self.planner.selector
        scalars = jax.tree.map(lambda rounds: rounds[0], self.overridden([0], hparams))
        initial, devices = engine.initialize(scalars, model), engine.devices
        clients = len(engine.program.roster.ids)
        return State(
            0,
            initial.server,
            stores.make_client_store(initial.client, clients, devices, folder),
            stores.make_store(initial.example, len(engine.program.example_split or ()), devices),
            selector and first_selection(selector, clients),
        )

    def own_model(self, state: State, client: int) -> Model:
        """The model that a client is scored with, for an algorithm that has a `client_model`."""
        engine, algorithm = self._engine, self._algorithm
        if algorithm.adaptation:
            whose = f"Client {str(engine.program.roster.ids[client])!r} and others like it have"
            source = own_examples(engine.program, np.array([client]), whose)
            return engine.adapted_models(source)(state, self.scoring_scalars(state.round), client)
        assert algorithm.client_model is not None
        counts = np.array([client, engine.program.roster.sizes[client], 0], np.int32)
        context = engine.program.context(self.scalars(state.round), engine.frozen).client(*counts)
        own = replace(context, state=stores.one_row(state.clients, client))
        return algorithm.client_model(state.server, own)

    def stacked_scalars(self, rounds: Sequence[int]) -> RoundScalars:
        """The numbers of these rounds, with a leading round axis."""
        with jax.ensure_compile_time_eval():
            hparams = [hparams_at(self._algorithm, self._training, round) for round in rounds]
        return RoundScalars.stacked(self._seed, rounds, hparams, self.planner.dp_seed)

    @property
    def calls_schedules(self) -> bool:
        """Whether some number comes from a user's function of the round."""
        rates = (getattr(self._training, name) for name in TRACED)
        return any(map(callable, (*rates, *self._algorithm.hparams.values())))

    def step(self, state: State, plan: Plan | None, losses: Losses) -> tuple[State, Metrics]:
        """Runs one round. `losses` are those of the state's model, for a Selector that asks."""
        round = int(state.round)
        self._engine.count_flops()
        plan = None if plan is None else self.planner.given(plan, self._seed, round)
        if self.planner.selector is None:
            return self._run(state, plan)
        if state.selection is None:
            raise UsageError("This state is of a simulation with another sampler.")
        selecting = Selecting(self.planner, state.selection, self._seed, round, losses)
        return self._run(state, selecting.plan() if plan is None else plan, selecting)

    def _run(
        self, state: State, plan: Plan | None, selecting: Selecting | None = None
    ) -> tuple[State, Metrics]:
        """Runs one round, and prepares the next while the devices are busy."""
        engine, round = self._engine, int(state.round)
        if plan is not None:
            prepared = engine.runner.prepare(plan, self._seed, round)
        else:
            prepared = self._ahead.pop(round) if round in self._ahead else self._prepare(round)
        inputs = Inputs(self.scalars(round), prepared.cohort)
        proposal = engine.round.propose(engine.runner.fixed(), read(state, inputs.cohort), inputs)
        if plan is None and self.planner.predictable:
            self._ahead = {round + 1: self._prepare(round + 1)}
        return self._finish(state, prepared, proposal, selecting)

    def _finish(
        self, state: State, prepared: Prepared, proposal: Proposal, selecting: Selecting | None
    ) -> tuple[State, Metrics]:
        """Waits for a round's results and, unless it diverged, commits them."""
        state = replace(state, round=int(state.round))
        round, (layout, cohort), update = state.round + 1, prepared, proposal.update
        spending = self.ledger.spending(layout, 1)
        by_slot = {name: np.asarray(values)[None] for name, values in proposal.measured.items()}
        from_server = {name: np.asarray(value).item() for name, value in update.metrics.items()}
        (metrics,) = self.ledger.account(state.round, spending, by_slot, [from_server])
        if np.asarray(update.diverged):
            raise divergence(round)
        # Before the commit, which uses up the state that a Selector may ask for losses.
        selection = selecting and selecting.after(metrics.by_client, metrics.get(SECONDS, 0.0))
        return replace(commit(state, cohort, proposal), selection=selection), metrics

    def inputs(
        self, rounds: Sequence[int], hparams: Mapping[str, Any], *, differentiable: bool
    ) -> Inputs:
        """The inputs of these rounds for `Engine.pure_rounds`, stacked."""
        runner, _ = self._engine.whole_round(1)
        scalars = self.overridden(rounds, hparams)
        plans = [self.planner.draw(self._seed, round) for round in rounds]
        stacked = runner.prepare_rounds(plans, self._seed, rounds).cohort
        if differentiable:
            steps = tuple(int(batches.steps.max()) for batches in stacked.slots.batch_plans)
            stacked = replace(stacked, limits=Limits(steps))
        return Inputs(scalars, stacked)

    def overridden(self, rounds: Sequence[int], hparams: Mapping[str, Any]) -> RoundScalars:
        """The stacked numbers of these rounds, with some replaced by values that may be traced."""
        traced = self._engine.program.traced
        counters, values = self.stacked_scalars(rounds)
        factors = [self._training.factors(round) for round in rounds]
        for name, value in hparams.items():
            check_choice("hyperparameter", name, traced)
            check_read(self._engine, name)
            value = self._checked(name, value, len(rounds))
            value = value * np.array([own.get(name, 1.0) for own in factors])
            values = jnp.asarray(values).at[:, traced.index(name)].set(value)
        return RoundScalars(counters, values)

    def _checked(self, name: str, value: Any, rounds: int) -> Any:
        """A value for `overridden` as an array."""
        wanted = f"a number, or an array with one for each of the {rounds} rounds"
        check_kind(name, value, Real | list | tuple | np.ndarray | jax.Array, wanted)
        value = value if isinstance(value, jax.Array) else np.asarray(value, float)
        if value.shape not in ((), (rounds,)):
            raise UsageError(f"{name} must be {wanted}, not an array of shape {value.shape}.")
        if name in TRACED and isinstance(value, np.ndarray) and (value < 0).any():
            raise UsageError(f"{name} cannot be negative.")
        if self._algorithm.guarantee and name in self._algorithm.hparams:
            raise UsageError(
                f"Another {name} could void the guarantee of {self._algorithm.name}. Build the "
                "algorithm with that value."
            )
        return value

    def _prepare(self, round: int) -> Prepared:
        return self._engine.runner.prepare(self.planner.draw(self._seed, round), self._seed, round)


def divergence(round: int) -> DivergedError:
    """The error of a run that diverged in this round, counted from 1."""
    return DivergedError(
        f"Training diverged in round {round}: the loss or the model is no longer finite. A lower "
        "learning rate, or scaled features, may help.",
        round,
    )


def check_read(engine: Engine, name: str) -> None:
    """Refuses to vary a traced number that no hook reads, since nothing would change."""
    if name not in engine.hparams_read:
        raise UsageError(
            f"{engine.program.algorithm.name} never reads context.hparams[{name!r}], so another "
            f"value of {name} would change nothing."
        )
