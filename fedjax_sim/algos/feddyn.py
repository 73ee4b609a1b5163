"""FedDyn."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, OnServer, Part, equal_weight
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params


def feddyn(*, alpha: float | Schedule = 0.01) -> Algorithm:
    """Each client's loss has a dynamic penalty, under which the clients' optima come to agree.

        client:  y -= lr * (g(y) + alpha * (y - w + h_i)),  and afterwards h_i += delta_i
        server:  h += sum(delta_i) / N,  w += mean(delta_i) + h

    h and h_i start at zero, and h stays the mean of all N clients' h_i. Clients count equally.

    Acar et al., "Federated Learning Based on Dynamic Regularization", ICLR 2021.

    Args:
        alpha: The penalty's weight. Even with 0 the server adds h, so that is not FedAvg.

    >>> dict(feddyn(alpha=0.1).hparams)
    {'alpha': 0.1}
    """

    def penalty(params: Params, local: Local) -> Params:
        drift = trees.add(trees.sub(params, local.params), local.state)
        return trees.scale(local.hparams["alpha"], drift)

    def next_h(h: Params, messages: Uploads, server: OnServer) -> Params:
        everyone = server.population.num_training_clients
        return trees.add(h, trees.scale(1 / everyone, server.deltas.sum))

    def aggregate(deltas: Uploads, messages: Uploads, server: OnServer) -> Params:
        return trees.add(deltas.mean, next_h(server.state, messages, server))

    part = Part(
        name="feddyn",
        hparams={"alpha": alpha},
        hparam_checks={"alpha": non_negative},
        forbids=dict.fromkeys(("start", "delta"), "its h sums the plain changes from w"),
        init_server=lambda params, context: trees.zeros_like(params),
        init_client=lambda params, context: trees.zeros_like(params),
        correction=penalty,
        finish=lambda trained, delta, local: (None, trees.add(local.state, delta)),
        weight=equal_weight,
        aggregate=aggregate,
        update=next_h,
    )
    return compose(part)
