"""FedJAX with its default jit backend."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.job import Job
from benchmarks.systems.jax_models import logits


def train(job: Job, after_round: Callable[[], None]) -> float:
    jax.tree_map, jax.tree_leaves = jax.tree.map, jax.tree.leaves  # it predates their removal
    import fedjax

    def loss(params: Any, batch: dict[str, jax.Array], key: Any = None) -> jax.Array:
        outputs = logits(job, params, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["y"]).mean()

    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        jax.jit(jax.grad(loss)),
        fedjax.optimizers.sgd(job.lr),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size=job.batch_size, num_epochs=1, seed=0),
    )
    x, y = job.x, job.y.astype("int32")
    state, key = algorithm.init(jax.device_put(job.params)), jax.random.PRNGKey(0)
    for cohort in job.cohorts:
        clients = [
            (
                client,
                fedjax.ClientDataset({"x": x[job.rows(client)], "y": y[job.rows(client)]}),
                key,
            )
            for client in cohort
        ]
        state, _ = algorithm.apply(state, clients)
        jax.block_until_ready(state.params)
        after_round()
    return float(jax.jit(loss)(state.params, {"x": x[job.probe], "y": y[job.probe]}))
