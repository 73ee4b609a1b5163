"""Measurements of a round that can be added to any variant of federated averaging."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part, single_uploads
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model, Params


def conflicts() -> Algorithm:
    """Logs "conflict_share": the share of pairs of delivered clients with delta_i . delta_j < 0.

    It is NaN in a round with one client. Training, bytes and the clients' FLOPs do not change.

    Zhang, Sun and Chen, "Tackling the Non-IID Issue in Heterogeneous Federated Learning by
    Gradient Harmonization", arXiv:2309.06692.

    >>> from fedjax_sim import fedprox
    >>> (fedprox() + conflicts()).name
    'fedprox+conflicts'
    """
    return compose(Part(name="conflicts", metrics=conflict_share, needs_each=True))


def divergence() -> Algorithm:
    """Logs "divergence": the mean over delivered clients of |y_i - w|^2, with w the new model.

    y_i is the client's trained model, whatever it sends. Training, bytes and the clients' FLOPs do
    not change.

    Sun, Shen and Tao, "Understanding How Consistency Works in Federated Learning via Stage-wise
    Relaxed Initialization", NeurIPS 2023.

    >>> from fedjax_sim import fedinit
    >>> (fedinit() + divergence()).name
    'fedinit+divergence'
    """

    def finish(trained: Model, delta: Params, local: Local) -> tuple[Aside, None]:
        return Aside(trees.sub(local.shared(trained.params), local.params)), None

    def measure(deltas: Uploads, own: Uploads, change: Params, context: Context) -> dict:
        gaps = trees.sub(single_uploads(own).messages.value, change)
        return {"divergence": trees.dot(gaps, gaps) / own.delivered}

    return compose(Part(name="divergence", finish=finish, metrics=measure, needs_each=True))


def conflict_share(deltas: Uploads, own: Uploads, change: Params, context: Context) -> dict:
    """The `metrics` hook of `conflicts`."""
    dots = gram(single_uploads(deltas).messages)
    return {"conflict_share": jnp.sum(dots < 0) / (len(dots) * (len(dots) - 1))}


def gram(stacked: Params) -> jax.Array:
    """The dot products [clients, clients] of whole updates, from leaves [clients, ...]."""
    rows = (leaf.reshape(len(leaf), -1) for leaf in stacked.values())
    # Signs are read off these, and an accelerator's default keeps only three digits.
    return jnp.asarray(sum(jnp.matmul(one, one.T, precision="highest") for one in rows))
