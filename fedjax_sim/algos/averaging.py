"""The round of federated averaging, written once, with a hook wherever a Part may differ."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.algos import descent
from fedjax_sim.algos.optimizers import server_optimizer
from fedjax_sim.algos.part import SOLE_HOOKS, Local, Part
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm, Client, Context, Pass, Upload, Uploads
from fedjax_sim.core.batch import Batch, Gradient
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.plan import uniform
from fedjax_sim.core.task import Examples, Forward, Model, Params
from fedjax_sim.core.training import Batches
from fedjax_sim.core.trees import Scalar, Tree


class Server(NamedTuple):
    model: Model  # personal arrays keep their initial values here
    optimizer: optax.OptState
    parts: dict[str, Tree]  # each part's state, by its name


class Parcel(NamedTuple):
    """A message in either direction, or a client's state."""

    model: Model  # down: the shared arrays; up: their change; state: the personal arrays
    parts: dict[str, Tree]  # each part's share, by its name


class Carry(NamedTuple):
    descent: descent.Descent
    start: Params  # empty unless a part moves the start
    surveys: dict[str, Tree]


@dataclass(frozen=True, kw_only=True, eq=False)
class Composed(Algorithm):
    """Federated averaging with some parts. `a + b` has the parts of both."""

    parts: tuple[Part, ...]

    def __add__(self, other: Algorithm) -> Algorithm:
        return compose(*self.parts, *other.parts) if isinstance(other, Composed) else other + self


def compose(*parts: Part) -> Algorithm:
    """Federated averaging, changed as the parts say.

    Raises:
        UsageError: Two parts claim the same hook or the same hyperparameter.
    """
    for a, b in combinations(parts, 2):
        clashes = [what for hook, what in SOLE_HOOKS.items() if _both_set(a, b, hook)]
        clashes += [f"the hyperparameter {name}" for name in a.hparams if name in b.hparams]
        if a.name == b.name:
            raise UsageError(f"{a.name} is given twice.")
        if clashes:
            raise UsageError(f"{a.name} cannot be combined with {b.name}: both set {clashes[0]}.")
    hooks = _Round(parts)
    passes = [Pass(begin=hooks.begin, step=hooks.step, batches=hooks.sole("batches").batches)]
    if any(part.survey for part in parts):
        survey = Pass(name="survey", begin=hooks.blank, step=hooks.survey, batches=Batches())
        passes.insert(0, survey)
    return Composed(
        name="+".join(part.name for part in parts) or "fedavg",
        parts=parts,
        init_server=hooks.init_server,
        init_client=hooks.init_client,
        broadcast=hooks.broadcast,
        passes=tuple(passes),
        end=hooks.end,
        update=hooks.update,
        global_model=lambda server, context: server.model,
        client_model=hooks.client_model if hooks.personal else None,
        hparams={name: value for part in parts for name, value in part.hparams.items()},
        needs=frozenset().union(*(part.needs for part in parts)),
        needs_each=any(part.needs_each for part in parts),
        sampler=hooks.sole("sampler").sampler or uniform,
    )


def _both_set(a: Part, b: Part, hook: str) -> bool:
    return getattr(a, hook) is not None and getattr(b, hook) not in (None, getattr(a, hook))


def _merge(a: Model, b: Model) -> Model:
    return Model(a.params | b.params, a.buffers | b.buffers)


def _select(uploads: Uploads, pick: Callable[[Parcel], Tree]) -> Uploads:
    each = uploads.each and uploads.each._replace(messages=pick(uploads.each.messages))
    return uploads._replace(sum=pick(uploads.sum), each=each)


class _Round:
    """The contract's hooks for a set of parts."""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.personal = self.sole("personal").personal

    def sole(self, hook: str) -> Part:
        """The part that sets `hook`, or one that sets nothing."""
        return next((p for p in self.parts if getattr(p, hook) is not None), Part(name=""))

    def only(self, model: Model, *, personal: bool) -> Model:
        def wanted(name: str) -> bool:
            return bool(self.personal and re.search(self.personal, name)) == personal

        return Model(*({k: v for k, v in arrays.items() if wanted(k)} for arrays in model))

    def local(self, part: Part, client: Client, surveys: Mapping[str, Tree]) -> Local:
        own = {
            "key": keys.derive(client.key, part.name),
            "down": client.down.parts.get(part.name),
            "state": client.state.parts.get(part.name),
        }
        return Local(
            **(vars(client) | own),
            received=_merge(client.down.model, client.state.model),
            params=client.down.model.params,
            survey=surveys.get(part.name),
        )

    def locals(self, client: Client, surveys: Mapping[str, Tree]) -> Iterator[tuple[Part, Local]]:
        return ((part, self.local(part, client, surveys)) for part in self.parts)

    def optimizer(self, context: Context) -> optax.GradientTransformation:
        part = self.sole("server_optimizer")
        if part.server_optimizer and context.training.server_optimizer != "sgd":
            raise UsageError(f"{part.name} brings its own server optimizer: set no other.")
        return (part.server_optimizer or server_optimizer)(context)

    def init_server(self, model: Model, context: Context) -> Server:
        if self.personal and not any(self.only(model, personal=True)):
            names = ", ".join([*model.params, *model.buffers])
            raise UsageError(f"The personal pattern {self.personal!r} matches none of: {names}.")
        params = self.only(model, personal=False).params
        states = {p.name: p.init_server(params, context) for p in self.parts if p.init_server}
        return Server(model, self.optimizer(context).init(params), states)

    def init_client(self, model: Model, context: Context) -> Parcel:
        params = self.only(model, personal=False).params
        states = {p.name: p.init_client(params, context) for p in self.parts if p.init_client}
        return Parcel(self.only(model, personal=True), states)

    def broadcast(self, server: Server, client: Client) -> Parcel:
        extra = {p.name: p.broadcast(server.parts[p.name]) for p in self.parts if p.broadcast}
        return Parcel(self.only(server.model, personal=False), extra)

    def client_model(self, server: Server, client: Client) -> Model:
        return _merge(server.model, client.state.model)

    def blank(self, previous: None, client: Client) -> dict[str, Tree]:
        """Zeros in the shape of the surveys: a loop's carry needs its shape before the loop."""
        batch = Batch.of(client.task, [client.sample])
        return trees.zeros_like(jax.eval_shape(lambda: self.survey(None, batch, client)))

    def survey(self, carry: Tree, batch: Batch, client: Client) -> dict[str, Tree]:
        return {p.name: p.survey(batch, local) for p, local in self.locals(client, {}) if p.survey}

    def begin(self, surveys: dict[str, Tree] | None, client: Client) -> Carry:
        part, surveys = self.sole("start"), surveys or {}
        local = self.local(part, client, surveys)
        start = part.start(local) if part.start else {}
        model = _merge(local.received, Model(start, {}))
        return Carry(descent.start(model, client), start, surveys)

    def step(self, carry: Carry, batch: Batch, client: Client) -> Carry:
        model = carry.descent.model
        locals = list(self.locals(client, carry.surveys))

        def objective(forward: Forward, examples: Examples) -> jax.Array:
            terms = (part.loss(forward, examples, local) for part, local in locals if part.loss)
            return sum(terms, client.task.loss(forward.outputs, examples))

        def gradient_at(model: Model) -> Gradient:
            return batch.gradient(model, objective if any(p.loss for p in self.parts) else None)

        def correct(grads: Params) -> Params:
            for part, local in locals:
                if part.correction:
                    term = part.correction(self.only(model, personal=False).params, local)
                    grads = grads | {name: grads[name] + term[name] for name in term}
            return grads

        part = self.sole("gradient")
        if part.gradient:
            gradient = part.gradient(gradient_at, model, self.local(part, client, carry.surveys))
        else:
            gradient = gradient_at(model)
        return carry._replace(descent=descent.step(carry.descent, batch, client, gradient, correct))

    def end(self, carry: Carry, client: Client) -> Upload:
        trained = carry.descent.model
        start = _merge(client.down.model, Model(carry.start, {}))
        change = trees.sub(self.only(trained, personal=False), start)
        delta, weight = change.params, client.size
        messages, states = {}, dict(client.state.parts)
        for part, local in self.locals(client, carry.surveys):
            if part.finish:
                messages[part.name], state = part.finish(trained, change.params, local)
                if part.init_client:
                    states[part.name] = state
            if part.delta:
                delta = part.delta(change.params, local)
            if part.weight:
                weight = jnp.asarray(part.weight(local))
        return Upload(
            message=Parcel(Model(delta, change.buffers), messages),
            weight=weight,
            state=Parcel(self.only(trained, personal=True), states),
            metrics={"train_loss": carry.descent.mean_loss},
        )

    def update(
        self, server: Server, uploads: Uploads, context: Context
    ) -> tuple[Server, dict[str, Scalar]]:
        def own(part: Part) -> Uploads:
            return _select(uploads, lambda parcel: parcel.parts.get(part.name))

        deltas = _select(uploads, lambda parcel: parcel.model.params)
        part = self.sole("aggregate")
        delta = part.aggregate(deltas, own(part), context) if part.aggregate else deltas.mean
        shared = self.only(server.model, personal=False)
        updates, optimizer = self.optimizer(context).update(
            trees.scale(-1, delta), server.optimizer, shared.params
        )
        # Running statistics are averaged. An adaptive optimizer could turn a variance negative.
        buffers = _select(uploads, lambda parcel: parcel.model.buffers).mean
        model = _merge(server.model, trees.add(shared, Model(updates, buffers)))
        states = {
            p.name: p.update(server.parts[p.name], own(p), context) for p in self.parts if p.update
        }
        return Server(model, optimizer, server.parts | states), {}
