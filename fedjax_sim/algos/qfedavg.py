"""q-FedAvg."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part, equal_weight, single_uploads
from fedjax_sim.core import numerics, trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.plan import by_size
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params
from fedjax_sim.core.training import BY_SGD


def qfedavg(*, q: float | Schedule = 1.0) -> Algorithm:
    """Favours the clients that are served worst, by minimizing sum(p_i * F_i^(q + 1)) / (q + 1).

    With F_i the client's mean training loss at w, before training, and G_i = (w - y_i) / lr:

        h_i = q * F_i^(q - 1) * |G_i|^2 + F_i^q / lr
        w -= sum(F_i^q * G_i) / sum(h_i)

    Clients are sampled in proportion to their sizes, and not weighted by them. `+ fedsgd()` makes
    it q-FedSGD.

    Li, Sanjabi, Beirami and Smith, "Fair Resource Allocation in Federated Learning", ICLR 2020.

    Args:
        q: 0 is FedAvg with equal weights, and a large q heeds only the highest loss.

    >>> [one.name for one in qfedavg(q=5.0).passes]
    ['survey', 'train']
    """

    def aggregate(deltas: Uploads, losses: Uploads, context: Context) -> Params:
        q, lr = context.hparams["q"], numerics.one_for_zero(context.hparams["client_lr"])
        delta, loss = single_uploads(deltas).messages, single_uploads(losses).messages
        # F^q over its sum, by logarithms: F^q itself leaves float32's range at moderate q.
        shares = jax.nn.softmax(q * jnp.log(loss))
        h = shares * (q * jax.vmap(trees.dot)(delta, delta) / (lr * loss) + 1)
        mix = shares / h.sum()
        return jax.tree.map(lambda leaf: jnp.tensordot(mix, leaf, 1, precision="highest"), delta)

    part = Part(
        name="qfedavg",
        defaults=BY_SGD,
        hparams={"q": q},
        hparam_checks={"q": non_negative},
        forbids={"scale": "it derives the length of the server's step from the plain updates"},
        survey=lambda batch, local: batch.loss(local.received) + 1e-10,
        finish=lambda trained, delta, local: (local.survey, None),
        weight=equal_weight,
        aggregate=aggregate,
        needs_each=True,
        sampler=by_size,
    )
    return compose(part)
