"""IFCA."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.algos.compose.hooks import Payload, Server
from fedjax_sim.algos.compose.part import Part, equal_weight
from fedjax_sim.algos.structures import structure
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.passes import Adaptation, Pass
from fedjax_sim.core.settings import check_whole
from fedjax_sim.core.task import Model
from fedjax_sim.core.training import Batches
from fedjax_sim.core.trees import Scalar, Tree

_NAME = "ifca"


def ifca(*, k: int = 4) -> Algorithm:
    """The server keeps k models. A client trains the one with the least loss on its examples.

    Each model becomes the unweighted mean of its clients' results, or stays if it has none. A
    client is scored with the model that it picks by its training examples. Each round logs
    "cluster_0_size" and so on, since a model that nobody picks never improves.

    The models are drawn independently. A start that is given, and not drawn, is that of them all,
    and clients then break ties at random.

    Ghosh, Chung, Yin and Ramchandran, "An Efficient Framework for Clustered Federated Learning",
    NeurIPS 2020.

    Args:
        k: The number of clusters. 1 is FedAvg with equal weights.

    >>> dict(ifca(k=2).constants)
    {'k': 2}
    """
    check_whole("k", k, least=1, most=256)

    def starts(given: Model, context: Context) -> Model:
        def start(given: jax.Array, first: jax.Array, others: jax.Array) -> jax.Array:
            return jnp.concatenate([given[None], jnp.where((given == first).all(), others, given)])

        others = jax.vmap(context.task.init)(
            jax.random.split(keys.derive(context.key, _NAME), k - 1)
        )
        return jax.tree.map(start, given, context.draw_model(), others)

    def blank(previous: Tree, client: Client) -> jax.Array:
        return jnp.zeros(k)

    def measure(losses: jax.Array, batch: Batch, client: Client) -> jax.Array:
        return lax.map(batch.loss, client.down.model).astype(losses.dtype)

    def least(losses: jax.Array, client: Client) -> jax.Array:
        ties = jax.random.uniform(keys.derive(client.key, _NAME), (k,))
        return jnp.lexsort((ties, losses))[0].astype(jnp.int32)

    def in_cluster(cluster: jax.Array, client: Client) -> Client:
        return replace(client, down=trees.pick(client.down, cluster))

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        structure.check_no_rule(_NAME, inner, "each model takes the mean of its own clients")
        if inner.broadcast is not method.broadcast:
            raise UsageError(f"{inner.name} is refused: in ifca, clients compare exact models.")

        def within(position: int, one: Pass) -> Pass:
            def begin(before: Tree, client: Client) -> tuple[jax.Array, Tree]:
                cluster, carry = before if position else (least(before, client), None)
                return cluster, one.begin(carry, in_cluster(cluster, client))

            def step(own: Tree, batch: Batch, client: Client) -> tuple[jax.Array, Tree]:
                return own[0], one.step(own[1], batch, in_cluster(own[0], client))

            return replace(one, begin=begin, step=step)

        def end(own: Tree, client: Client) -> Upload:
            cluster, carry = own
            upload = inner.end(carry, in_cluster(cluster, client))
            metrics = {**upload.metrics, "cluster": cluster}
            return upload._replace(message=(upload.message, cluster), metrics=metrics)

        def receive(message: Tree, client: Client) -> tuple[Tree, jax.Array]:
            payload, members = inner.receive(message[0], client), jnp.arange(k) == message[1]
            nothing = trees.zeros_like(payload)
            return jax.vmap(lambda own: trees.where(own, payload, nothing))(members), 1.0 * members

        def update(
            servers: Server, uploads: Uploads, context: Context
        ) -> tuple[Server, Mapping[str, Scalar]]:
            def one(server: Server, total: Payload, size: jax.Array) -> Server:
                own = uploads._replace(sum=total, weight=jnp.maximum(size, 1))
                return trees.where(size > 0, inner.update(server, own, context)[0], server)

            sizes = {f"cluster_{j}_size": n.astype(int) for j, n in enumerate(uploads.sum[1])}
            return jax.vmap(one)(servers, *uploads.sum), sizes

        choose = Pass(name="choose", begin=blank, step=measure, batches=Batches())
        return replace(
            inner,
            init_server=lambda model, context: jax.vmap(inner.init_server, (0, None))(
                starts(model, context), context
            ),
            broadcast=lambda servers, client: jax.vmap(inner.broadcast, (0, None))(servers, client),
            passes=(choose, *(within(*one) for one in enumerate(inner.passes))),
            end=end,
            receive=receive,
            update=update,
            global_model=lambda servers, context: Model({}, {}),
            client_model=lambda servers, client: trees.pick(servers.model, 0),
            adaptation=Adaptation(
                begin=blank,
                step=measure,
                end=lambda losses, client: trees.pick(client.down.model, least(losses, client)),
                batches=Batches(),
            ),
        )

    forbids = structure.only_local_steps("it only averages whole models within each cluster")
    return structure.structure(
        Part(name=_NAME, weight=equal_weight, forbids=forbids), wrap, {"k": k}
    )
