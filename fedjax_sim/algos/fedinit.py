"""FedInit: relaxed initialization."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part, equal_weight
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.hparams import finite
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params


def fedinit(*, beta: float | Schedule = 0.1, rule: str = "code") -> Algorithm:
    """Each client starts a step away from its last model: start_i = w + beta * (w - last_i).

    last_i is the model y_i that the client last trained, and at first the initial global model.
    Clients count equally.

    Sun, Shen and Tao, "Understanding How Consistency Works in Federated Learning via Stage-wise
    Relaxed Initialization", NeurIPS 2023.

    Args:
        beta: The length of that step. A negative one goes toward last_i.
        rule: The server adds server_lr times mean(y_i - start_i) for "code", as the authors' code
            does, and times mean(y_i - w) for "paper".

    >>> dict(fedinit(beta=0.05, rule="paper").hparams)
    {'beta': 0.05}
    """
    check_choice("rule", rule, ("code", "paper"))

    def away(local: Local) -> Params:
        return trees.scale(local.hparams["beta"], trees.sub(local.params, local.state))

    part = Part(
        name="fedinit",
        hparams={"beta": beta},
        hparam_checks={"beta": finite},
        init_client=lambda params, context: params,
        start=lambda local: trees.add(local.params, away(local)),
        finish=lambda trained, delta, local: (None, local.shared(trained.params)),
        delta=(lambda delta, local: trees.add(delta, away(local))) if rule == "paper" else None,
        weight=equal_weight,
    )
    return compose(part)
