"""Per-FedAvg."""

from collections.abc import Callable

import jax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_switch
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import Batches


def per_fedavg(*, a: float | Schedule = 0.01, exact: bool = False) -> Algorithm:
    """Learns a model that is good after one step of rate a on a client's own examples:

        v = g2(y - a * g1(y))
        y -= lr * v,  or if exact  y -= lr * (v - a * H3(y) v)

    g2 is on the step's batch, and g1 and the Hessian H3 on the epoch's next two. A client is scored
    after that one step, on all its training examples.

    Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning with Theoretical Guarantees: A
    Model-Agnostic Meta-Learning Approach", NeurIPS 2020.

    Args:
        a: The rate of the personal step. 0 is FedAvg.
        exact: Whether to include the Hessian's term, which the first-order form leaves out.

    >>> dict(per_fedavg(exact=True).hparams)
    {'a': 0.01}
    """
    check_switch("exact", exact)

    def adapted(model: Model, batch: Batch, local: Local) -> Model:
        step = trees.scale(local.hparams["a"], batch.gradient(model, local.objective).grads)
        return model._replace(params=trees.sub(model.params, step))

    def gradient(gradient_at: Callable[[Model], Gradient], y: Model, local: Local) -> Gradient:
        def slope(params: Params) -> Params:
            return (
                local.batch.following(2).gradient(Model(params, y.buffers), local.objective).grads
            )

        v = gradient_at(adapted(y, local.batch.following(1), local))
        if not exact:
            return v
        _, curvature = jax.jvp(slope, (y.params,), (v.grads,))
        return v._replace(grads=trees.sub(v.grads, trees.scale(local.hparams["a"], curvature)))

    part = Part(
        name="per_fedavg",
        hparams={"a": a},
        hparam_checks={"a": non_negative},
        gradient=gradient,
        adaptation=Adaptation(
            begin=lambda model, local: model,
            step=adapted,
            end=lambda model, local: model,
            batches=Batches(),
        ),
    )
    return compose(part)
