"""FedNova: normalized averaging."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import numerics, trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import BY_SGD

PROXIMAL = "fedprox.mu"


def fednova() -> Algorithm:
    """Averages updates per unit of local work: w += tau_eff * sum(p_i * delta_i / a_i).

    a_i is the total weight that the client's optimizer put on its K_i gradients, and
    tau_eff = sum(p_i * a_i). Clients that took no step are left out of p.

        plain SGD       a_i = K_i
        momentum m      a_i = (K_i - m * (1 - m^K_i) / (1 - m)) / (1 - m)
        with `fedprox`  a_i = (1 - (1 - lr * mu)^K_i) / (lr * mu), and tau_eff = sum(p_i * K_i)

    Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization", NeurIPS 2020.

    >>> from fedjax_sim import fedprox
    >>> (fednova() + fedprox(mu=0.005)).name
    'fednova+fedprox'
    """

    def normalize(delta: Params, local: Local) -> Params:
        return trees.scale(jnp.where(local.steps > 0, numerics.divide(1.0, _work(local)), 0), delta)

    def finish(trained: Model, delta: Params, local: Local) -> tuple[tuple[jax.Array, Aside], None]:
        tau_i = 1.0 * local.steps if PROXIMAL in local.hparams else _work(local)
        return (tau_i, Aside(1.0 * (local.steps > 0))), None

    def tau_eff(uploads: Uploads, context: Context) -> jax.Array:
        tau, (working,) = uploads.mean
        # Idle clients added zeros to both this mean and that of the deltas.
        return jnp.where(working > 0, numerics.divide(tau, working**2), 0)

    part = Part(
        name="fednova",
        defaults=BY_SGD,
        init_server=_check,
        delta=normalize,
        finish=finish,
        scale=tau_eff,
    )
    return compose(part)


def _work(local: Local) -> jax.Array:
    """a_i."""
    steps, hparams = local.steps, local.hparams
    if local.training.client_momentum:
        m = hparams["client_momentum"]
        return (steps - m * _geometric(1 - m, steps)) / (1 - m)
    if PROXIMAL in hparams:
        return _geometric(hparams["client_lr"] * hparams[PROXIMAL], steps)
    return 1.0 * steps


def _geometric(x: jax.Array, terms: jax.Array) -> jax.Array:
    """(1 - (1 - x)^terms) / x. As written, it would lose all its digits for an x near 1e-7."""
    logarithm = jnp.log1p(-jnp.where(x < 1, x, 0))
    numerator = jnp.where(x < 1, -jnp.expm1(terms * logarithm), 1 - (1 - x) ** terms)
    near_zero = terms - x * terms * (terms - 1) / 2  # has the right slope at x = 0 too
    return jnp.where(x > 0, numerics.divide(numerator, x), near_zero)


def _check(params: Params, context: Context) -> None:
    training = context.training
    if training.client_optimizer != "sgd" or training.client_momentum == 1:
        raise UsageError(
            "fednova's normalization is known only for the client optimizer 'sgd', with a "
            "client_momentum below 1 or none."
        )
    if training.client_momentum and PROXIMAL in context.hparams:
        raise UsageError(
            "fednova's normalization is known for client_momentum or for fedprox's term, and not "
            "for both together."
        )
