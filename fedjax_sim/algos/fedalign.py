"""FedAlign."""

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.numerics import divide, stop_local_gradient
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward

POWER_ITERATIONS = 10
TINY = 1e-30  # a squared norm up to this is that of a feature map of zeros


def fedalign(*, mu: float | Schedule = 0.45) -> Algorithm:
    """FedAvg with the loss CE + mu * stop_gradient(CE / Lip) * Lip.

    Lip is the batch mean of (K_narrow - stop_gradient(K_full))^2, where K estimates the Lipschitz
    constant of the model's last stage, at a quarter of its width and at full width. The model must
    offer "last_stage": (input, output, narrow input, narrow output), each [rows, height, width,
    channels], with the narrow input detached from the layers before it.

    Mendieta et al., "Local Learning Matters: Rethinking Data Heterogeneity in Federated Learning",
    CVPR 2022.

    Args:
        mu: The term's value, as a share of the cross-entropy.

    >>> sorted(fedalign().needs)
    ['last_stage']
    """

    def loss(forward: Forward, examples: Examples, local: Local) -> jax.Array:
        full_in, full_out, narrow_in, narrow_out = forward.extras["last_stage"]
        target = lipschitz(*stop_local_gradient((full_in, full_out)))
        gaps = (lipschitz(narrow_in, narrow_out) - target) ** 2
        ce, lip = examples.mean(local.task.loss(forward.outputs, examples)), examples.mean(gaps)
        ratio = stop_local_gradient(jnp.where(lip > 0, divide(ce, lip), 0))
        return local.hparams["mu"] * ratio * gaps

    part = Part(
        name="fedalign",
        hparams={"mu": mu},
        hparam_checks={"mu": non_negative},
        needs=frozenset({"last_stage"}),
        loss=loss,
    )
    return compose(part)


@jax.jit  # or else debug mode compiles its loop anew at every step
def lipschitz(before: jax.Array, after: jax.Array) -> jax.Array:
    """For each example, the top singular value of X = before * after^T / positions."""
    _, height, width, _ = after.shape
    down, across = _pooling(before.shape[1], height), _pooling(before.shape[2], width)
    pooled = jnp.einsum("hH,wW,nHWc->nhwc", down, across, before)
    x = jnp.einsum("nhwc,nhwd->ncd", pooled, after) / (height * width)

    def iterate(v: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        v = jnp.einsum("ncd,nd->nc", x, jnp.einsum("ncd,nc->nd", x, v))
        square = jnp.sum(v * v, axis=1)
        return v / _root(square, 1)[:, None], square

    _, squares = jax.lax.scan(iterate, jnp.ones(x.shape[:2], x.dtype), length=POWER_ITERATIONS)
    return _root(_root(squares[-1], 0), 0)


def _root(square: jax.Array, otherwise: float) -> jax.Array:
    """The square root, or `otherwise` next to zero, where its derivatives are not finite."""
    vanishes = square <= TINY
    return jnp.where(vanishes, otherwise, jnp.sqrt(jnp.where(vanishes, 1, square)))


def _pooling(size: int, bins: int) -> np.ndarray:
    """Adaptive average pooling as a matrix [bins, size]. Bins overlap where they do not divide."""
    edges, places = np.arange(bins + 1)[:, None] * size / bins, np.arange(size)
    inside = (np.floor(edges[:-1]) <= places) & (places < np.ceil(edges[1:]))
    return inside / inside.sum(axis=1, keepdims=True)
