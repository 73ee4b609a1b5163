"""HierFAVG."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.hooks import Server
from fedjax_sim.algos.compose.part import Part, real_rows, single_uploads
from fedjax_sim.algos.structures import structure
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Federation, Roster
from fedjax_sim.core.plan import SECONDS, Charges
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

_NAME = "hierfavg"


def hierfavg(
    *, k2: int = 2, edges: int | None = None, edge_bytes_per_second: float = 1.25e7
) -> Algorithm:
    """Each edge server runs FedAvg on its own clients, and a cloud averages the edges now and then.

    A round is one of the edges'. After every k2 of them, all edges restart from their mean,
    weighted by their clients' examples. That mean is the global model in any round.

    Liu, Zhang, Song and Letaief, "Client-Edge-Cloud Hierarchical Federated Learning", ICC 2020.

    Args:
        k2: The edges' rounds in one of the cloud's. The paper's k1 is `local_steps`.
        edges: Deals the clients to so many edges, in runs of their order. By default each of the
            data's groups has an edge.
        edge_bytes_per_second: The speed of an edge's link to the cloud, each way.

    >>> hierfavg(k2=5).constants["k2"]
    5
    """
    check_count("edges", edges, least=1)
    check_count("k2", "none" if k2 is None else k2, least=1)
    is_number = not (edge_bytes_per_second is None or callable(edge_bytes_per_second))
    check_number(
        "edge_bytes_per_second", edge_bytes_per_second if is_number else "none", positive=True
    )

    @lru_cache(1)
    def layout(roster: Roster) -> tuple[np.ndarray, np.ndarray]:
        """Each client's edge, and each edge's share of the examples."""
        trainers, own = roster.trainers, np.zeros(len(roster.sizes), np.int32)
        if edges is not None:
            if edges > len(trainers):
                raise UsageError(f"edges is {edges}, but only {len(trainers)} clients can train.")
            own[trainers] = np.arange(len(trainers)) * edges // len(trainers)
        elif roster.groups is None:
            raise UsageError(
                "hierfavg gives each of the data's groups an edge server, and these clients have "
                "no groups, or several each. Give a group_column that is the same in all of a "
                "client's rows, or a number of edges, as in --hparams=edges=5."
            )
        else:
            own[trainers] = np.unique(roster.groups[trainers], return_inverse=True)[1]
        return own, np.bincount(own, roster.sizes) / roster.sizes.sum()

    def charge(federation: Federation, round: int, star: Charges) -> Charges:
        sent = federation.model_bytes * ((round + 1) % k2 == 0)
        total = sent * len(layout(federation.roster)[1])
        totals = {**star.totals, "edge_bytes_down": total, "edge_bytes_up": total}
        if SECONDS in totals:
            totals[SECONDS] += 2 * sent / edge_bytes_per_second
        return star._replace(totals=totals)

    def cloud(models: Model, context: Context) -> Model:
        shares = jnp.asarray(layout(context.roster)[1], float)
        return jax.tree.map(lambda x: (x.T * shares).T.sum(axis=0).astype(x.dtype), models)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        structure.check_no_rule(_NAME, inner, "each edge takes the mean of its own clients")

        def init_server(model: Model, context: Context) -> Model:
            structure.check_no_server_step(_NAME, context)
            count = len(layout(context.roster)[1])
            return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), model)

        def broadcast(models: Model, client: Client) -> Tree:
            edge = jnp.asarray(layout(client.roster)[0])[client.index]
            return inner.broadcast(
                Server(jax.tree.map(lambda x: x[edge], models), None, {}), client
            )

        def update(
            models: Model, uploads: Uploads, context: Context
        ) -> tuple[Model, Mapping[str, Scalar]]:
            each, (own, shares) = single_uploads(uploads), layout(context.roster)
            is_real = real_rows(uploads)
            edge = jnp.where(is_real, jnp.asarray(own)[each.clients], len(shares))  # or no edge
            totals = jax.ops.segment_sum(each.weights, edge, len(shares))
            terms = jax.vmap(trees.scale)(each.weights, each.messages.model)
            sums = jax.tree.map(lambda rows: jax.ops.segment_sum(rows, edge, len(shares)), terms)
            means = jax.vmap(trees.scale)(1 / jnp.where(totals > 0, totals, 1), sums)
            models = trees.add(models, means)
            return trees.where((context.round + 1) % k2 == 0, cloud(models, context), models), {}

        return replace(
            inner,
            init_server=init_server,
            broadcast=broadcast,
            update=update,
            global_model=cloud,
            charge=charge,
            needs_each=True,
            pads_each=True,
            updates_when_empty=True,  # the cloud's turn comes in any case
        )

    reason = "its edges and its cloud only average whole models"
    part = Part(name=_NAME, forbids=structure.only_local_steps(reason, "server_optimizer"))
    constants = {"k2": k2, "edges": edges, "edge_bytes_per_second": edge_bytes_per_second}
    return structure.structure(part, wrap, constants)
