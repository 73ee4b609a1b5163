"""MimeLite."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import OnServer, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params
from fedjax_sim.core.training import BY_SGD


def mimelite(*, momentum: float | Schedule = 0.9) -> Algorithm:
    """Local steps with the server's momentum s, which stays fixed during a round.

        client:  y -= lr * (g(y) + momentum * s),  and it sends G_i, its whole gradient at w
        server:  s = momentum * s + sum(p_i * G_i)

    Momentum lengthens the steps, so the default `client_lr` is a fifth of the usual.

    Karimireddy et al., "Breaking the Centralized Barrier for Cross-Device Federated Learning",
    NeurIPS 2021.

    Args:
        momentum: That of the base optimizer, SGD. 0 is FedAvg.

    >>> dict(mimelite().hparams)
    {'momentum': 0.9}
    """

    return compose(with_server_momentum("mimelite", momentum))


def with_server_momentum(name: str, momentum: float | Schedule) -> Part:
    """MimeLite's part, which Mime extends."""

    def zeros(params: Params, context: Context) -> Params:
        given = context.training
        if given.client_momentum or given.client_optimizer != "sgd" or context.task.summed_loss:
            raise UsageError(
                f"{name} trains by SGD on a mean loss with its own momentum, which hparams sets. "
                "It takes no client_momentum, client_optimizer or summed loss."
            )
        return trees.zeros_like(params)

    def advance(s: Params, gradients: Uploads, server: OnServer) -> Params:
        return trees.add(trees.scale(server.hparams["momentum"], s), gradients.mean)

    return Part(
        name=name,
        hparams={"momentum": momentum},
        hparam_checks={"momentum": zero_to_one},
        defaults=BY_SGD,
        rate_factor=0.2,
        init_server=zeros,
        broadcast=lambda s: s,
        survey=lambda batch, local: local.shared(batch.gradient(local.received).grads),
        correction=lambda params, local: trees.scale(local.hparams["momentum"], local.down),
        finish=lambda trained, delta, local: (local.survey, None),
        update=advance,
    )
