"""MOCHA."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.part import single_uploads
from fedjax_sim.core import jaxprs, numerics, trees
from fedjax_sim.core.algorithm import Algorithm, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import positive
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.task import Examples, Model, Params, Task
from fedjax_sim.core.training import BY_SGD, Batches
from fedjax_sim.core.trees import Scalar

_EIGENVALUE_FLOOR = 1e-7
_MOST_CLIENTS = 10_000  # beyond this, one decomposition of Sigma takes many minutes
_MEASURED_AT_ONCE = 64


class Server(NamedTuple):
    v: Params  # leaves [clients, ...]: v_i = mean_j(a_ij * y_ij * x_ij)
    w: Params  # leaves [clients, ...]: the models, by the Sigma of the round that made them
    sigma: jax.Array  # [clients, clients]: the task covariance for the next round
    safety: jax.Array  # sigma', which makes it safe to add up the clients' steps
    age: jax.Array  # the rounds since Sigma last changed


class Down(NamedTuple):
    w: Params  # w_i
    s: jax.Array  # s_i = sigma' * Sigma_ii / lambda


class Shares(NamedTuple):
    """One client's terms in the two objectives, as the round finds them. They add up."""

    hinge_loss: jax.Array
    dual_mean: jax.Array  # of its dual variables
    penalty: jax.Array  # w_i . v_i / 2


class Carry(NamedTuple):
    u: Params  # the change in v_i so far
    shares: Shares


def mocha(
    *,
    lambda_: float | Schedule = 0.1,
    f: float | tuple[float, float] = 0.5,
    block: int | None = 100,
    dropout: float = 0.0,
) -> Algorithm:
    """A linear SVM for each client, tied to the others by a learned task covariance Sigma:

        minimize  sum_i mean_j max(0, 1 - y_ij * w_i . x_ij) + (lambda / 2) tr(W inv(Sigma) W^T)

    Clients ascend the dual, in which each example has a variable a_ij in [0, 1]. They send the
    change in v_i = mean_j(a_ij * y_ij * x_ij), and the server sets W = V Sigma / lambda. After
    each block of rounds it sets Sigma = sqrt(W^T W), scaled to trace 1.

    The task must be binary, and the model linear in its parameters; a bias is a constant feature.
    The run's learning rates, batch size and epochs do not apply. Each round logs "primal", "dual",
    "duality_gap" and "relative_duality_gap" as they stand at its start, if the cohort is everyone.

    Smith, Chiang, Sanjabi and Talwalkar, "Federated Multi-Task Learning", NeurIPS 2017.

    Args:
        lambda_: The weight of the penalty.
        f: A client with n examples takes floor(f * n) steps, and at least one. A pair (least,
            most) makes stragglers: f is drawn uniformly for each client and round.
        block: The rounds between updates of Sigma. None keeps I / N: independent SVMs.
        dropout: The chance that a client's work in a round is lost.

    >>> dict(mocha(lambda_=0.01, f=(0.1, 1.0), dropout=0.5).hparams)
    {'lambda': 0.01}
    """
    work = tuple(f) if isinstance(f, tuple | list) else (f, f)
    for bound in work:
        check_number("f", bound, positive=True)
    check_number("dropout", dropout, most=1)
    check_count("block", block, least=1)
    if lambda_ is None or any(one is None or callable(one) for one in (*work, dropout)):
        raise UsageError("MOCHA needs numbers for lambda, f and dropout.")
    if len(work) != 2 or work[0] > work[1]:
        raise UsageError(f"f is one number, or the least and the most as in 0.1,1, not {f!r}.")

    def revise_plan(plan: Plan, generator: np.random.Generator) -> Plan:
        count, sizes = len(plan.clients), plan.steps  # one epoch, in batches of one example
        # Rounded first, because 0.29 * 100 is just below 29.
        steps = np.floor(np.round(generator.uniform(*work, size=count) * sizes, 6))
        arrives = generator.random(count) >= dropout
        return Plan(plan.clients, np.maximum(steps, 1).astype(int), plan.delivered & arrives)

    return Algorithm(
        name="mocha",
        defaults=BY_SGD,
        hparams={"lambda": lambda_},
        hparam_checks={"lambda": positive},
        init_server=_init_server,
        init_example=lambda context: 0.0,
        broadcast=_broadcast,
        passes=(
            Pass(
                name="objectives",
                begin=lambda _, client: Shares(*jnp.zeros(3)),
                step=_measure,
                batches=Batches(size=_MEASURED_AT_ONCE),
                per_example=True,
                diagnostic=True,
            ),
            Pass(
                begin=lambda shares, client: Carry(trees.zeros_like(client.down.w), shares),
                step=_ascend,
                batches=Batches(size=1),
                per_example=True,
            ),
        ),
        end=_end,
        update=partial(_update, block=block),
        global_model=_mean_model,
        client_model=_client_model,
        revise_plan=revise_plan,
        needs_each=True,
        everyone_by_default=True,
    )


def task_covariance(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sigma and sigma' for the models w, [clients, d]. It needs float64: W^T W is near singular.

    >>> sigma, safety = task_covariance(np.array([[3.0, 0.0], [0.0, 1.0]]))
    >>> sigma.diagonal().tolist(), float(safety)
    ([0.75, 0.25], 1.0)
    """
    rows = np.asarray(w, np.float64)
    values, vectors = np.linalg.eigh(np.nan_to_num(rows @ rows.T))
    root = (vectors * np.sqrt(np.maximum(values, _EIGENVALUE_FLOOR))) @ vectors.T
    sigma = (root + root.T) / (2 * np.trace(root))
    safety = (np.abs(sigma).sum(axis=1) / sigma.diagonal()).max()
    return sigma.astype(w.dtype), np.asarray(safety, w.dtype)


def _broadcast(server: Server, client: Client) -> Down:
    row = server.sigma[client.index] / client.hparams["lambda"]
    return Down(_combine(row, server.v), server.safety * row[client.index])


def _ascend(carry: Carry, example: Examples, client: Client) -> tuple[Carry, jax.Array]:
    """Maximizes the client's subproblem over one example's dual variable."""
    (w, s), n, (a,), y = client.down, client.size, example.state, 2 * example.y[0] - 1
    x = _features(client.task, w, example)
    margin = y * trees.dot(x, trees.add(w, trees.scale(s, carry.u)))
    # For x = 0 this is 1 / 0, and the clip gives the exact maximum, a = 1.
    new = jnp.clip(a + numerics.divide(n * (1 - margin), s * trees.dot(x, x)), 0, 1)
    return carry._replace(u=trees.add(carry.u, trees.scale((new - a) * y / n, x))), new[None]


def _measure(shares: Shares, examples: Examples, client: Client) -> tuple[Shares, jax.Array]:
    outputs = client.task.apply(Model(client.down.w, {}), examples, train=False).outputs
    a, margin = examples.state, (2 * examples.y - 1) * outputs
    terms = Shares(jnp.maximum(1 - margin, 0), a, a * margin / 2)
    return trees.add(shares, trees.scale(1 / client.size, jax.tree.map(examples.sum, terms))), a


def _end(carry: Carry, client: Client) -> Upload:
    hinge_loss, dual_mean, penalty = carry.shares
    metrics: dict[str, Scalar] = {
        "train_loss": hinge_loss,
        "client_primal": hinge_loss + penalty,
        "client_dual": dual_mean - penalty,
        "_counted": 1.0,  # its sum tells the server whether the cohort was everyone
    }
    return Upload(carry.u, 1.0, metrics=metrics)


def _update(
    server: Server, uploads: Uploads, context: Context, block: int | None
) -> tuple[Server, Mapping[str, Scalar]]:
    each = single_uploads(uploads)
    v = jax.tree.map(lambda rows, u: rows.at[each.clients].add(u), server.v, each.messages)
    # From V every time. The authors' code adds to W, which goes wrong once Sigma has changed.
    w = _combine(server.sigma / context.hparams["lambda"], v)
    new = server._replace(v=v, w=w, age=server.age + 1)

    def relearn() -> Server:
        flat = jnp.hstack([rows.reshape(len(rows), -1) for rows in jax.tree.leaves(w)])
        # The host has no derivatives, so a gradient through rounds takes Sigma as a constant.
        flat = jax.lax.stop_gradient(flat)
        sigma, safety = jax.pure_callback(
            task_covariance, (new.sigma, new.safety), flat, vmap_method="sequential"
        )
        return Server(v, w, sigma, safety, jnp.zeros_like(new.age))

    if block is not None:
        new = jax.lax.cond(new.age >= block, relearn, lambda: new)
    return new, _objectives(uploads, context)


def _objectives(uploads: Uploads, context: Context) -> dict[str, Scalar]:
    """Dropped clients count too. The penalty is the sum of w_i . v_i / 2: nothing is inverted."""
    sums = uploads.measured
    everyone = sums["_counted"] == context.population.num_training_clients
    primal, dual = jnp.where(
        everyone, jnp.array([sums["client_primal"], sums["client_dual"]]), jnp.nan
    )
    gap = primal - dual
    return {
        "primal": primal,
        "dual": dual,
        "duality_gap": gap,
        "relative_duality_gap": gap / primal,
    }


def _init_server(model: Model, context: Context) -> Server:
    task, population = context.task, context.population
    if task.kind != "binary":
        raise UsageError(f"MOCHA's SVMs need the task 'binary', and this one is {task.kind!r}.")
    if model.buffers or not _is_linear(task, model.params, context.sample):
        raise UsageError("MOCHA needs a model that is linear in its parameters, such as logreg.")
    if context.training.augment:
        raise UsageError("MOCHA keeps a variable for each fixed example, so it cannot augment.")
    for name in (
        "client_optimizer",
        "server_optimizer",
        "client_momentum",
        "weight_decay",
        "clip_norm",
    ):
        if (getattr(context.training, name) or "sgd") != "sgd":
            raise UsageError(f"MOCHA takes no gradient steps, so {name} would have no effect.")
    if population.num_clients > _MOST_CLIENTS:
        raise UsageError(
            f"MOCHA holds a matrix of clients by clients, and can have {_MOST_CLIENTS:,} of them, "
            f"not {population.num_clients:,}."
        )
    zeros = jax.tree.map(lambda a: jnp.zeros((population.num_clients, *a.shape)), model.params)
    sigma = jnp.eye(population.num_clients) / population.num_training_clients
    return Server(zeros, zeros, sigma, jnp.ones(()), jnp.zeros((), int))


def _mean_model(server: Server, context: Context) -> Model:
    count = context.population.num_training_clients
    return Model(jax.tree.map(lambda rows: rows.sum(axis=0) / count, server.w), {})


def _client_model(server: Server, client: Client) -> Model:
    own = Model(jax.tree.map(lambda rows: rows[client.index], server.w), {})
    return trees.where(client.size > 0, own, _mean_model(server, client))


def _combine(weights: jax.Array, rows: Params) -> Params:
    # A GPU's default precision would leave W and V too far apart for the gap to close.
    return jax.tree.map(lambda a: jnp.tensordot(weights, a, 1, precision="highest"), rows)


def _features(task: Task, params: Params, example: Examples) -> Params:
    """The x for which the model's output is params . x, laid out like the parameters."""
    return jax.grad(lambda p: task.apply(Model(p, {}), example, train=False).outputs.sum())(params)


def _is_linear(task: Task, params: Params, example: Examples) -> bool:
    """Whether the features can be computed without the parameters."""
    return not jaxprs.reads_arguments(lambda p: _features(task, p, example), params)
