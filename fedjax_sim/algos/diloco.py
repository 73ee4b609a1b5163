"""DiLoCo."""

import optax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.optimizers import client_optimizer
from fedjax_sim.algos.compose.part import Part, equal_weight
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.schedules import Schedule


def diloco(*, momentum: float | Schedule = 0.9) -> Algorithm:
    """AdamW on the clients, and Nesterov's momentum on the server. With D = -mean(delta_i):

        u = momentum * u + D
        w -= server_lr * (D + momentum * u)

    Clients count equally. Each keeps its optimizer's state from one of its rounds to the next, and
    never sends it. `client_optimizer` defaults to "adamw" and `server_lr` to 0.7. The paper takes
    500 `local_steps`.

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models",
    arXiv:2311.08105.

    Args:
        momentum: The share of u that is kept in each round.

    >>> dict(diloco().defaults)
    {'client_optimizer': 'adamw', 'server_lr': 0.7}
    """

    def outer(context: Context) -> optax.GradientTransformation:
        return optax.sgd(context.hparams["server_lr"], context.hparams["momentum"], nesterov=True)

    part = Part(
        name="diloco",
        hparams={"momentum": momentum},
        hparam_checks={"momentum": zero_to_one},
        defaults={"client_optimizer": "adamw", "server_lr": 0.7},
        forbids={"personal": "its clients keep an optimizer's state for the shared arrays only"},
        init_client=lambda params, context: client_optimizer(context).init(params),
        optimizer_state=lambda local: local.state,
        finish=lambda trained, delta, local: (None, local.optimizer),
        weight=equal_weight,
        server_optimizer=outer,
    )
    return compose(part)
