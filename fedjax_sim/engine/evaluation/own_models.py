"""The model that a client is scored with, which it may first adapt to its own examples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.algorithm import Algorithm, Upload
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hooks import Hparams
from fedjax_sim.core.passes import Pass, batches_of
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.task import Model
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.parts import FINETUNE
from fedjax_sim.engine.clients import Outcome
from fedjax_sim.engine.inputs import Cohort, Inputs
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.round import Carried, run_clients
from fedjax_sim.engine.runner import Runner
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import Rows

_ADAPTING = "adapt/"  # before the names of the run's numbers, which fine-tuning does not change


def own_examples(program: Program, clients: np.ndarray, whose: str) -> str:
    """The split on which these clients adapt or fine-tune. `whose` names them in a refusal."""
    splits = program.splits
    trained = splits["train"].sizes[clients].all()
    source = FINETUNE if FINETUNE in splits and not trained else "train"
    if not splits[source].sizes[clients].any():
        raise UsageError(
            f"{whose} no examples to fine-tune on. Give them some with set_aside(data)."
        )
    return source


class OwnModels:
    """One more kind of round, whose clients make their own models and go on from those.

    Args:
        program: The run's.
        source: The split that an adaptation reads.
        rest: (a function from the carry so far and the client to its model) -> the further passes.
        end: (the last carry, client) -> what a client leaves as its state.
        make_runner: Makes the Runner of that round's program.
        training: The settings of the further passes, in place of the run's.
    """

    def __init__(
        self,
        program: Program,
        source: str,
        rest: Callable[[Callable[[Tree, Client], Model]], tuple[Pass, ...]],
        end: Callable[[Tree, Client], Tree],
        make_runner: Callable[[Program], Runner],
        training: Training | None = None,
    ) -> None:
        algorithm, hparams = program.algorithm, dict(program.algorithm.hparams)

        def stored(carry: None, client: Client) -> Model:
            choose: Callable[[Tree, Any], Model] = algorithm.client_model or algorithm.global_model
            return choose(client.down, client)

        def as_in_the_run(client: Client) -> Client:
            own = Hparams({name: client.hparams[_ADAPTING + name] for name in program.traced})
            return replace(client, training=program.training, hparams=own)

        passes, self._skips = rest(stored), None
        if algorithm.adaptation:
            own = algorithm.adaptation.with_client(as_in_the_run)
            first = Pass(
                name="adapt",
                begin=lambda carry, client: own.begin(stored(carry, client), client),
                step=own.step,
                split=source,
                batches=batches_of(own.batches, program.training),
            )
            passes = (first, *rest(own.end))
            hparams |= {_ADAPTING + name: 1.0 for name in program.traced}
            if skips := own.skips:
                self._skips = jax.jit(lambda states: jax.vmap(skips)(states.gather()))
        scoring = Algorithm(
            name=algorithm.name,
            hparams=hparams,
            init_server=algorithm.init_server,
            broadcast=lambda server, client: server,
            passes=passes,
            end=lambda carry, client: Upload(None, 0.0, end(carry, client)),
            update=algorithm.update,
            global_model=algorithm.global_model,
        )
        self.program = replace(program, algorithm=scoring, training=training or program.training)
        self.runner = make_runner(self.program)

    def run(
        self, state: State, scalars: RoundScalars, cohort: Cohort, examples: Rows | None
    ) -> Outcome:
        """The round of a cohort that `runner` has prepared, with `Stepper.scoring_scalars`."""
        states = state.clients.select(cohort.clients)
        if self._skips:
            cohort.slots.batch_plans[0].steps[np.asarray(self._skips(states), bool)] = 0
        carried = Carried(state.server, states, examples)
        return run_clients(self.runner, self.runner.fixed(), carried, Inputs(scalars, cohort))


class AdaptedModels:
    """Gives one client's model after its adaptation."""

    def __init__(
        self, program: Program, source: str, make_runner: Callable[[Program], Runner]
    ) -> None:
        def idle(model: Callable[[Tree, Client], Model]) -> tuple[Pass, ...]:
            batches = Batches(epochs=0)
            return (Pass(begin=model, step=lambda own, *_: own, split=source, batches=batches),)

        self._models = OwnModels(program, source, idle, lambda model, client: model, make_runner)

    def __call__(self, state: State, scalars: RoundScalars, client: int) -> Model:
        runner, (seed, round, *_) = self._models.runner, scalars.counters.tolist()
        plan = Plan(np.array([client]), np.zeros(1, int), np.ones(1, bool))
        layout, cohort = runner.prepare(plan, seed, round, runner.arranger.capacity([plan], 1))
        models = self._models.run(state, scalars, cohort, None).slots.state
        return jax.tree.map(lambda rows: rows[layout.slots[0]], models)
