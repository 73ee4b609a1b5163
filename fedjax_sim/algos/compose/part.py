"""A Part: the hooks in which one method differs from federated averaging."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_sim.core.algorithm import Each, Uploads
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hooks import check_hooks
from fedjax_sim.core.hparams import Check
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.plan import Sampler
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward, Model, Params
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Scalar, Tree


@dataclass(frozen=True, kw_only=True)
class Local(Client):
    """What a part knows on a client. `down` and `state` are the part's own."""

    received: Model  # the global model, completed by the client's personal arrays
    params: Params  # w: the shared parameters of `received`
    survey: Tree = None  # what the part's own `survey` found
    model: Any = None  # y, a whole Model, before the present step; set in the hooks of a step
    carry: Tree = None  # what its own `begin` and `step` left; set in `gradient` and after training
    objective: Any = None  # the loss with all parts' terms, for `batch.gradient`; set in a step
    batch: Any = None  # the step's Batch; set in `gradient`
    review: Tree = None  # what its own `review` found; set in the hooks after training
    optimizer: Tree = None  # the client optimizer's last state; set in those hooks too

    def shared(self, params: Params) -> Params:
        """Those of a whole model's parameters that are not personal."""
        return {name: params[name] for name in self.params}


@dataclass(frozen=True, kw_only=True)
class OnServer(Context):
    """The context of a part's hooks in the server's update."""

    params: Params  # w: the shared parameters before this round
    state: Tree  # the part's own, before this round
    deltas: Uploads  # the clients' changes to the shared parameters
    change: Any = None  # what the server adds to those; set in `update` and `metrics`


@dataclass(frozen=True, kw_only=True)
class Part:
    """The hooks in which a method differs from FedAvg. Any left at None stays as in FedAvg.

    Parts combine in any order. Their `loss` and `correction` terms add up, their `scale` factors
    multiply, and each has its own state, messages, hyperparameters and key. Two parts that set the
    same hook among `EXCLUSIVE_HOOKS` are refused. Parameters given to a hook are the shared ones,
    unless it is given a whole Model. In a round on the server, the context is an `OnServer`.

    Attributes:
        name: For messages and logs.
        hparams: Numbers or schedules, which hooks read from `local.hparams`. Another part's are
            there too, under names such as "fedprox.mu".
        hparam_checks: For any of `hparams`, (name, value) -> None, which raises UsageError to
            refuse the value.
        defaults: Values for fields of `Training`, which apply where the user leaves them at None.
        rate_factor: A factor on the default `client_lr` of SGD, as in `Algorithm`.
        needs, full_participation, unsent_bytes: As in `Algorithm`.
        forbids: The hooks that other parts must leave alone, each with the reason.
        init_server: (params, context) -> the part's server state. It may raise UsageError.
        init_client: (params, context) -> the part's state on a new client.
        broadcast: (its server state) -> what it sends beside the model.
        personal: The arrays that never leave the client: a regular expression for their names, or
            a function from a Model to those names.
        personal_batches: With these, as in `batches`, the personal parameters first train alone.
            The shared ones then train alone.
        freeze: (params, context) -> arrays that the server holds and clients treat as frozen: some
            of the parameters, or of the task's frozen weights. Clients could draw them as the
            server did, so they cost no bytes unless there is a `refreeze`.
        refreeze: (those arrays, uploads of deltas, context) -> their values for the next round.
        batches: A batch plan that replaces the run's, or a function from its Training to one.
        survey: (batch, local) -> `local.survey`, from all the client's data before training.
        poll: (its server state, uploads of its surveys, context) -> the state that it broadcasts
            from in this round. Its `finish` must send the survey, so that it is charged.
        start: (local) -> the parameters that training starts from.
        optimizer_state: (local) -> the state that the client optimizer starts with.
        outputs: (the model's outputs, local) -> those that the task's loss takes in training.
        loss: (forward, examples, local) -> a term added to each example's loss, [rows].
        gradient: (gradient_at, model, local) -> the Gradient of a step, where `gradient_at`
            maps a Model to its Gradient on this step's batch.
        correction: (params, local) -> a term added to each step's gradient.
        begin: (local) -> the carry of its own `step`.
        step: (its carry, batch, local) -> its carry: work of its own on each training batch,
            before that batch's gradient is taken.
        review: (trained model, batch, local) -> `local.review`, from all the client's data.
        finish: (trained model, delta, local) -> (what it sends beside the delta, its new state).
        delta: (delta, local) -> what is sent in place of delta, the trained minus the start.
        weight: (local) -> the client's weight. By default its number of examples.
        aggregate: (uploads of deltas, uploads of its own messages, context) -> the server's
            delta. By default the weighted mean.
        scale: (uploads of its own messages, context) -> a factor on the server's delta.
        needs_each: Its server hooks read `uploads.each`.
        server_optimizer: (context) -> the optax optimizer that is given minus that delta.
        update: (its server state, uploads of its own messages, context) -> its server state.
        metrics: (uploads of deltas, uploads of its own messages, the change that the server made
            to the parameters, context) -> scalars by name, which are logged for the round.
        global_params: (params, its server state) -> those that are scored and saved instead.
        client_model: (global model, its state on a client) -> what that client is evaluated with.
        adaptation: Changes that model before it is scored. Its hooks are given a `local`, and its
            `skips` the part's state.
        sampler: How cohorts are drawn.
    """

    name: str
    hparams: Mapping[str, float | Schedule] = field(default_factory=dict)
    hparam_checks: Mapping[str, Check] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rate_factor: float = 1.0
    needs: frozenset[str] = frozenset()
    full_participation: bool = False
    unsent_bytes: Callable[[Context], np.ndarray] | None = None
    forbids: Mapping[str, str] = field(default_factory=dict)
    init_server: Callable[[Params, Context], Tree] | None = None
    init_client: Callable[[Params, Context], Tree] | None = None
    broadcast: Callable[[Tree], Tree] | None = None
    personal: str | Callable[[Model], Collection[str]] | None = None
    personal_batches: Batches | Callable[[Training], Batches] | None = None
    freeze: Callable[[Params, Context], Params] | None = None
    refreeze: Callable[[Params, Uploads, Context], Params] | None = None
    batches: Batches | Callable[[Training], Batches] | None = None
    survey: Callable[[Batch, Local], Tree] | None = None
    poll: Callable[[Tree, Uploads, Context], Tree] | None = None
    start: Callable[[Local], Params] | None = None
    optimizer_state: Callable[[Local], optax.OptState] | None = None
    outputs: Callable[[jax.Array, Local], jax.Array] | None = None
    loss: Callable[[Forward, Examples, Local], jax.Array] | None = None
    gradient: Callable[[Callable[[Model], Gradient], Model, Local], Gradient] | None = None
    correction: Callable[[Params, Local], Params] | None = None
    begin: Callable[[Local], Tree] | None = None
    step: Callable[[Tree, Batch, Local], Tree] | None = None
    review: Callable[[Model, Batch, Local], Tree] | None = None
    finish: Callable[[Model, Params, Local], tuple[Tree, Tree]] | None = None
    delta: Callable[[Params, Local], Params] | None = None
    weight: Callable[[Local], Scalar] | None = None
    aggregate: Callable[[Uploads, Uploads, OnServer], Params] | None = None
    scale: Callable[[Uploads, OnServer], Scalar] | None = None
    needs_each: bool = False
    server_optimizer: Callable[[Context], optax.GradientTransformation] | None = None
    update: Callable[[Tree, Uploads, OnServer], Tree] | None = None
    metrics: Callable[[Uploads, Uploads, Params, OnServer], Mapping[str, Scalar]] | None = None
    global_params: Callable[[Params, Tree], Params] | None = None
    client_model: Callable[[Model, Tree], Model] | None = None
    adaptation: Adaptation | None = None
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        check_hooks(self.name, self, _ARGUMENTS)
        for hook, needed in _DEPENDENT.items():
            if getattr(self, hook) and not getattr(self, needed):
                raise UsageError(f"{self.name} has a {hook}, and no {needed} that gives it arrays.")


_DEPENDENT = {"refreeze": "freeze", "personal_batches": "personal", "poll": "survey"}
_ARGUMENTS = {
    "unsent_bytes": "context",
    "poll": "state, surveys, context",
    "review": "trained, batch, local",
    "init_server": "params, context",
    "init_client": "params, context",
    "broadcast": "state",
    "survey": "batch, local",
    "freeze": "params, context",
    "refreeze": "frozen, deltas, context",
    "start": "local",
    "optimizer_state": "local",
    "outputs": "outputs, local",
    "global_params": "params, state",
    "loss": "forward, examples, local",
    "gradient": "gradient_at, model, local",
    "correction": "params, local",
    "begin": "local",
    "step": "carry, batch, local",
    "finish": "trained, delta, local",
    "delta": "delta, local",
    "weight": "local",
    "aggregate": "deltas, messages, context",
    "scale": "messages, context",
    "server_optimizer": "context",
    "update": "state, messages, context",
    "metrics": "deltas, messages, change, context",
    "client_model": "model, state",
}

EXCLUSIVE_HOOKS = {
    "personal": "which parameters stay on the client",
    "freeze": "which arrays the server holds frozen",
    "optimizer_state": "the client optimizer's state",
    "batches": "the batch plan",
    "start": "where training starts",
    "outputs": "how the model's outputs are changed",
    "global_params": "the global model that is scored",
    "gradient": "how a step's gradient is taken",
    "delta": "what a client sends",
    "weight": "the clients' weights",
    "aggregate": "how updates are aggregated",
    "server_optimizer": "the server's optimizer",
    "client_model": "the model that a client is evaluated with",
    "adaptation": "how a client adapts before it is scored",
    "poll": "an exchange before the round's own",
    "unsent_bytes": "which bytes are not sent",
    "sampler": "how cohorts are drawn",
}


def equal_weight(local: Local) -> float:
    """The `weight` of a method that averages clients regardless of their size."""
    return 1.0


def real_rows(uploads: Uploads) -> jax.Array:
    """Which of the single uploads are no padding, for an algorithm that `pads_each`."""
    return jnp.arange(len(single_uploads(uploads).clients)) < uploads.delivered


def single_uploads(uploads: Uploads) -> Each:
    """The delivered uploads one by one, for a part that `needs_each`."""
    if uploads.each is None:
        raise UsageError("A part that reads single uploads must set needs_each=True.")
    return uploads.each
