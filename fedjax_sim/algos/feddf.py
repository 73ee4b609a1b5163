"""FedDF."""

from functools import partial

import jax
import optax
from jax import lax

from fedjax_sim.algos.compose import optimizers
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import OnServer, Part, single_uploads
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Uploads
from fedjax_sim.core.context import PUBLIC, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_whole
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.trees import Tree

_PROBABILITIES = {
    "multiclass": jax.nn.softmax,
    "binary": jax.nn.sigmoid,
    "multilabel": jax.nn.sigmoid,
}


def feddf(
    *, distill_steps: int = 100, distill_lr: float | Schedule = 0.001, distill_batch_size: int = 128
) -> Algorithm:
    """After FedAvg's mean, the server trains w on its public examples, without their labels:

        minimize  KL(softmax(the mean of the clients' logits) || softmax(the logits of w))

    It takes Adam steps whose rate falls to zero along a cosine. `with_public` gives it the data.

    Lin, Kong, Stich and Jaggi, "Ensemble Distillation for Robust Model Fusion in Federated
    Learning", NeurIPS 2020.

    Args:
        distill_steps: The server's steps in each round. 0 is FedAvg.
        distill_lr: Their first rate.
        distill_batch_size: The examples of a step, which are drawn with replacement.

    >>> sorted(feddf().needs)
    ['public']
    """
    check_whole("distill_steps", distill_steps, most=10**5)
    check_whole("distill_batch_size", distill_batch_size, least=1, most=2**14)

    def check(params: Params, context: Context) -> None:
        if context.task.kind not in _PROBABILITIES:
            raise UsageError(f"feddf distils classes, and this task is {context.task.kind}.")

    def distilled(deltas: Uploads, statistics: Uploads, server: OnServer) -> Params:
        task, probabilities = server.task, _PROBABILITIES[server.task.kind]
        teachers = single_uploads(deltas).messages, single_uploads(statistics).messages.value
        rates = optax.cosine_decay_schedule(server.hparams["distill_lr"], max(distill_steps, 1))
        adam = optimizers.named("adam", rates)

        def step(carry: Tree, key: jax.Array) -> tuple[Tree, None]:
            (delta, moments), examples = carry, server.public(key, distill_batch_size)

            def logits(delta: Params, buffers: Params) -> jax.Array:
                model = Model(trees.add(server.params, delta), buffers)
                return task.apply(model, examples, train=False).outputs

            ensemble = lax.map(lambda one: logits(*one), teachers).mean(axis=0)
            own, backward = jax.vjp(partial(logits, buffers=statistics.mean.value), delta)
            (grads,) = backward((probabilities(own) - probabilities(ensemble)) / distill_batch_size)
            updates, moments = adam.update(grads, moments)
            return (trees.add(delta, updates), moments), None

        start = deltas.mean, adam.init(deltas.mean)
        return lax.scan(step, start, jax.random.split(server.key, distill_steps))[0][0]

    whole = "its server rebuilds each client's whole model"
    part = Part(
        name="feddf",
        hparams={"distill_lr": distill_lr},
        hparam_checks={"distill_lr": non_negative},
        needs=frozenset({PUBLIC}),
        needs_each=True,
        forbids=dict.fromkeys(("personal", "freeze", "start", "delta"), whole),
        init_server=check,
        # The change of the running statistics travels in any case.
        finish=lambda trained, delta, local: (Aside(trained.buffers), None),
        aggregate=distilled,
    )
    return compose(part)
