"""Decentralized training: each node has a model of its own, and averages with its neighbours.

The simulation holds all nodes' models where a server's state would be. No such server is charged.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.hooks import Server
from fedjax_sim.algos.compose.part import Part, single_uploads
from fedjax_sim.algos.structures import graphs
from fedjax_sim.algos.structures.structure import check_no_server_step, only_local_steps, structure
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Federation, Roster
from fedjax_sim.core.plan import SECONDS, Charges
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Scalar, Tree


class Exchange(NamedTuple):
    """What a method's rule works with in a round. Arrays are [nodes, ...]."""

    params: Params  # x, before the round
    deltas: Params  # what local training added to x; zero on a node that is not active
    state: Tree  # the rule's own
    mix: Callable[[Tree], Tree]  # multiplies by W
    where_active: Callable[[Tree, Tree], Tree]  # the first on active nodes, else the second
    context: Context


class Nodes(NamedTuple):
    """The state of the whole network."""

    models: Model  # leaves [nodes, ...]
    mean: Model
    state: Tree
    links: graphs.Links | None


def one_step(training: Training) -> Batches:
    """The batches of a method that takes one step a round, unless the user asks for more."""
    given = training.local_steps or training.local_epochs
    return training.batches if given else Batches(size=training.batch_size, steps=1)


def gossip(
    part: Part,
    topology: str | os.PathLike[str],
    rule: Callable[[Exchange], tuple[Params, Tree]],
    *,
    init: Callable[[Params], Tree] = lambda params: None,
    vectors: int = 1,
    local: Callable[[Algorithm], Algorithm] = lambda inner: inner,
) -> Algorithm:
    """A decentralized method.

    Args:
        part: Its change to local training.
        topology: As for `gossip_sgd`.
        rule: Gives the nodes' next parameters, and its own next state.
        init: (the nodes' parameters) -> that state.
        vectors: How many sets of parameters a node sends to each neighbour.
        local: Changes the algorithm that the nodes train with.
    """
    name, (label, graph_of) = part.name, graphs.topology_of(topology)

    def charge(federation: Federation, round: int, star: Charges) -> Charges:
        if federation.cutoffs:
            raise UsageError(
                f"{federation.cutoffs[0]} cannot be combined with {name}: no server ends its "
                "rounds. Drop nodes with client_dropout or clients_per_round."
            )
        if federation.selector:
            raise UsageError(
                f"{federation.selector.name} cannot be combined with {name}: no server hears from "
                "its nodes and chooses among them."
            )
        table, graph = dict(star.by_client), graph_of(federation.roster)
        nodes, active = _nodes(federation.roster)[table["client"]], np.zeros(graph.nodes, bool)
        active[nodes] = table["delivered"]
        table["bytes_down"] = table["bytes_up"] = (
            table["bytes_up"] * graph.neighbours(active)[nodes]
        )
        if (seconds := federation.seconds(table)) is None:
            return Charges(table, {})
        return Charges(table | {SECONDS: seconds}, {SECONDS: float(seconds.max(initial=0))})

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        if inner.receive is not method.receive or inner.needs_each:
            raise UsageError(
                f"{inner.name} is refused: in {name}, nodes exchange whole models, and no "
                "server receives an update."
            )
        inner = local(inner)

        def init_server(model: Model, context: Context) -> Nodes:
            check_no_server_step(name, context)
            graph = graph_of(context.roster)
            models = jax.tree.map(lambda a: jnp.broadcast_to(a, (graph.nodes, *a.shape)), model)
            return Nodes(models, model, init(models.params), graph.links())

        def own_model(network: Nodes, client: Client) -> Model:
            node = jnp.asarray(_nodes(client.roster))[client.index]
            own = jax.tree.map(lambda rows: rows[node], network.models)
            return own if client.roster.sizes.all() else trees.where(node < 0, network.mean, own)

        def broadcast(network: Nodes, client: Client) -> Tree:
            return inner.broadcast(Server(own_model(network, client), None, {}), client)

        def end(carry: Tree, client: Client) -> Upload:
            """The message has the size of what goes over one link."""
            upload = inner.end(carry, client)
            change = upload.message.model
            return upload._replace(message=(change, [change.params] * (vectors - 1)))

        def update(
            network: Nodes, uploads: Uploads, context: Context
        ) -> tuple[Nodes, Mapping[str, Scalar]]:
            each, old = single_uploads(uploads), network.models
            nodes = jnp.asarray(_nodes(context.roster))[each.clients]  # padding repeats real rows
            active = jnp.zeros(len(context.roster.trainers), bool).at[nodes].set(True)
            deltas = jax.tree.map(
                lambda x, rows: jnp.zeros_like(x).at[nodes].set(rows), old, each.messages
            )
            mix = partial(graphs.mix, network.links, active)
            where = partial(jax.vmap(trees.where), active)
            params, state = rule(
                Exchange(old.params, deltas.params, network.state, mix, where, context)
            )
            models = Model(params, mix(trees.add(old.buffers, deltas.buffers)))
            mean = jax.tree.map(lambda x: x.mean(axis=0), models)
            spread = trees.sub(params, mean.params)
            distance = trees.dot(spread, spread) / len(active)
            return Nodes(models, mean, state, network.links), {"consensus_distance": distance}

        return replace(
            inner,
            init_server=init_server,
            broadcast=broadcast,
            end=end,
            receive=lambda message, client: message[0],
            update=update,
            global_model=lambda network, context: network.mean,
            client_model=own_model,
            charge=charge,
            needs_each=True,
            pads_each=True,
            everyone_by_default=True,
        )

    reason = "its nodes exchange whole models, and no server takes a step"
    part = replace(part, forbids=only_local_steps(reason, "weight", "server_optimizer"))
    return structure(part, wrap, {"topology": label})


def _nodes(roster: Roster) -> np.ndarray:
    """Each client's node, or -1 if it has no training examples."""
    return np.where(roster.sizes > 0, np.cumsum(roster.sizes > 0) - 1, -1).astype(np.int32)
