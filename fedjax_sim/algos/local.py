"""Local-only training, as a baseline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose import combining, descent
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Upload
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.settings import check_number
from fedjax_sim.core.task import Examples, Model
from fedjax_sim.core.training import Batches

DECADES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)


class Candidates(NamedTuple):
    """A client's state."""

    runs: descent.Descent  # leaves [rates, ...]: one training run for each learning rate
    best: jax.Array  # the position of the run that it is evaluated with


def local(*, rates: Sequence[float] | float | None = DECADES) -> Algorithm:
    """No federation: each client runs y -= lr * g(y) on its own examples, and sends nothing.

    A client trains one model for each learning rate, from the common initial model, and goes on
    from round to round with the optimizers' states kept. It is evaluated with the one that is most
    accurate on its own validation examples. The least loss decides ties, and tasks that are no
    classification. Without validation examples it takes the rate nearest `client_lr`. All of this
    is charged as FLOPs. There is no global model.

    The "local" baseline of Caldas et al., "LEAF: A Benchmark for Federated Settings",
    arXiv:1812.01097.

    Args:
        rates: The learning rates to choose from, in place of `client_lr`. None is `client_lr`
            alone. Only a choice among several needs a validation split.

    >>> [one.split for one in local(rates=(0.01, 0.1, 1)).passes]
    ['train', 'val']
    """
    grid = () if rates is None else tuple(np.atleast_1d(np.array(rates, object)))
    for rate in grid:
        check_number("Each of rates", rate, positive=True)
    if rates is not None and (not grid or None in grid or any(map(callable, grid))):
        raise UsageError(f"rates must be one or more numbers, not {rates!r}.")

    def current(context: Context) -> jax.Array:
        if not grid:
            return context.hparams["client_lr"][None]
        return jnp.array(grid, float) * context.hparams["lr_factor"]

    def at(rate: jax.Array, context: Context) -> Context:
        return replace(context, hparams={**context.hparams, "client_lr": rate})

    def init_server(model: Model, context: Context) -> Model:
        combining.check_serverless("local", context)
        return model

    def init_client(model: Model, context: Context) -> Candidates:
        runs = jax.vmap(lambda rate: descent.start(model, at(rate, context)))(current(context))
        nearest = jnp.abs(jnp.log(current(context) / context.hparams["client_lr"])).argmin()
        return Candidates(runs, nearest)

    def resume(previous: None, client: Client) -> Candidates:
        runs = client.state.runs
        runs = runs._replace(total_loss=jnp.zeros_like(runs.total_loss), seen=0 * runs.seen)
        return client.state._replace(runs=runs)

    def train(own: Candidates, batch: Batch, client: Client) -> Candidates:
        step = jax.vmap(lambda run, rate: descent.step(run, batch, at(rate, client)))
        return own._replace(runs=step(own.runs, current(client)))

    def choose(own: Candidates, validation: Batch, client: Client) -> Candidates:
        loss, hits = jax.vmap(partial(_score, validation))(own.runs.model)
        # The last key leads. A rate that diverges loses, and does not end the simulation.
        return own._replace(best=jnp.lexsort((loss, -hits, ~jnp.isfinite(loss)))[0])

    def end(own: Candidates, client: Client) -> Upload:
        metrics = {"train_loss": own.runs.mean_loss, "chosen_lr": current(client)}
        return Upload(None, 1.0, own, trees.pick(metrics, own.best))

    passes = [Pass(begin=resume, step=train)]
    if len(grid) > 1:
        passes.append(
            Pass(name="val", split="val", batches=Batches(), begin=lambda own, _: own, step=choose)
        )
    return Algorithm(
        name="local",
        init_server=init_server,
        init_client=init_client,
        broadcast=lambda model, client: None,
        passes=tuple(passes),
        end=end,
        update=lambda model, uploads, context: (model, {}),
        global_model=lambda model, context: Model({}, {}),
        client_model=lambda model, client: trees.pick(client.state.runs.model, client.state.best),
        everyone_by_default=True,
    )


def _score(batch: Batch, model: Model) -> tuple[jax.Array, jax.Array]:
    """The summed loss, and the number of examples that are classified correctly."""
    task = batch.task

    def each(examples: Examples) -> tuple[jax.Array, jax.Array]:
        outputs = task.apply(model, examples, train=False).outputs
        loss = task.loss(outputs, examples)
        if task.kind not in ("multiclass", "binary"):
            return loss, jnp.zeros_like(loss)
        return loss, 1.0 * task.metrics["accuracy"].statistic(outputs, examples)

    return batch.sum(each)
