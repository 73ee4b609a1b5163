"""Sharpness: the largest eigenvalue of the Hessian of the training loss."""

import math
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import jax
import numpy as np

from fedjax_sim.core import keys, trees
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Examples, Model, Params, Task
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.columns import decode
from fedjax_sim.engine.compiled import Engine
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State

_MICROBATCH = 128
_MOST_STEPS = 50
_RESIDUAL = 0.01  # relative; the eigenvalue's own error is of the order of its square
_PRODUCTS: WeakKeyDictionary[Engine, Callable[..., Params]] = WeakKeyDictionary()  # compiled


def sharpness(
    simulation: Simulation, state: State, *, client: int | None = None, examples: int = 1024
) -> float:
    """The largest eigenvalue of the Hessian of the mean training loss, in evaluation mode.

    It is found by Lanczos's method from Hessian-vector products, so it needs the memory of a few
    models. Flat minima, which FedSAM and FedAlign seek, have a small one.

    Args:
        simulation: Its seed draws the examples, which are the same in every round.
        state: It is left as it is.
        client: Measures the model that the client with this index is evaluated with, on that
            client's examples. By default the global model is measured, on everyone's.
        examples: The most training examples to take the mean over.
    """
    check_kind("simulation", simulation, Simulation, "a Simulation")
    check_count("examples", examples, least=1)
    check_count("client", client, most=simulation.data.num_clients - 1)
    if client is None:
        check_global_model(simulation)
    data, train = simulation.data, simulation.data.splits["train"]
    first, last = (0, len(train)) if client is None else train.offsets[client : client + 2]
    if first == last:
        raise UsageError(f"Client {client} has no training examples.")
    generator = keys.generator(simulation.seed, 0, "sharpness")
    rows = first + generator.choice(last - first, min(examples, last - first), replace=False)
    width, key = min(_MICROBATCH, len(rows)), jax.random.key(simulation.seed)
    microbatches = []
    for start in range(0, len(rows), width):
        wanted = np.arange(start, start + width)
        own = rows[np.minimum(wanted, len(rows) - 1)]
        fields = decode({name: column[own] for name, column in train.fields.items()}, data.scaling)
        microbatches.append(Examples(fields, key, jax.numpy.asarray(wanted < len(rows))))
    model, engine = simulation.model(state, client), simulation.engine
    if engine not in _PRODUCTS:
        _PRODUCTS[engine] = engine.devices.compile(partial(_add_product, engine.devices))
    task = simulation.task.with_frozen(engine.frozen)

    def hessian_times(vector: Params) -> Params:
        total = trees.zeros_like(vector)
        for microbatch in microbatches:
            total = _PRODUCTS[engine](task, model, microbatch, vector, total)
        return trees.scale(1 / len(rows), total)

    vector = {k: generator.standard_normal(v.shape, np.float32) for k, v in model.params.items()}
    return _largest_eigenvalue(hessian_times, jax.device_put(vector))


def check_global_model(simulation: Simulation) -> None:
    """Refuses to measure a global model that lacks arrays."""
    if simulation.shared_arrays != "all":
        raise UsageError(
            f"{simulation.algorithm.name} has no whole global model whose sharpness to measure. "
            "Measure a client's own with diagnostics.sharpness(sim, state, client=...)."
        )


def _add_product(
    devices: Devices, task: Task, model: Model, examples: Examples, vector: Params, total: Params
) -> Params:
    def loss(params: Params) -> jax.Array:
        outputs = task.apply(Model(params, model.buffers), examples, train=False).outputs
        return examples.sum(task.loss(outputs, examples))

    # Reverse mode twice, because a layer with a hand-written gradient has no forward mode.
    product = jax.grad(lambda params: trees.dot(jax.grad(loss)(params), vector))
    return trees.add(total, devices.accelerate(product)(model.params))


def _largest_eigenvalue(times: Callable[[Params], Params], vector: Params) -> float:
    """Lanczos's recurrence. Lost orthogonality only repeats eigenvalues, so none is restored."""
    vector = trees.scale(1 / trees.norm(vector), vector)
    previous = trees.zeros_like(vector)
    diagonal: list[float] = []
    beside = [0.0]
    for _ in range(_MOST_STEPS):
        along, across, following = _orthogonalize(times(vector), vector, previous, beside[-1])
        if not math.isfinite(along + across):
            return math.nan
        diagonal.append(float(along))
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[1:], -1), "L")
        if across * abs(vectors[-1, -1]) <= _RESIDUAL * abs(values[-1]):
            break
        beside.append(float(across))
        previous, vector = vector, following
    return float(values[-1])


@jax.jit
def _orthogonalize(
    product: Params, vector: Params, previous: Params, coupling: float
) -> tuple[jax.Array, jax.Array, Params]:
    along = trees.dot(product, vector)
    rest = jax.tree.map(lambda p, v, u: p - along * v - coupling * u, product, vector, previous)
    across = trees.norm(rest)
    return along, across, trees.scale(1 / across, rest)
