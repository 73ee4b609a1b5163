"""FedGH: gradient harmonization."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part, single_uploads
from fedjax_sim.algos.diagnostics import conflict_share, gram
from fedjax_sim.core import numerics
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Params


def fedgh() -> Algorithm:
    """FedAvg that projects the conflicts out of the updates before it averages them.

    Each h_i starts as delta_i and meets the other clients' original updates in a random order:

        if h_i . delta_j < 0:  h_i -= (h_i . delta_j / |delta_j|^2) * delta_j

    Then w += server_lr * sum(p_i * h_i). Vectors span the whole model. It logs "conflict_share".

    Zhang, Sun and Chen, "Tackling the Non-IID Issue in Heterogeneous Federated Learning by
    Gradient Harmonization", arXiv:2309.06692.

    >>> fedgh().needs_each
    True
    """

    def aggregate(deltas: Uploads, own: Uploads, context: Context) -> Params:
        each = single_uploads(deltas)
        # Drawn for the sorted cohort, so that it does not matter how the plan lists its clients.
        ranked = jnp.argsort(each.clients)
        everyone = jnp.tile(ranked, (len(ranked), 1))
        drawn = jax.random.permutation(context.key, everyone, axis=1, independent=True)
        orders = drawn.at[ranked].set(drawn)
        mix = (each.weights[:, None] * harmonize(gram(each.messages), orders)).sum(axis=0)
        return jax.tree.map(
            lambda leaf: jnp.tensordot(mix / deltas.weight, leaf, 1, precision="highest"),
            each.messages,
        )

    return compose(Part(name="fedgh", aggregate=aggregate, metrics=conflict_share, needs_each=True))


def harmonize(dots: jax.Array, orders: jax.Array) -> jax.Array:
    """The C with h_i = sum_k C[i, k] * delta_k, so that the loop needs no vector of model size.

    Args:
        dots: [clients, clients], delta_i . delta_j.
        orders: [clients, clients]. Row i is the order in which h_i meets the updates.
    """

    def row(i: jax.Array, order: jax.Array) -> jax.Array:
        def meet(h: jax.Array, j: jax.Array) -> tuple[jax.Array, None]:
            dot = jnp.sum(h * dots[j])
            conflict = (dot < 0) & (j != i) & (dots[j, j] > 0)
            return h.at[j].add(jnp.where(conflict, numerics.divide(-dot, dots[j, j]), 0)), None

        return jax.lax.scan(meet, jax.nn.one_hot(i, len(dots), dtype=dots.dtype), order)[0]

    return jax.vmap(row)(jnp.arange(len(dots)), orders)
