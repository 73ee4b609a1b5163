"""The checks that every algorithm must pass, for users to run on their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import DivergedError, UsageError
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.plan import Plan, uniform
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.task import Task, flatten
from fedjax_sim.core.training import Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import FederatedData, Split, offsets_of
from fedjax_sim.data.parts import PUBLIC
from fedjax_sim.data.public import with_public
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.server import check_same_shapes
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.runs.tasks import make_task

Traffic = int | Callable[[int], int] | None
Arrays = dict[str, np.ndarray]

# With batches of 4, five of these clients in chunks of 3 need padded examples, steps and lanes.
_SIZES = (1, 3, 4, 5, 7, 9, 11)
_BATCH, _COHORT, _CHUNK = 4, 5, 3
_SMALLEST_NORM = 0.01  # an array of a smaller norm may be rounding error through and through


class _Moment(NamedTuple):
    """A copy of all that a simulation holds between two rounds."""

    server: Arrays
    clients: list[Arrays]  # each one's state, that of its examples, and its rows on the server
    metrics: Arrays  # of the round before

    def arrays(self) -> Arrays:
        clients = {f"client {index}'s state": own for index, own in enumerate(self.clients)}
        groups = {"server state": self.server, **clients, "metrics": self.metrics}
        return {f"{group}/{name}": a for group, own in groups.items() for name, a in own.items()}


def check_algorithm(
    algorithm: Algorithm,
    task: Task | None = None,
    data: FederatedData | None = None,
    training: Training | None = None,
    *,
    bytes_down: Traffic = None,
    bytes_up: Traffic = None,
    server_rows: Callable[[Tree], Tree] | None = None,
    rounds: int = 3,
    tolerance: float = 1e-4,
) -> None:
    """Runs a few small rounds, compiled and plainly, and raises at the first fault it finds.

    It checks that the algorithm compiles; that it is pure; that its state keeps its shapes; that
    padding and the chunk size change nothing; that it stays finite; that unsampled and dropped
    clients keep their state; and that it sends the bytes expected. Unless the algorithm needs
    every client, each round drops one, and the last round cuts another's budget to no steps.

    Args:
        algorithm: What is checked.
        task: By default logistic regression, or the MLP if the algorithm needs features.
        data: Keep it to a few small clients of unequal sizes. The default is seven of those, with
            five features, three classes and all three splits.
        training: By default plain SGD on batches of 4.
        bytes_down: What one client should receive in a round, as a number or as a function of the
            model's number of parameters. None accepts anything.
        bytes_up: The same for what it sends.
        server_rows: (server state) -> arrays [clients, ...] that the server keeps on the clients'
            behalf. They then count as the clients' state.
        rounds: Enough to reach every phase of the algorithm.
        tolerance: The relative difference that is put down to rounding.

    Raises:
        UsageError: It names the check that failed, the round, and the array at fault.
    """
    if not isinstance(algorithm, Algorithm):
        raise UsageError(
            f"check_algorithm needs an Algorithm, as in fedavg(), not a {type(algorithm).__name__}."
        )
    if task is not None and data is None:
        raise UsageError("check_algorithm needs the data that the task was made for.")
    check_count("rounds", rounds, least=2)
    check_number("tolerance", tolerance)
    if algorithm.guarantee:  # the checks make their own plans, so they claim no epsilon
        algorithm = replace(algorithm, guarantee=None, sampler=uniform)
    data = data or _federation()
    if PUBLIC in algorithm.needs and PUBLIC not in data.splits:
        data = with_public(data)
    task = task or make_task("mlp" if "features" in algorithm.needs else "logreg", data)
    eligible = int(np.count_nonzero(data.splits["train"].sizes))
    simulate = partial(
        Simulation,
        task,
        data,
        algorithm=algorithm,
        training=training or Training(batch_size=_BATCH),
        clients_per_round=eligible if algorithm.full_participation else min(_COHORT, eligible),
        devices=jax.local_devices()[:1],
    )
    name = algorithm.name
    watched = replace(algorithm, passes=tuple(_watched(name, one) for one in algorithm.passes))

    # The plain run goes first, so that an ordinary bug is met with real values in hand.
    with _compiling(name):
        plain = _Trial(simulate(algorithm=watched, debug=True, chunk_size=1), server_rows, rounds)
        expected = plain.run()
        _check_repeats(name, expected, plain.run(1))
    _check_bytes(name, task, plain.first, {"bytes_down": bytes_down, "bytes_up": bytes_up})

    with _compiling(name):
        compiled = _Trial(simulate(chunk_size=_CHUNK), server_rows, rounds)
        found = compiled.run()
        _check_repeats(name, found, compiled.run())
        compiled.evaluate()
    if fault := _first_difference(expected, found, tolerance):
        alone = _Trial(simulate(chunk_size=1), server_rows, rounds).run()
        if _first_difference(expected, alone, tolerance) is None:
            raise UsageError(f"{name} depends on the chunk size: {fault} in chunks of {_CHUNK}.")
        raise UsageError(
            f"{name} depends on padding: {fault} once batches are padded and compiled. Sum and "
            "average over a batch with examples.sum and examples.mean, and count with "
            "examples.count."
        )


class _Trial:
    """Runs one simulation through awkward plans, with the checks that need only that one."""

    def __init__(
        self, simulation: Simulation, server_rows: Callable[[Tree], Tree] | None, rounds: int
    ) -> None:
        self._simulation, self._server_rows = simulation, server_rows
        self._name = simulation.algorithm.name
        self._plans = _plans(simulation, rounds)

    def run(self, rounds: int | None = None) -> list[_Moment]:
        """The moment before the first round, and that after each."""
        state = self._simulation.init()
        moments = [self._moment(state, {})]
        for plan in self._plans[:rounds]:
            before, (state, metrics) = state, self._step(state, plan)
            if before.round == 0:
                self.first = metrics
            table = {f"{name} by client": column for name, column in metrics.by_client.items()}
            moments.append(self._moment(state, {**metrics, **table}))
            if changed := _difference(moments[-2].server, _copy(before.server), 0):
                raise UsageError(
                    f"{self._name} is not pure: round {state.round} changed {changed} in the "
                    "server state that it was given. Return a new state."
                )
            self._check_absent(plan, state.round, *moments[-2:])
        self._last = state
        return moments

    def evaluate(self) -> None:
        """Compiles the hooks that no round calls."""
        simulation = self._simulation
        initial = jax.eval_shape(simulation.task.init, jax.random.key(0))
        client = None if simulation.shared_arrays == "all" else 0
        what = f"{self._name}'s {'global' if client is None else 'client'} model"
        model, frozen = simulation.model(self._last, client), simulation.task.frozen
        own = {name: array for name, array in model.buffers.items() if name not in frozen}
        check_same_shapes(what, initial, model._replace(buffers=own))
        simulation.diagnose(self._last)
        if simulation.algorithm.client_model:
            simulation.evaluate(self._last, "train")

    def _step(self, state: State, plan: Plan) -> tuple[State, Metrics]:
        try:
            return self._simulation.step(state, plan)
        except DivergedError as error:
            if not plan.delivered.any():
                cause = ", in which no update is delivered"
            else:
                cause = "" if plan.steps.all() else ", in which one client takes no steps"
            raise UsageError(
                f"{self._name} does not stay finite in round {error.round}{cause}."
            ) from error

    def _moment(self, state: State, metrics: Tree) -> _Moment:
        simulation, clients = self._simulation, []
        examples = _copy(simulation.example_state(state))
        splits = [one.split for one in simulation.algorithm.passes if one.per_example]
        offsets = simulation.data.splits[splits[0] if splits else "train"].offsets
        rows = _copy(self._server_rows(state.server)) if self._server_rows else {}
        count = simulation.data.num_clients
        if any(array.shape[:1] != (count,) for array in rows.values()):
            raise UsageError(
                f"server_rows must give arrays with a row for each of {count} clients."
            )
        for index in range(count):
            span = slice(*offsets[index : index + 2])
            clients.append(
                _copy(simulation.client_state(state, index))
                | {f"examples/{name}": array[span] for name, array in examples.items()}
                | {f"on the server/{name}": array[index] for name, array in rows.items()}
            )
        return _Moment(_copy(state.server), clients, _copy(metrics))

    def _check_absent(self, plan: Plan, round: int, before: _Moment, after: _Moment) -> None:
        for index, (old, new) in enumerate(zip(before.clients, after.clients, strict=True)):
            if index not in plan.clients[plan.delivered] and (changed := _difference(old, new, 0)):
                how = "dropped" if index in plan.clients else "not sampled"
                raise UsageError(
                    f"{self._name} must leave an absent client's state alone, but client {index} "
                    f"was {how} in round {round} and {changed} changed."
                )


def _watched(name: str, one: Pass) -> Pass:
    """The pass, refusing a step that changes its carry's shapes. Some chunk sizes would hide it."""

    def step(carry: Tree, batch: Tree, client: Client) -> Tree:
        result = one.step(carry, batch, client)
        before, after = (
            {key: jax.typeof(leaf) for key, leaf in flatten({"carry": tree}).items()}
            for tree in (carry, result[0] if one.per_example else result)
        )
        for key in before.keys() & after.keys():
            if before[key].weak_type:  # a Python number takes the type of what is added to it
                before[key] = before[key].update(dtype=after[key].dtype)
        check_same_shapes(f"{name}'s pass {one.name!r}", before, after)
        return result

    return replace(one, step=step)


def _plans(simulation: Simulation, rounds: int) -> list[Plan]:
    algorithm = simulation.algorithm
    plans = [simulation.plan(round) for round in range(rounds)]
    if algorithm.full_participation or algorithm.pooled or algorithm.schedule:
        return plans
    for round, plan in enumerate(plans):
        if len(plan.clients) > 2:
            plan.delivered[round % len(plan.clients)] = False
            if round == rounds - 1:
                plan.steps[(round + 1) % len(plan.clients)] = 0
    if algorithm.updates_when_empty:
        plans.append(plans[0]._replace(delivered=np.zeros_like(plans[0].delivered)))
    return plans


@contextmanager
def _compiling(name: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(
            f"{name} does not compile: {str(error).splitlines()[0]} Hooks are traced: branch with "
            "jnp.where, and keep to jax.numpy."
        ) from error


def _check_repeats(name: str, first: list[_Moment], second: list[_Moment]) -> None:
    if fault := _first_difference(first, second, 0):
        raise UsageError(
            f"{name} is not pure: {fault} when the run is repeated. Keep all that changes in the "
            "server's or the clients' state, and draw random numbers from the context's key."
        )


def _check_bytes(name: str, task: Task, found: Metrics, expected: dict[str, Traffic]) -> None:
    size = trees.size(jax.eval_shape(task.init, jax.random.key(0)).params)
    for column, given in expected.items():
        wanted = given(size) if callable(given) else given
        counted = found.by_client[column].max(initial=0)
        if wanted is not None and counted != wanted:
            raise UsageError(
                f"{name}'s {column} is {counted:,} for one client in one round, and {wanted:,} was "
                f"expected. The model has {size:,} parameters."
            )


def _copy(tree: Tree) -> Arrays:
    def on_host(leaf: Tree) -> np.ndarray:
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return {name: on_host(leaf) for name, leaf in flatten(tree).items()}


def _first_difference(a: list[_Moment], b: list[_Moment], tolerance: float) -> str | None:
    for round, (one, other) in enumerate(zip(a, b, strict=False)):
        if name := _difference(one.arrays(), other.arrays(), tolerance):
            when = f"after round {round}" if round else "from the start"
            return f"{name} differs {when}"
    return None


def _difference(a: Arrays, b: Arrays, tolerance: float) -> str | None:
    """The name of the first array that differs by more than the tolerance, if any does."""
    for name in a | b:
        if name not in a or name not in b or a[name].shape != b[name].shape:
            return name
        old, new = np.asarray(a[name], float), np.asarray(b[name], float)
        unequal = (old != new) & ~(np.isnan(old) & np.isnan(new))
        scale = max(float(np.linalg.norm(old[np.isfinite(old)])), _SMALLEST_NORM)
        if not np.linalg.norm(old[unequal] - new[unequal]) <= tolerance * scale:
            return name
    return None


def _federation() -> FederatedData:
    """Clients with features around centres of their own, and labels by one linear rule."""
    rng = np.random.default_rng(0)
    centres, rule = rng.normal(size=(len(_SIZES), 5)), rng.normal(size=(5, 3))

    def split(sizes: tuple[int, ...]) -> Split:
        x = np.repeat(centres, sizes, axis=0) + rng.normal(size=(sum(sizes), 5))
        return Split({"x": x.astype(np.float32), "y": (x @ rule).argmax(axis=1)}, offsets_of(sizes))

    few = tuple(3 + index % 2 for index in range(len(_SIZES)))
    return FederatedData(
        client_ids=np.arange(len(_SIZES)).astype(str),
        splits={"train": split(_SIZES), "val": split(few), "test": split(few)},
        num_classes=3,
    )
