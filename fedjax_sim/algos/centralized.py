"""Centralized training, as a baseline."""

from typing import NamedTuple

import jax
import optax

from fedjax_sim.algos.compose import combining, descent
from fedjax_sim.algos.compose.optimizers import client_optimizer
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.task import Model


class Learner(NamedTuple):
    model: Model
    optimizer: optax.OptState


def centralized() -> Algorithm:
    """Ordinary SGD, w -= client_lr * g(w), on all clients' training examples shuffled together.

    A round is the run's local epochs or steps, and the optimizer's state carries over between
    rounds. The cohort size and `server_lr` do not apply, and no bytes are counted.
    Clients are evaluated one by one, as in a federated run.

    The "global IID" baseline of Caldas et al., "LEAF: A Benchmark for Federated Settings",
    arXiv:1812.01097.

    >>> centralized().pooled
    True
    """

    def init(model: Model, context: Context) -> Learner:
        combining.check_serverless("centralized", context)
        return Learner(model, client_optimizer(context).init(model.params))

    def resume(previous: None, client: Client) -> descent.Descent:
        return descent.start(client.down.model, client)._replace(optimizer=client.down.optimizer)

    def end(trained: descent.Descent, client: Client) -> Upload:
        metrics = {"train_loss": trained.mean_loss}
        return Upload(Learner(trained.model, trained.optimizer), weight=1.0, metrics=metrics)

    def update(old: Learner, uploads: Uploads, context: Context) -> tuple[Learner, dict]:
        # Weighting has turned an optimizer's step count into a float.
        return jax.tree.map(lambda new, like: new.astype(like.dtype), uploads.sum, old), {}

    return Algorithm(
        name="centralized",
        init_server=init,
        broadcast=lambda learner, client: learner,
        passes=(Pass(begin=resume, step=descent.step),),
        end=end,
        update=update,
        global_model=lambda learner, context: learner.model,
        pooled=True,
    )
