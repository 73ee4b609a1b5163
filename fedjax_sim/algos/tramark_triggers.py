"""Checks of TraMark's trigger sets, and a model's hit rates on them."""

import hashlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Model, Task

_ROWS = 100  # inputs that a model sees at once


def hit_rates(task: Task, model: Model, sets: Sequence[np.ndarray]) -> jax.Array:
    """For each j, the share of the inputs `sets[j]` that the model puts in class j.

    The model is traced to the client with the largest share, and to the first of them in a tie.
    Only its predictions are used.
    """
    sizes = np.array([len(one) for one in sets])
    x, owners = np.concatenate(sets), np.repeat(np.arange(len(sets)), sizes)
    width = min(_ROWS, len(x))
    slots = np.arange(-(-len(x) // width) * width).reshape(-1, width)
    rows = np.minimum(slots, len(x) - 1)

    def hits(batch: tuple[jax.Array, ...]) -> jax.Array:
        x, y, real = batch
        examples = Examples({"x": x, "y": y}, jax.random.key(0), real)
        right = task.apply(model, examples, train=False).outputs.argmax(axis=-1) == y
        return examples.sum(right[:, None] & (y[:, None] == jnp.arange(len(sets))))

    return lax.map(hits, (x[rows], owners[rows], slots < len(x))).sum(axis=0) / sizes


def as_sets(what: str, given: Sequence[ArrayLike]) -> list[np.ndarray]:
    """`given` as one array of inputs for each client. `what` names the sets in errors."""
    try:
        sets = [np.asarray(one) for one in given]
    except (TypeError, ValueError):
        sets = []
    if not sets or not all(a.ndim and a.size and a.dtype.kind in "fiu" for a in sets):
        raise UsageError(f"TraMark's {what} must be a non-empty array of inputs for each client.")
    if not all(np.isfinite(one).all() for one in sets):
        raise UsageError(f"TraMark's {what} has values that are not finite.")
    return sets


def fingerprint(sets: Sequence[np.ndarray]) -> str:
    """A hash of the sets, which changes if an input changes or moves to another client."""
    digest = hashlib.sha256(str([one.shape for one in sets]).encode())
    for one in sets:
        digest.update(one.astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def check_sets(named: Mapping[str, Sequence[np.ndarray]], model: Model, context: Context) -> None:
    """Refuses a task, a population or inputs that cannot carry the watermarks."""
    task, x, clients = context.task, context.sample.x, context.population.num_clients
    if task.kind != "multiclass":
        raise UsageError(f"TraMark needs a multiclass task, and this one is {task.kind}.")
    classes = jax.eval_shape(lambda: task.apply(model, context.sample, train=False).outputs).size
    if clients > classes:
        raise UsageError(
            f"TraMark gives each client a class of its own, and there are {clients} clients for "
            f"{classes} classes."
        )
    for what, sets in named.items():
        if len(sets) != clients:
            raise UsageError(f"TraMark's {what} has {len(sets)} sets for {clients} clients.")
        for one in sets:
            if one.shape[1:] != x.shape[1:] or (one.dtype.kind == "f") != (x.dtype.kind == "f"):
                raise UsageError(
                    f"TraMark's {what} has inputs of {one.dtype}{list(one.shape[1:])}, and the "
                    f"model takes {x.dtype}{list(x.shape[1:])}, already scaled."
                )
