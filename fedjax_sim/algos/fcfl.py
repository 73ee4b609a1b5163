"""FCFL."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_sim.algos.compose.part import single_uploads
from fedjax_sim.algos.fcfl_directions import min_max_weight, pareto_weights, smooth_max_weights
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_switch, check_whole
from fedjax_sim.core.task import Examples, Model, Params
from fedjax_sim.core.training import BY_SGD, Batches
from fedjax_sim.core.trees import Scalar, Tree

_SHARPNESS = 10  # of the sigmoid that stands in for a prediction
_WEIGHT_DECAY = 1e-4
_FIRST_TEMPERATURE, _COOLING, _COLD = 0.5, 0.01, 1e-4


class Server(NamedTuple):
    params: Params
    temperatures: jax.Array  # t_l and t_g, of the smooth maxima over losses and disparities
    kept: Params  # the latest parameters that were found within every budget
    kept_round: jax.Array  # the rounds completed by then; -1 while there are none


class Report(NamedTuple):
    """A client's message."""

    values: jax.Array  # [2]: L_i and D_i
    gradients: jax.Array  # [2, parameters]: theirs


def fcfl(
    *,
    eps: float | Sequence[float] | Schedule | None = 0.05,
    disparity: str = "dp",
    stage1_rounds: int = 800,
    keep_feasible: bool = True,
) -> Algorithm:
    """Minimizes the worst client's loss, within a budget for each client's group disparity:

        minimize  max_i L_i(w)   subject to  D_i(w) <= eps_i

    D_i is the absolute difference between the two groups of the field "sensitive" in the mean of
    sigmoid(10 * logit). In every round every client sends L_i, D_i and their gradients on all its
    data, and the server steps along a direction d from a linear program:

        w -= client_lr * server_lr * (d + weight_decay * w)

    Stage 1 lowers the worst loss while all budgets hold, and else the worst excess. Stage 2 lowers
    the mean loss without raising, to first order, any loss or an excess. The weight decay is 1e-4
    unless the run sets one. The run's batch size and epochs do not apply.

    Cui, Pan, Liang, Zhang and Wang, "Addressing Algorithmic Disparity and Performance
    Inconsistency in Federated Learning", NeurIPS 2021.

    Args:
        eps: The budget, or one for each client in the data's order. None sets no budget.
        disparity: "dp" for demographic parity, over all examples, or "eo" for equal opportunity,
            over those with label 1.
        stage1_rounds: The rounds of stage 1. The rest of the run is stage 2.
        keep_feasible: Training hovers around a budget that binds, and may end just beyond it. This
            evaluates and saves the latest model that met all budgets, and logs "feasible" as 0
            while there is none. False gives the last model, as the authors' code does.

    >>> fcfl(eps=(0.08, 0.04), disparity="eo").full_participation
    True
    """
    check_choice("disparity", disparity, ("dp", "eo"))
    check_whole("stage1_rounds", stage1_rounds)
    check_switch("keep_feasible", keep_feasible)
    own = list(eps) if isinstance(eps, tuple | list | np.ndarray) else None
    for budget in own or ():
        zero_to_one("eps", budget)
    if any(budget is None or callable(budget) for budget in own or ()):
        raise UsageError("Budgets for each client must be numbers. A budget of 1 never binds.")

    keeps = keep_feasible and eps is not None

    def init_server(model: Model, context: Context) -> Server:
        _check_settings(model, context)
        if own is not None and len(own) != (clients := context.population.num_clients):
            raise UsageError(f"eps has {len(own)} budgets for {clients} clients.")
        return Server(model.params, jnp.full(2, _FIRST_TEMPERATURE), model.params, jnp.array(-1))

    def update(
        server: Server, uploads: Uploads, context: Context
    ) -> tuple[Server, Mapping[str, Scalar]]:
        each, hparams = single_uploads(uploads), context.hparams
        losses, disparities = each.messages.values.T
        loss_grads, disparity_grads = each.messages.gradients.swapaxes(0, 1)
        budgets = hparams.get("eps", 1) if own is None else jnp.array(own, float)[each.clients]
        excess, (t_l, t_g) = disparities - budgets, server.temperatures
        feasible = excess.max() <= 0
        gl = _dot(smooth_max_weights(losses, t_l), loss_grads)
        gg = _dot(smooth_max_weights(excess, t_g), disparity_grads) * (eps is not None)

        def min_max() -> tuple[jax.Array, jax.Array]:
            both, t = jnp.stack([gl, gg]), server.temperatures
            a = min_max_weight(_dot(both, both.T), feasible)
            settled = (t > _COLD) & (0.1 * jnp.linalg.norm(both, axis=1) <= t)
            return a * gl + (1 - a) * gg, jnp.where(settled, _COOLING * t, t)

        def pareto() -> tuple[jax.Array, jax.Array]:
            vectors = jnp.vstack([loss_grads, jnp.where(excess.max() < 0, 0, gg)])
            # The host has no derivatives, so a gradient through rounds takes alpha as a constant.
            constant = jax.lax.stop_gradient(vectors)
            alpha = jax.pure_callback(
                pareto_weights, constant[:, 0], constant, vmap_method="sequential"
            )
            return _dot(alpha, vectors), server.temperatures

        first = context.round < stage1_rounds
        d, temperatures = jax.lax.cond(first, min_max, pareto)
        w, unravel = ravel_pytree(server.params)
        rate, decay = hparams["client_lr"] * hparams["server_lr"], hparams.get("weight_decay")
        w -= rate * (d + (_WEIGHT_DECAY if decay is None else decay) * w)
        kept, kept_round = trees.where(
            feasible, (server.params, context.round), (server.kept, server.kept_round)
        )
        metrics = {
            "stage": jnp.where(first, 1, 2),
            "max_train_loss": losses.max(),
            "max_soft_disparity": disparities.max(),
            "max_budget_excess": excess.max(),
            "last_feasible_round": jnp.where(kept_round < 0, jnp.nan, kept_round),
        }
        return Server(unravel(w), temperatures, kept, kept_round), metrics

    def global_model(server: Server, context: Context) -> Model:
        use_kept = keeps and server.kept_round >= 0
        return Model(trees.where(use_kept, server.kept, server.params), {})

    def diagnose(server: Server, context: Context) -> dict[str, Scalar]:
        return {"feasible": jnp.where(server.kept_round >= 0, 1, 0)} if keeps else {}

    def blank(previous: None, client: Client) -> tuple[Report, jax.Array]:
        gradients = jnp.zeros((2, trees.size(client.down)))
        return Report(jnp.zeros(2), gradients), jnp.zeros(())

    def end(carry: tuple[Report, jax.Array], client: Client) -> Upload:
        report, hard = carry
        loss, soft = report.values
        metrics = {"train_loss": loss, "soft_disparity": soft, "hard_disparity": hard}
        return Upload(report, 1.0, metrics=metrics)

    return Algorithm(
        name="fcfl",
        defaults=BY_SGD,
        hparams={} if eps is None or own is not None else {"eps": eps},  # type: ignore[dict-item]
        hparam_checks={"eps": zero_to_one},
        check_client=partial(_check_groups, disparity),
        init_server=init_server,
        broadcast=lambda server, client: server.params,
        passes=(Pass(begin=blank, step=partial(_report, disparity), batches=Batches()),),
        end=end,
        update=update,
        global_model=global_model,
        diagnose=diagnose,
        needs_each=True,
        full_participation=True,
    )


def _report(disparity: str, carry: Tree, batch: Batch, client: Client) -> tuple[Report, jax.Array]:
    """L_i and D_i with their gradients, and the signed disparity of the hard predictions."""
    task = client.task
    counts = batch.sum(lambda examples: _groups(disparity, examples.fields))

    def shares(params: Params, examples: Examples) -> tuple[jax.Array, jax.Array]:
        logit = task.apply(Model(params, {}), examples, train=False).outputs
        members = _groups(disparity, examples.fields) / counts
        contrast = members[:, 1] - members[:, 0]
        loss = task.loss(logit, examples) / batch.size
        soft, hard = contrast * jax.nn.sigmoid(_SHARPNESS * logit), contrast * (logit >= 0)
        sums = examples.sum(jnp.stack([loss, soft, hard], axis=1))
        return sums[:2], sums

    differentiate = partial(jax.jacrev(shares, has_aux=True), client.down)
    grads, (loss, soft, hard) = batch.total(differentiate)
    flat = jnp.hstack([rows.reshape(2, -1) for rows in jax.tree.leaves(grads)])
    signs = jnp.array([1, jnp.sign(soft)])
    return Report(signs * jnp.array([loss, soft]), signs[:, None] * flat), hard


def _groups(disparity: str, fields: Mapping[str, Tree]) -> Tree:
    """Whether each example counts in group 0 and in group 1, [rows, 2]."""
    members = fields["sensitive"][:, None] == np.arange(2)
    return members & (fields["y"] == 1)[:, None] if disparity == "eo" else members


def _check_groups(disparity: str, client: str, fields: Mapping[str, np.ndarray]) -> None:
    if fields["sensitive"].ndim != 1 or not np.isin(fields["sensitive"], (0, 1)).all():
        raise UsageError(
            f"FCFL compares two groups, 0 and 1, and client {client!r} has other sensitive values."
        )
    if not (counts := _groups(disparity, fields).sum(axis=0)).all():
        which = "training example with label 1" if disparity == "eo" else "training example"
        raise UsageError(
            f"Client {client!r} has no {which} in the sensitive group {counts.argmin()}, so FCFL "
            "cannot compute its disparity."
        )


def _check_settings(model: Model, context: Context) -> None:
    if context.task.kind != "binary":
        raise UsageError(f"FCFL needs the task 'binary', and this one is {context.task.kind!r}.")
    if "sensitive" not in context.sample.fields:
        raise UsageError("FCFL needs a sensitive attribute. Name it with --sensitive_column.")
    if model.buffers:
        raise UsageError("FCFL's clients send only gradients, so BatchNorm could never adapt.")
    plain = {"client_optimizer": "sgd", "server_optimizer": "sgd"}
    for name in (*plain, "client_momentum", "clip_norm"):
        if (getattr(context.training, name) or None) != plain.get(name):
            raise UsageError(f"FCFL steps exactly along its own direction, so it takes no {name}.")


# The directions are orthogonal to some gradients, which a GPU's default precision would spoil.
_dot = partial(jnp.dot, precision="highest")
