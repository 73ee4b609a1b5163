"""Refuses a Simulation's wrong arguments with a message, before they fail somewhere deep."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model, Params, Task
from fedjax_sim.core.training import Training
from fedjax_sim.data.federated import FederatedData, Fields, Split
from fedjax_sim.engine.compiled import Engine
from fedjax_sim.engine.inputs import Fixed, Inputs
from fedjax_sim.engine.plan.fleet import Fleet
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.state.state import State, check_state
from fedjax_sim.engine.state.stores import fits_device

_KINDS: dict[str, tuple[Any, str]] = {
    "task": (Task, "a Task, as from make_task(model, data)"),
    "data": (FederatedData, "a FederatedData, as from load_data or FederatedData.from_arrays"),
    "algorithm": (Algorithm, "an Algorithm, as from calling fedavg() or compose(...)"),
    "training": (Training, "a Training, as in Training(client_lr=0.1)"),
    "fleet": (Fleet | None, "a Fleet, as in Fleet('lognormal')"),
    "devices": (Sequence | np.ndarray | None, "a list of devices, as from jax.devices()"),
}
_MOST_BATCH_SIZES = 64
_BY_STEPS = "Use step or train, which run the same round one at a time."


def check_kinds(**arguments: Any) -> None:
    """Refuses an argument of Simulation that is an object of the wrong kind."""
    for name, value in arguments.items():
        check_kind(name, value, *_KINDS[name])
    if (devices := arguments.get("devices")) is not None:
        for device in devices:
            check_kind("Each of devices", device, jax.Device, "one of jax.devices()")
        if not len(devices) or len(set(devices)) < len(devices):
            raise UsageError("devices must list at least one device, and none twice.")


def check_clients(algorithm: Algorithm, data: FederatedData) -> None:
    """Lets the algorithm refuse a client's training examples."""
    if algorithm.check_client:
        train = data.splits["train"]
        for index in np.flatnonzero(train.sizes).tolist():
            algorithm.check_client(str(data.client_ids[index]), train.client(index))


def named_split(data: FederatedData, name: str) -> Split:
    """A split that has examples."""
    if not len(data.splits.get(name, ())):
        raise UsageError(f"The data has no {name!r} split. It has {list(data.splits)}.")
    return data.splits[name]


def named_test_set(data: FederatedData, name: str | None) -> Fields:
    """One of the further test sets, or without a name the server's."""
    if name is not None:
        check_choice("test set", name, data.test_sets)
        return data.test_sets[name]
    if data.server_test is None:
        raise UsageError("The data has no server-side test set.")
    return data.server_test


def check_short_batches(program: Program) -> None:
    """Refuses a task that reads padding, where its short batches cannot be run without any."""
    cause = (
        "In this model or loss, padding a short batch would change the results of its real rows, "
        "as when they share a mean, or a BatchNorm's input has another axis before the examples'"
    )
    advice = "leave padding out with `mask`, or use debug"
    for route in program.routes:
        if route.short_sizes and route.pass_.per_example:
            raise UsageError(
                f"{cause}. {program.algorithm.name} keeps a state for each example, and so pads "
                f"batches. Choose another algorithm, {advice}."
            )
        if len(route.short_sizes) >= _MOST_BATCH_SIZES:
            raise UsageError(
                f"{cause}. Each size of batch is then compiled, and these clients have "
                f"{len(route.short_sizes) + 1} sizes, past the limit of {_MOST_BATCH_SIZES}. "
                f"Choose a batch size of at most {_MOST_BATCH_SIZES}, {advice}."
            )


def fitted_model(model: Model, task: Task) -> Model:
    """`model` in the types of the task's own, whose names and shapes it must have."""
    check_kind("model", model, Model, "a Model, as from sim.model(state)")
    own = jax.eval_shape(task.init, jax.random.key(0))
    for name, array in (model.params | model.buffers).items():
        frozen = task.frozen.get(name)
        if frozen is not None and not np.array_equal(jnp.asarray(array, frozen.dtype), frozen):
            raise UsageError(
                f"The initial model has other values for {name}, which this task holds frozen. "
                "Make the task with those, by make_task(task, data, base=model)."
            )
    params, buffers = ({k: v for k, v in one.items() if k not in task.frozen} for one in model)
    return Model(_fitted(params, own.params), _fitted(buffers, own.buffers))


def _fitted(given: Params, own: Params) -> Params:
    for name in own | given:
        shapes = [list(jnp.shape(one[name])) if name in one else None for one in (given, own)]
        if shapes[0] != shapes[1]:
            has, needs = (f"the shape {s}" if s is not None else "no such array" for s in shapes)
            raise UsageError(
                f"The initial model does not fit: for {name} it has {has}, and this task's model "
                f"has {needs}."
            )
    return {name: jnp.asarray(given[name], like.dtype) for name, like in own.items()}


def check_traceable(engine: Engine) -> None:
    """Refuses a pure round for a simulation whose rounds need the host in between."""
    program, initial, devices = engine.program, engine.shapes.initial, engine.devices
    clients, examples = program.population.num_clients, len(program.example_split or ())
    reasons = {
        "debug runs clients in a Python loop": devices.debug,
        "it spans several processes": devices.spans_processes,
        "its data is too large for the device": engine.runner.streamed,
        "its clients' state is too large for the device": not (
            fits_device(initial.client, clients, devices)
            and fits_device(initial.example, examples, devices)
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise UsageError(f"This simulation's rounds cannot be traced: {reason}. {_BY_STEPS}")


def listed_rounds(rounds: Iterable[int]) -> list[int]:
    """The numbers of some rounds, as `Simulation.inputs` takes them."""
    check_kind("rounds", rounds, Iterable, "the rounds' numbers, as in range(20)")
    listed = list(rounds)
    if not listed:
        raise UsageError("rounds must hold at least one round.")
    for round in listed:
        if isinstance(round, jax.core.Tracer):
            raise UsageError("Plans are drawn on the host, so a round's number cannot be traced.")
        check_kind(
            "A round's number", round, numbers.Integral | np.ndarray | jax.Array, "a whole number"
        )
        check_count("A round's number", int(round))
    return list(map(int, listed))


def check_own(engine: Engine, state: State, *, stores: bool = False) -> None:
    """As `check_state`, for one state of this simulation. It may be traced."""
    check_state(state, stores=stores)
    if np.ndim(state.round):
        raise UsageError(
            "This holds several states, as from vmap. Take one with jax.tree.map(lambda a: a[0], "
            "states)."
        )
    if engine.server_structure != jax.tree.structure(state.server):
        name = engine.program.algorithm.name
        raise UsageError(f"This state is of another algorithm or model than {name} has here.")


def check_concrete(engine: Engine, state: State, method: str, *, stores: bool = False) -> None:
    """As `check_own`, for a method that needs the state's values on the host."""
    check_own(engine, state, stores=stores)
    leaves = (state.round, *jax.tree.leaves(state.server))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise UsageError(
            f"{method} works on the host, so it cannot be under jit, vmap or grad. There, use "
            "round and model."
        )


def check_round_arguments(engine: Engine, fixed: Fixed, state: State, inputs: Inputs) -> None:
    """Refuses what `Simulation.round` cannot take."""
    check_kind("fixed", fixed, Fixed, "what sim.fixed() gives")
    check_own(engine, state, stores=True)
    check_kind("inputs", inputs, Inputs, "one round of what sim.inputs(rounds) gives")
    if jnp.ndim(inputs.scalars.hparams) != 1:
        raise UsageError(
            "round takes one round's inputs, and these have a round axis. Scan over them, or take "
            "one with jax.tree.map(lambda a: a[0], inputs)."
        )
    if len(inputs.scalars.hparams) != len(engine.program.traced):
        raise UsageError("These inputs are another simulation's. Take them from this one's inputs.")
