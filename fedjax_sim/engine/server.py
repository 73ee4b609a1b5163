"""The server's phase of a round, and the states that a run starts from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.core.algorithm import Each, Upload, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params, flatten
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.columns import Columns
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.scalars import RoundScalars


class Initial(NamedTuple):
    """The states before the first round: the server's, any one client's and any one example's."""

    server: Tree
    client: Tree
    example: Tree


class Arrivals(NamedTuple):
    """The delivered clients, for an algorithm that needs each one's message."""

    uploads: Upload  # of all slots
    slots: Any  # int [delivered]
    clients: Any  # int [delivered]


class Update(NamedTuple):
    """The result of the server's phase."""

    server: Tree
    metrics: Mapping[str, Any]
    diverged: Any  # bool: the new state, or a delivered client's loss, is not finite


def initialize(program: Program, context: Context, model: Model | None = None) -> Initial:
    """The algorithm's initial states, from `model` or else from the one that the seed draws."""
    algorithm = program.algorithm
    if model is None:
        model = context.draw_model()
    return _settled(
        Initial(
            algorithm.init_server(model, context),
            algorithm.init_client(model, context),
            algorithm.init_example(context),
        )
    )


def server_phase(
    program: Program,
    server: Tree,
    uploads: Uploads,
    arrivals: Arrivals | None,
    scalars: RoundScalars,
    frozen: Params,
    fields: Mapping[str, Any],
    public: Columns | None,
) -> Update:
    """Applies a round's uploads. It compiles once for each length of `arrivals`."""
    context = program.context(scalars, frozen, fields, public)
    new, metrics = update(program, server, uploads, arrivals, context)
    # The sum of the delivered clients' losses is finite only if each of them is.
    loss = None if program.algorithm.contains_divergence else uploads.metrics.get("train_loss")
    return Update(new, metrics, ~_is_finite((new, loss)))


def update(
    program: Program, server: Tree, uploads: Uploads, arrivals: Arrivals | None, context: Context
) -> tuple[Tree, Mapping[str, jax.Array]]:
    """The algorithm's `update`, held to the shapes and types of its state."""
    if arrivals is not None:
        sent = (arrivals.uploads.message, arrivals.uploads.weight)
        messages, weights = jax.tree.map(lambda leaf: leaf[arrivals.slots], sent)
        uploads = uploads._replace(each=Each(messages, weights, arrivals.clients))
    new, metrics = _settled(program.algorithm.update(server, uploads, context))
    if list(flatten(new)) == list(flatten(server)):
        new = jax.tree.map(_as_precise_as, server, new)
    check_same_shapes(f"{program.algorithm.name}'s server state", server, new)
    return new, metrics


def _as_precise_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """Sums are taken in float32, and must not widen a bfloat16 model."""
    return new.astype(old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new


def _is_finite(tree: Tree) -> jax.Array:
    leaves = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.inexact)]
    # Zero times infinity is NaN, and a CPU sums six times as fast as it tests each entry.
    return jnp.array([(0 * leaf).sum() == 0 for leaf in leaves], bool).all()


def _settled(tree: Tree) -> Tree:
    """Gives Python numbers a definite type; otherwise the second round would compile anew."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def check_same_shapes(what: str, before: Tree, after: Tree) -> None:
    """Refuses a state that does not come back as it went in."""
    old, new = (
        {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in flatten(tree).items()}
        for tree in (before, after)
    )
    for name in old | new:
        if old.get(name) != new.get(name):
            raise UsageError(
                f"{what} must keep its shapes and types, but {name} goes from "
                f"{old.get(name, 'nothing')} to {new.get(name, 'nothing')}."
            )
