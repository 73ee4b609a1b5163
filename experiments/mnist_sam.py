"""FedSAM's radius on MNIST under Dirichlet 0.1: accuracy, sharpness and the loss surface.

The surfaces are of FedAvg, which is radius 0, and of the radius that does best on validation data.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from experiments import mnist, scores
from experiments.lab import Lab, Result, main, panels

IMAGES = 1000


def direction(params: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """A random direction, scaled unit by unit to the weights, that leaves biases alone.

    Li et al., "Visualizing the Loss Landscape of Neural Nets", NeurIPS 2018.
    """
    rng, found = np.random.default_rng(seed), {}
    for name, weights in sorted(params.items()):
        draw = rng.standard_normal(weights.shape, np.float32)
        inputs = tuple(range(weights.ndim - 1))
        ratio = np.sum(weights**2, inputs) / np.sum(draw**2, inputs) if inputs else 0
        found[name] = draw * np.sqrt(ratio, dtype=np.float32)
    return found


def surface(settings: dict[str, Any], run: fs.LoadedRun, steps: np.ndarray) -> np.ndarray:
    """The training loss on a plane through a run's final model, [steps, steps]."""
    data = settings["data"]
    fields = data.splits["train"].fields
    rows = np.random.default_rng(0).permutation(len(fields["y"]))[:IMAGES]
    centre = jax.device_get(run.model().params)
    u, v = direction(centre, 1), direction(centre, 2)
    task = fs.make_task(settings["model"], data)
    assert data.scaling is not None
    x = jnp.asarray(fields["x"][rows] * data.scaling.scale + data.scaling.shift, jnp.float32)
    examples = fs.Examples({"x": x, "y": jnp.asarray(fields["y"][rows])}, jax.random.key(0))

    @jax.jit
    def loss(a: float, b: float, examples: fs.Examples) -> jax.Array:
        model = fs.Model({name: centre[name] + a * u[name] + b * v[name] for name in centre}, {})
        return task.loss(task.apply(model, examples, train=False).outputs, examples).mean()

    return np.array([[loss(a, b, examples) for a in steps] for b in steps])


def run(lab: Lab) -> Result:
    every = [0.0, 0.001, 0.01, 0.1, 0.3, 1.0]
    radii = lab.pick(smoke=[0.0, 0.3], cpu=every, paper=every)
    settings = mnist.settings(lab, "dirichlet:0.1")
    sweep = lab.sweep(
        "radii",
        **settings,
        algorithm="fedsam",
        arms={f"rho={rho}": {"rho": rho} for rho in radii},
        seeds=mnist.seeds(lab),
        rounds=lab.pick(smoke=3, cpu=3, paper=3),
        local_epochs=lab.pick(smoke=1, cpu=5, paper=20),
        client_lr=0.1,
        diagnostics="sharpness",
        eval_every=0,
    )
    results = {rho: scores.final(sweep, f"rho={rho}") for rho in radii}
    rows = []
    for rho, row in results.items():
        accuracy = scores.percent(row, "val_accuracy")[0], *scores.percent(row)
        rows.append((rho, *accuracy, *row.score("sharpness"), row.diverged))

    figure, (left, *planes) = panels(3)
    *_, means, deviations, _ = np.transpose(rows)
    left.errorbar([f"{rho:g}" for rho in radii], means, deviations)
    left.set(xlabel="Radius", ylabel="Largest eigenvalue of the Hessian")
    best = min(radii[1:], key=lambda rho: results[rho].rank or np.inf)
    steps = np.linspace(-1, 1, lab.pick(smoke=5, cpu=15, paper=25), dtype=np.float32)
    losses = [surface(settings, scores.runs_of(results[rho])[0], steps) for rho in (0.0, best)]
    levels = np.linspace(0, np.max(losses), 13).round(2)
    for axes, loss, title in zip(planes, losses, ("FedAvg", f"Radius {best}"), strict=True):
        filled = axes.contourf(steps, steps, loss, levels, cmap="viridis", extend="max")
        axes.set(title=title, xlabel="Direction 1 (weight norms)", ylabel="Direction 2")
        axes.locator_params(nbins=4)
    figure.colorbar(filled, ax=planes, label="Training loss (nats)")
    columns = "Radius", "Validation %", "Accuracy %", "Deviation", "Sharpness", "Its deviation"
    return Result((*columns, "Diverged"), rows, figure)


if __name__ == "__main__":
    main(run)
