"""State: a simulation between two rounds."""

from dataclasses import dataclass
from typing import Any

import jax

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.state.stores import Store


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class State:
    """A simulation between two rounds. It is a pytree, so JAX's transformations can carry it.

    If the algorithm keeps state on its clients, `Simulation.step` changes that in place, and only
    the State that it returns can be used afterwards. `Simulation.round` changes nothing.

    Attributes:
        round: The rounds completed: an int from `step`, and an array from `round`.
        server: The algorithm's server state.
        clients: Its state on all clients. `Simulation.client_state` reads one client's.
        examples: Its state for each example. `Simulation.example_state` reads it.
        selection: With a Selector for a sampler, its `state` and the simulated `clock`.
    """

    round: Any
    server: Tree
    clients: Store
    examples: Store
    selection: Any = None


def check_state(state: State, *, stores: bool = True) -> None:
    """Refuses anything but a State, and with `stores` one whose clients' state a step used up."""
    check_kind("state", state, State, "a State, as from sim.init() or the first result of sim.step")
    if stores and (state.clients.used_up or state.examples.used_up):
        raise UsageError(
            f"This state of round {state.round} was used up by a step, which changed its clients' "
            "state in place. Go on from the state that the step returned."
        )
