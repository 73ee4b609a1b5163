"""FedNTD: not-true distillation."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.class_counts import has_one_class_each
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import non_negative, positive
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward, Params


def fedntd(*, beta: float | Schedule = 1.0, tau: float | Schedule = 1.0) -> Algorithm:
    """FedAvg with the loss CE + beta * tau^2 * KL(q_global || q_local).

    q is the softmax at temperature tau over the classes other than an example's own, from the
    logits of the frozen global model and of the model in training. The global model sees the same
    augmented batch in the same mode, so the term is zero at the first step even with dropout.

    Lee et al., "Preservation of the Global Knowledge by Not-True Distillation in Federated
    Learning", NeurIPS 2022.

    Args:
        beta: The weight of the distillation term.
        tau: Its temperature.

    >>> dict(fedntd(tau=3.0).hparams)
    {'beta': 1.0, 'tau': 3.0}
    """

    def check(params: Params, context: Context) -> None:
        task = context.task
        if not has_one_class_each(context):
            raise UsageError(
                "fedntd distils the classes other than an example's own, so it needs one class "
                f"for each example and a logit for each class. This {task.kind} task has not."
            )

    def loss(forward: Forward, examples: Examples, local: Local) -> jax.Array:
        teacher = local.task.apply(local.received, examples, train=True).outputs
        term = distillation(forward.outputs, teacher, examples.y, local.hparams["tau"])
        return local.hparams["beta"] * term

    part = Part(
        name="fedntd",
        hparams={"beta": beta, "tau": tau},
        hparam_checks={"beta": non_negative, "tau": positive},
        init_server=check,
        loss=loss,
    )
    return compose(part)


def distillation(student: jax.Array, teacher: jax.Array, y: jax.Array, tau: jax.Array) -> jax.Array:
    """tau^2 * KL(q_teacher || q_student) for each row of logits [rows, classes]."""

    def log_q(logits: jax.Array) -> jax.Array:
        # The true class is cut out. A logit of -inf in its place would give 0 * inf.
        before = jnp.arange(logits.shape[1] - 1) < y[:, None]
        return jax.nn.log_softmax(jnp.where(before, logits[:, :-1], logits[:, 1:]) / tau)

    target = log_q(teacher)
    return tau**2 * jnp.sum(jnp.exp(target) * (target - log_q(student)), axis=1)
