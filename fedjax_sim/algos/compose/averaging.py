"""The round of federated averaging, written once, with a hook wherever a Part may differ."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.algos.compose import combining, descent
from fedjax_sim.algos.compose.composite import Composite
from fedjax_sim.algos.compose.optimizers import server_optimizer
from fedjax_sim.algos.compose.part import Local, OnServer, Part
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import (
    Algorithm,
    Aside,
    Client,
    Context,
    Pass,
    Upload,
    Uploads,
    check_addend,
)
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.plan import uniform
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Examples, Forward, Model, Params, Task
from fedjax_sim.core.training import Batches
from fedjax_sim.core.trees import Scalar, Tree

_FROZEN = "frozen_arrays"  # among `parts`: what a part's `freeze` gave


class Server(NamedTuple):
    """The server's state."""

    model: Model  # personal arrays keep their initial values here
    optimizer: optax.OptState
    parts: dict[str, Tree]  # each part's state, by its name


class Payload(NamedTuple):
    """A message in either direction, or a client's state."""

    model: Model  # down: the shared arrays; up: their change; state: the personal arrays
    parts: dict[str, Tree]  # each part's share, by its name


class Carry(NamedTuple):
    """A client's state from one local step to the next."""

    descent: descent.Descent
    start: Params  # empty unless a part moves the start
    surveys: dict[str, Tree]
    parts: dict[str, Tree]  # the carries of parts that take steps of their own


@dataclass(frozen=True, kw_only=True, eq=False)
class Composed(Composite):
    """Federated averaging with some parts. `a + b` has the parts of both."""

    parts: tuple[Part, ...]

    def rebuild(self, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        return compose(*combining.with_hparams(self.parts, hparams))

    def __add__(self, other: Algorithm) -> Algorithm:
        check_addend(other)
        if not isinstance(other, Composed):
            return other + self
        self.check_addable()
        other.check_addable()
        return replace(compose(*self.parts, *other.parts), name=f"{self.name}+{other.name}")


def compose(*parts: Part) -> Algorithm:
    """Federated averaging, changed as the parts say.

    Raises:
        UsageError: Two of the parts cannot be combined. The message gives the reason.
    """
    for part in parts:
        check_kind("Each argument of compose", part, Part, "a Part; algorithms combine with +")
    combining.check(parts)
    hooks = _Hooks(parts)
    passes = [Pass(begin=hooks.begin, step=hooks.step, batches=hooks.owner("batches").batches)]
    if any(part.survey for part in parts):
        survey = Pass(name="survey", begin=hooks.begin_survey, step=hooks.survey, batches=Batches())
        passes.insert(0, survey)
    own_models = any(part.client_model for part in parts)
    return Composed(
        name="+".join(part.name for part in parts) or "fedavg",
        parts=parts,
        init_server=hooks.init_server,
        init_client=hooks.init_client,
        broadcast=hooks.broadcast,
        passes=tuple(passes),
        end=hooks.end,
        update=hooks.update,
        global_model=hooks.global_model,
        client_model=hooks.client_model if hooks.personal or own_models else None,
        hparams=combining.hparams(parts),
        hparam_checks=combining.hparam_checks(parts),
        defaults=combining.defaults(parts),
        rate_factor=math.prod(part.rate_factor for part in parts),
        needs=frozenset().union(*(part.needs for part in parts)),
        needs_each=any(part.needs_each for part in parts),
        sampler=hooks.owner("sampler").sampler or uniform,
    )


def _merge(a: Model, b: Model) -> Model:
    return Model(a.params | b.params, a.buffers | b.buffers)


def _task(client: Client) -> Task:
    """The task with the frozen arrays that the client has from the server."""
    frozen = client.down.parts.get(_FROZEN, {})
    return client.task.with_frozen(frozen.value if isinstance(frozen, Aside) else frozen)


def _with_frozen(model: Model, server: Server, task: Task) -> Model:
    """`model` with the arrays that the server holds frozen, as `task` applies it."""
    frozen = server.parts.get(_FROZEN, {})
    changed = {name: array for name, array in frozen.items() if name in task.frozen}
    return _merge(model, Model({k: v for k, v in frozen.items() if k not in changed}, changed))


def _select(uploads: Uploads, pick: Callable[[Payload], Tree]) -> Uploads:
    each = uploads.each and uploads.each._replace(messages=pick(uploads.each.messages))
    return uploads._replace(sum=pick(uploads.sum), each=each)


class _Hooks:
    """The hooks of an Algorithm that runs federated averaging with these parts."""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.personal = self.owner("personal").personal

    def owner(self, hook: str) -> Part:
        """The part that sets `hook`, or one that sets nothing."""
        return next((p for p in self.parts if getattr(p, hook) is not None), Part(name=""))

    def subset(self, model: Model, *, personal: bool) -> Model:
        """The personal arrays of `model`, or else its shared arrays."""

        def wanted(name: str) -> bool:
            return bool(self.personal and re.search(self.personal, name)) == personal

        return Model(*({k: v for k, v in arrays.items() if wanted(k)} for arrays in model))

    def context(self, part: Part, context: Context) -> Context:
        """`context` with the part's own key, and its hyperparameters under its own names."""
        hparams = combining.hparams_for(part, self.parts, context.hparams)
        return replace(context, key=keys.derive(context.key, part.name), hparams=hparams)

    def local(self, part: Part, client: Client, surveys: Mapping[str, Tree]) -> Local:
        """The client's context as `part` sees it, with the part's own broadcast and state."""
        own = {
            "down": client.down.parts.get(part.name),
            "state": client.state.parts.get(part.name),
            "task": _task(client),
        }
        return Local(
            **(vars(self.context(part, client)) | own),
            received=_merge(client.down.model, client.state.model),
            params=client.down.model.params,
            survey=surveys.get(part.name),
        )

    def locals(self, client: Client, surveys: Mapping[str, Tree]) -> Iterator[tuple[Part, Local]]:
        return ((part, self.local(part, client, surveys)) for part in self.parts)

    def optimizer(self, context: Context) -> optax.GradientTransformation:
        part = self.owner("server_optimizer")
        if part.server_optimizer is None:
            return server_optimizer(context)
        if context.training.server_optimizer != "sgd":
            raise UsageError(f"{part.name} brings its own server optimizer: set no other.")
        return part.server_optimizer(self.context(part, context))

    def freeze(self, model: Model, context: Context) -> tuple[Params, Model, Context]:
        """The arrays that a part freezes, and the model and the context in which they are so."""
        part = self.owner("freeze")
        frozen = part.freeze(model.params, self.context(part, context)) if part.freeze else {}
        rest = Model({k: v for k, v in model.params.items() if k not in frozen}, model.buffers)
        return frozen, rest, replace(context, task=context.task.with_frozen(frozen))

    def init_server(self, model: Model, context: Context) -> Server:
        frozen, model, context = self.freeze(model, context)
        if self.personal and not any(self.subset(model, personal=True)):
            names = ", ".join([*model.params, *model.buffers])
            raise UsageError(f"The personal pattern {self.personal!r} matches none of: {names}.")
        params = self.subset(model, personal=False).params
        states = {
            p.name: p.init_server(params, self.context(p, context))
            for p in self.parts
            if p.init_server
        }
        states |= {_FROZEN: frozen} if frozen else {}
        return Server(model, self.optimizer(context).init(params), states)

    def init_client(self, model: Model, context: Context) -> Payload:
        _, model, context = self.freeze(model, context)
        params = self.subset(model, personal=False).params
        states = {
            p.name: p.init_client(params, self.context(p, context))
            for p in self.parts
            if p.init_client
        }
        return Payload(self.subset(model, personal=True), states)

    def broadcast(self, server: Server, client: Client) -> Payload:
        extra = {p.name: p.broadcast(server.parts[p.name]) for p in self.parts if p.broadcast}
        if frozen := server.parts.get(_FROZEN):
            extra[_FROZEN] = frozen if self.owner("freeze").refreeze else Aside(frozen)
        return Payload(self.subset(server.model, personal=False), extra)

    def published(self, server: Server) -> Model:
        """The shared arrays as they are scored and saved."""
        shared, part = self.subset(server.model, personal=False), self.owner("global_params")
        if part.global_params is None:
            return shared
        return shared._replace(
            params=part.global_params(shared.params, server.parts.get(part.name))
        )

    def global_model(self, server: Server, context: Context) -> Model:
        return _with_frozen(self.published(server), server, context.task)

    def client_model(self, server: Server, client: Client) -> Model:
        model, part = _merge(self.published(server), client.state.model), self.owner("client_model")
        if part.client_model:
            model = part.client_model(model, client.state.parts.get(part.name))
        return _with_frozen(model, server, client.task)

    def begin_survey(self, previous: None, client: Client) -> dict[str, Tree]:
        """Zeros in the shape of the surveys: a loop's carry needs its shape before the loop."""
        batch = Batch.of(client.task, [client.sample])
        return trees.zeros_like(jax.eval_shape(lambda: self.survey(None, batch, client)))

    def survey(self, carry: Tree, batch: Batch, client: Client) -> dict[str, Tree]:
        batch = replace(batch, task=_task(client))
        return {p.name: p.survey(batch, local) for p, local in self.locals(client, {}) if p.survey}

    def begin(self, surveys: dict[str, Tree] | None, client: Client) -> Carry:
        part, surveys = self.owner("start"), surveys or {}
        local = self.local(part, client, surveys)
        start = part.start(local) if part.start else {}
        model = _merge(local.received, Model(start, {}))
        own = {p.name: p.begin(local) for p, local in self.locals(client, surveys) if p.begin}
        begun, part = descent.start(model, client), self.owner("optimizer_state")
        if part.optimizer_state:
            begun = begun._replace(
                optimizer=part.optimizer_state(self.local(part, client, surveys))
            )
        return Carry(begun, start, surveys, own)

    def step(self, carry: Carry, batch: Batch, client: Client) -> Carry:
        model, batch = carry.descent.model, replace(batch, task=_task(client))
        locals = [(p, replace(own, model=model)) for p, own in self.locals(client, carry.surveys)]

        def objective(forward: Forward, examples: Examples) -> jax.Array:
            terms = (part.loss(forward, examples, local) for part, local in locals if part.loss)
            changed = (part.outputs(forward.outputs, own) for part, own in locals if part.outputs)
            return sum(terms, client.task.loss(next(changed, forward.outputs), examples))

        def gradient_at(model: Model) -> Gradient:
            is_changed = any(part.loss or part.outputs for part in self.parts)
            return batch.gradient(model, objective if is_changed else None)

        def correct(grads: Params) -> Params:
            for part, local in locals:
                if part.correction:
                    term = part.correction(self.subset(model, personal=False).params, local)
                    grads = grads | {name: grads[name] + term[name] for name in term}
            return grads

        taken = (p.gradient(gradient_at, model, local) for p, local in locals if p.gradient)
        gradient = next(taken, None) or gradient_at(model)
        own = {p.name: p.step(carry.parts[p.name], batch, local) for p, local in locals if p.step}
        moved = descent.step(carry.descent, batch, client, gradient, correct)
        return carry._replace(descent=moved, parts=carry.parts | own)

    def end(self, carry: Carry, client: Client) -> Upload:
        trained = carry.descent.model
        start = _merge(client.down.model, Model(carry.start, {}))
        change = trees.sub(self.subset(trained, personal=False), start)
        delta, weight = change.params, client.size
        messages, states = {}, dict(client.state.parts)
        for part, local in self.locals(client, carry.surveys):
            local = replace(
                local, carry=carry.parts.get(part.name), optimizer=carry.descent.optimizer
            )
            if part.finish:
                messages[part.name], state = part.finish(trained, change.params, local)
                if part.init_client:
                    states[part.name] = state
            if part.delta:
                delta = part.delta(change.params, local)
            if part.weight:
                weight = jnp.asarray(part.weight(local))
        return Upload(
            message=Payload(Model(delta, change.buffers), messages),
            weight=weight,
            state=Payload(self.subset(trained, personal=True), states),
            metrics={"train_loss": carry.descent.mean_loss},
        )

    def update(
        self, server: Server, uploads: Uploads, context: Context
    ) -> tuple[Server, dict[str, Scalar]]:
        def own(part: Part, change: Params | None = None) -> tuple[Uploads, OnServer]:
            messages = _select(uploads, lambda payload: payload.parts.get(part.name))
            known, state = vars(self.context(part, context)), server.parts.get(part.name)
            return messages, OnServer(**known, state=state, deltas=deltas, change=change)

        deltas = _select(uploads, lambda payload: payload.model.params)
        part = self.owner("aggregate")
        delta = deltas.mean if part.aggregate is None else part.aggregate(deltas, *own(part))
        for part in self.parts:
            if part.scale:
                delta = trees.scale(part.scale(*own(part)), delta)
        shared = self.subset(server.model, personal=False)
        updates, optimizer = self.optimizer(context).update(
            trees.scale(-1, delta), server.optimizer, shared.params
        )
        # Running statistics are averaged. An adaptive optimizer could turn a variance negative.
        buffers = _select(uploads, lambda payload: payload.model.buffers).mean
        model = _merge(server.model, trees.add(shared, Model(updates, buffers)))
        states = {
            p.name: p.update(server.parts[p.name], *own(p, updates)) for p in self.parts if p.update
        }
        if (part := self.owner("freeze")).refreeze:
            states[_FROZEN] = part.refreeze(server.parts[_FROZEN], deltas, own(part)[1])
        metrics: dict[str, Scalar] = {}
        for part in self.parts:
            if part.metrics:
                messages, known = own(part, updates)
                metrics |= part.metrics(deltas, messages, updates, known)
        return Server(model, optimizer, server.parts | states), metrics
