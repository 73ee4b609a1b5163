"""Tunes the client and server rates by gradient descent through whole rounds, beside a grid."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_sim as fs
from experiments.lab import Lab, Result, main, panels

START = (0.003, 0.3)  # the client and server rates from which descent begins
GRID = (0.003, 0.01, 0.03, 0.1, 0.3), (0.3, 1.0, 3.0, 10.0, 30.0)
STEP = 0.3  # of Adam, on the rates' logarithms


def run(lab: Lab) -> Result:
    rounds, steps = lab.pick(smoke=(3, 12), cpu=(20, 25), paper=(20, 25))
    data = fs.load_data("synthetic", num_clients=lab.pick(smoke=12, cpu=1000, paper=1000))
    training = fs.Training(batch_size=10)
    sim = fs.Simulation(
        fs.make_task("logreg", data), data, fs.fedavg(), training, differentiable=True
    )
    validation = fs.Examples(jax.device_put(dict(data.splits["val"].fields)), jax.random.key(0))

    def train(log_rates: jax.Array, fixed: Any, examples: fs.Examples) -> tuple[Any, fs.State]:
        """The validation loss after all rounds, and the last state."""
        client_lr, server_lr = jnp.exp(log_rates)
        inputs = sim.inputs(range(rounds), client_lr=client_lr, server_lr=server_lr)
        state, _ = jax.lax.scan(partial(sim.round, fixed), sim.init(), inputs)
        outputs = sim.task.apply(sim.model(state), examples, train=False).outputs
        return sim.task.loss(outputs, examples).mean(), state

    shared = {"fixed": sim.fixed(), "examples": validation}
    path, path_losses = descend(
        partial(jax.jit(jax.value_and_grad(train, has_aux=True)), **shared), steps
    )
    grid = np.log(list(itertools.product(*GRID)))
    many = jax.jit(jax.vmap(train, (0, None, None)))
    grid_losses = np.asarray(many(grid, *shared.values())[0])

    chosen = {
        "Start": (path[0], 1),
        "Hypergradient": (path[np.nanargmin(path_losses)], steps),
        "Grid": (grid[np.nanargmin(grid_losses)], len(grid)),
    }
    losses, states = many(np.array([point for point, _ in chosen.values()]), *shared.values())
    rows = []
    for at, (name, (point, runs)) in enumerate(chosen.items()):
        scores = sim.evaluate(jax.tree.map(lambda a, at=at: a[at], states))
        rates = np.exp(point).tolist()
        rows.append([name, runs, *rates, float(losses[at]), 100 * scores["test_accuracy"]])

    figure, (axes,) = panels(1)
    dots = axes.scatter(*np.exp(grid).T, c=np.log10(grid_losses), s=220, marker="s")
    figure.colorbar(dots, label="log10 of the grid's validation loss")
    axes.plot(*np.exp(path).T, color="#D55E00", label="Hypergradient descent")
    axes.set(xscale="log", yscale="log", xlabel="Client rate", ylabel="Server rate")
    figure.legend(loc="outside upper center")
    columns = ["Method", "Runs", "Client rate", "Server rate", "Validation loss", "Accuracy %"]
    return Result(columns, rows, figure)


def descend(loss_and_gradient: Callable[..., Any], steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of the rates that Adam visits, [steps, 2], and the loss at each."""
    optimizer, point = optax.adam(STEP, b1=0.5), jnp.log(jnp.array(START))
    moments, path, losses = optimizer.init(point), [], []
    for _ in range(steps):
        (loss, _), gradient = loss_and_gradient(point)
        path.append(point)
        losses.append(loss)
        update, moments = optimizer.update(gradient, moments)
        point = point + update
    return np.array(path), np.array(losses)


if __name__ == "__main__":
    main(run)
