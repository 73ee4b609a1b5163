"""TraMark."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from numpy.typing import ArrayLike

from fedjax_sim.algos.compose import averaging, hooks
from fedjax_sim.algos.compose.composite import Composite, fields_of
from fedjax_sim.algos.compose.part import EXCLUSIVE_HOOKS, single_uploads
from fedjax_sim.algos.stages.stage import Staged
from fedjax_sim.algos.tramark_triggers import as_sets, check_sets, fingerprint, hit_rates
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import non_negative, zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.task import Examples, Model, Params
from fedjax_sim.core.trees import Scalar, Tree

# A part with one of these changes more than local training.
_SERVER_HOOKS = (
    "freeze",
    *("personal", "start", "delta", "aggregate"),
    *("scale", "server_optimizer", "global_params", "client_model", "adaptation", "poll"),
)


class Server(NamedTuple):
    shared: hooks.Server  # inside the region, its model has the mean of the marks
    region: Params  # M: for each parameter, flat positions [m]
    marks: Params  # each client's values there, [clients, m]; in warm-up, the global model's
    marked: jax.Array  # whether warm-up is over


def tramark(
    *,
    triggers: Sequence[ArrayLike],
    verification: Sequence[ArrayLike],
    r0: int,
    k: float = 0.01,
    injection_epochs: int = 5,
    injection_batch_size: int = 32,
    injection_lr: float | Schedule = 1e-4,
    injection_momentum: float | Schedule = 1.0,
) -> Algorithm:
    """FedAvg that hands each client a model with a watermark of its own.

    Rounds before r0 are FedAvg. Then the smallest share k of each of the global model's tensors
    becomes the watermark region M. From there on client i trains its own model theta_i into y_i:

        theta_i = (1 - M) * sum(p_j * y_j) + M * y_i                (masked aggregation)
        theta_i -= lr * M * gradient(loss of class i on triggers[i])   (injection, repeated)

    A model is traced to the j for which it puts most of verification[j] in class j, and the logged
    "verification_rate" is the share of the clients' models that are traced to their owners. Every
    client's model is injected in every round, so one that joins late is marked too.

    Xu, Hu, Kotevska and Zhang, "Traceable Black-Box Watermarks for Federated Learning",
    arXiv:2505.13651.

    Args:
        triggers: For each client, equally many inputs from outside the main task, scaled as the
            model takes them. There can be no more clients than classes.
        verification: For each client, other inputs of the same kind as its triggers.
        r0: The first watermarked round, counted from 1. The paper's is half of all rounds.
        k: The share of each tensor that carries the watermark.
        injection_epochs: Passes over a client's triggers in each round.
        injection_batch_size: Triggers in each step.
        injection_lr: The injection's learning rate.
        injection_momentum: 1 is the authors' code, which never clears its gradients. 0 is the
            plain SGD of their paper, which moves about a tenth as far.

    >>> patterns = np.eye(2)[:, None].repeat(8, axis=1)  # 2 clients, 8 triggers, 2 features
    >>> tramark(triggers=patterns, verification=patterns, r0=25).name
    'tramark'
    """
    for name, value, check in (
        ("r0", r0, partial(check_count, least=1)),
        ("k", k, partial(check_number, most=1)),
        ("injection_epochs", injection_epochs, check_count),
        ("injection_batch_size", injection_batch_size, partial(check_count, least=1)),
    ):
        if value is None:
            raise UsageError(f"{name} must be a number, not None.")
        check(name, value)
    if callable(k):
        raise UsageError("TraMark chooses its region once, so k cannot be a schedule.")
    trigger_sets, held_out = as_sets("triggers", triggers), as_sets("verification", verification)
    if len({len(one) for one in trigger_sets}) > 1:
        raise UsageError("TraMark needs the same number of triggers for every client.")
    inject = partial(_inject, epochs=injection_epochs, batch_size=injection_batch_size)
    checks = {"injection_lr": non_negative, "injection_momentum": zero_to_one}
    constants = {
        "r0": r0,
        "k": k,
        "injection_epochs": injection_epochs,
        "injection_batch_size": injection_batch_size,
        "triggers_fingerprint": fingerprint(trigger_sets),
        "verification_fingerprint": fingerprint(held_out),
    }

    def wrap(base: Algorithm, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        def init_server(model: Model, context: Context) -> Server:
            if context.training.server_optimizer != "sgd":
                raise UsageError("TraMark averages models, so it takes no server_optimizer.")
            check_sets({"triggers": trigger_sets, "verification": held_out}, model, context)
            region = {name: jnp.arange(region_size(a.size, k)) for name, a in model.params.items()}
            return _unmarked(base.init_server(model, context), region, context)

        def update(
            server: Server, uploads: Uploads, context: Context
        ) -> tuple[Server, Mapping[str, Scalar]]:
            averaged, metrics = base.update(server.shared, uploads, context)

            def partition() -> Server:
                region = jax.tree.map(_smallest, server.shared.model.params, server.region)
                return _unmarked(server.shared, region, context)

            def watermark() -> Server:
                _, region, marks, _ = lax.cond(server.marked, lambda: server, partition)
                marks = lax.map(
                    lambda own: inject(averaged.model, region, own, context),
                    (
                        _keep_own(marks, region, uploads),
                        jnp.stack(trigger_sets),
                        jnp.arange(len(trigger_sets)),
                    ),
                )
                mean = jax.tree.map(lambda rows: rows.mean(axis=0), marks)
                shared = averaged._replace(model=_with_mark(averaged.model, region, mean))
                return Server(shared, region, marks, jnp.array(True))

            due = server.marked | (context.round + 1 >= r0)
            warm_up = partial(_unmarked, averaged, server.region, context)
            return lax.cond(due, watermark, warm_up), metrics

        def diagnose(server: Server, context: Context) -> dict[str, Scalar]:
            owners = jnp.arange(len(held_out))
            rates = lax.map(
                lambda i: hit_rates(context.task, _server_for(server, i).model, held_out), owners
            )
            return {
                **base.diagnose(server.shared, context),
                "verification_rate": jnp.mean(rates.argmax(axis=1) == owners),
                "watermark_accuracy": rates.diagonal().mean(),
            }

        def client_model(server: Server, client: Client) -> Model:
            return _server_for(server, client.index).model

        changed: dict[str, Any] = {
            "name": "tramark" + base.name.removeprefix("fedavg"),
            "init_server": init_server,
            "broadcast": lambda server, client: base.broadcast(
                _server_for(server, client.index), client
            ),
            "update": update,
            "global_model": lambda server, context: Model({}, {}),  # nobody holds the mean
            "client_model": client_model,
            "diagnose": diagnose,
            "hparams": {**base.hparams, **hparams},
            "hparam_checks": {**base.hparam_checks, **checks},
            "constants": constants,
            "needs_each": True,
        }
        return Watermarked(**fields_of(base) | changed, base=base, own_hparams=hparams, wrap=wrap)

    hparams = {"injection_lr": injection_lr, "injection_momentum": injection_momentum}
    return wrap(averaging.compose(), hparams)


@dataclass(frozen=True, kw_only=True, eq=False)
class Watermarked(Composite):
    """TraMark around federated averaging. `+` adds a method that changes local training."""

    base: Algorithm
    own_hparams: Mapping[str, float | Schedule]  # the hyperparameters that are not the base's
    wrap: Callable[[Algorithm, Mapping[str, float | Schedule]], Algorithm]

    def rebuild(self, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        base = self.base.with_hparams(
            **{k: v for k, v in hparams.items() if k not in self.own_hparams}
        )
        return self.wrap(base, {k: hparams.get(k, old) for k, old in self.own_hparams.items()})

    def __add__(self, other: Algorithm) -> Algorithm:
        if isinstance(other, Staged):
            return other + self
        if not isinstance(other, averaging.Composed):
            raise UsageError(
                f"tramark cannot be combined with {other.name}, which has a round of its own."
            )
        for hook in _SERVER_HOOKS:
            if any(getattr(part, hook) is not None for part in other.parts):
                what = EXCLUSIVE_HOOKS.get(hook, "the size of the server's step")
                raise UsageError(f"tramark cannot be combined with {other.name}: both set {what}.")
        self.check_addable()
        return self.wrap(self.base + other, self.own_hparams)


def region_size(size: int, k: float) -> int:
    """The entries that are left when the main task has taken floor((1 - k) * size).

    >>> region_size(800, 0.01), region_size(32, 0.01)
    (8, 1)
    """
    return size - math.floor((1 - Fraction(str(k))) * size)  # 1 - k in floats can round down


def _smallest(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.top_k(-jnp.abs(values).ravel(), len(like))[1].astype(like.dtype)


def _inside(params: Params, region: Params) -> Params:
    return jax.tree.map(lambda values, at: values.ravel()[at], params, region)


def _with_mark(model: Model, region: Params, mark: Params) -> Model:
    def place(values: jax.Array, at: jax.Array, own: jax.Array) -> jax.Array:
        return values.ravel().at[at].set(own).reshape(values.shape)

    return Model(jax.tree.map(place, model.params, region, mark), model.buffers)


def _unmarked(shared: hooks.Server, region: Params, context: Context) -> Server:
    """Every client has the global model."""
    repeat = partial(jnp.tile, reps=(context.population.num_clients, 1))
    marks = jax.tree.map(repeat, _inside(shared.model.params, region))
    return Server(shared, region, marks, jnp.array(False))


def _server_for(server: Server, client: jax.Array) -> hooks.Server:
    """The averaging server as one client sees it, with theta_i for its model."""
    mark = jax.tree.map(lambda rows: rows[client], server.marks)
    return server.shared._replace(model=_with_mark(server.shared.model, server.region, mark))


def _keep_own(marks: Params, region: Params, uploads: Uploads) -> Params:
    """Inside the region nothing is averaged: each delivered client keeps its own change."""
    each = single_uploads(uploads)
    changes = jax.vmap(_inside, (0, None))(each.messages.model.params, region)
    return jax.tree.map(lambda rows, change: rows.at[each.clients].add(change), marks, changes)


def _inject(
    model: Model,
    region: Params,
    own: tuple[Params, jax.Array, jax.Array],
    context: Context,
    *,
    epochs: int,
    batch_size: int,
) -> Params:
    """Trains one client's mark to put its triggers in its class. Other entries stay fixed."""
    mark, triggers, client = own
    if not epochs:
        return mark
    key, count = keys.derive(context.key, "injection", client), len(triggers)
    width = min(batch_size, count)
    slots = np.arange(math.ceil(count / width) * width).reshape(-1, width)
    orders = jnp.stack([jax.random.permutation(keys.derive(key, e), count) for e in range(epochs)])
    rows = orders[:, np.minimum(slots, count - 1)].reshape(-1, width)
    real = np.tile(slots < count, (epochs, 1))  # an epoch's last batch may be short
    optimizer = optax.sgd(context.hparams["injection_lr"], context.hparams["injection_momentum"])

    def step(carry: tuple[Params, Tree], batch: Tree) -> tuple[Tree, None]:
        (mark, momentum), (rows, real, key) = carry, batch
        examples = Examples({"x": triggers[rows], "y": jnp.full(width, client)}, key, real)
        gradient = Batch.of(context.task, [examples]).gradient(_with_mark(model, region, mark))
        updates, momentum = optimizer.update(_inside(gradient.grads, region), momentum)
        return (optax.apply_updates(mark, updates), momentum), None

    batches = (rows, real, jax.random.split(keys.derive(key, "examples"), len(rows)))
    (mark, _), _ = lax.scan(step, (mark, optimizer.init(mark)), batches)
    return mark
