"""FedJAX with its default jit backend."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.job import BATCH_SIZE, Job


def train(job: Job, after_round: Callable[[], None]) -> float:
    jax.tree_map, jax.tree_leaves = jax.tree.map, jax.tree.leaves  # it predates their removal
    import fedjax

    def loss(layers: Any, batch: dict[str, jax.Array], key: Any = None) -> jax.Array:
        x = batch["x"]
        for position, (kernel, bias) in enumerate(layers):
            if kernel.ndim == 4:
                edges, layout = [(job.padding, job.padding)] * 2, ("NHWC", "HWIO", "NHWC")
                x = jax.lax.conv_general_dilated(x, kernel, (1, 1), edges, None, None, layout)
            else:
                x = x.reshape(len(x), -1) @ kernel
            x += bias
            if job.pooled[position]:
                window = (1, 2, 2, 1)
                x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
            x = jax.nn.relu(x) if position < len(layers) - 1 else x
        return optax.softmax_cross_entropy_with_integer_labels(x, batch["y"]).mean()

    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        jax.jit(jax.grad(loss)),
        fedjax.optimizers.sgd(job.lr),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size=BATCH_SIZE, num_epochs=1),
    )
    x, y = job.x, job.y.astype("int32")
    state, key = algorithm.init(jax.device_put(job.layers)), jax.random.PRNGKey(0)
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
    return float(loss(state.params, {"x": x[job.probe], "y": y[job.probe]}))
