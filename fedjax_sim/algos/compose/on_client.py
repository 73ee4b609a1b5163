"""A client's side of federated averaging, with a hook wherever a Part may differ."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose import descent
from fedjax_sim.algos.compose.hooks import Hooks, Payload, merge, task_of
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Upload
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.task import Examples, Forward, Model, Params
from fedjax_sim.core.training import Batches
from fedjax_sim.core.trees import Tree


class Carry(NamedTuple):
    """A client's state from one local step to the next."""

    descent: descent.Descent
    held: Params  # the parameters that this pass leaves as they are, and that `descent` lacks
    start: Params  # empty unless a part moves the start
    surveys: dict[str, Tree]
    parts: dict[str, Tree]  # the carries of parts that take steps of their own
    reviews: dict[str, Tree]

    @property
    def model(self) -> Model:
        return merge(self.descent.model, Model(self.held, {}))


class ClientHooks(Hooks):
    """A client's passes over its data, and its upload."""

    def passes(self) -> tuple[Pass, ...]:
        train = Pass(begin=self.begin, step=self.step, batches=self.owner("batches").batches)
        passes, whole_set = [train], Batches()
        if first := self.owner("personal_batches").personal_batches:
            step = partial(self.step, personal=True)
            personal = Pass(name="personal", begin=self.begin_personal, step=step, batches=first)
            passes = [personal, replace(train, begin=self.begin_shared)]
        if any(part.survey for part in self.parts):
            begin = partial(_blank, self.survey)
            passes.insert(0, Pass(name="survey", begin=begin, step=self.survey, batches=whole_set))
        if any(part.review for part in self.parts):
            passes.append(
                Pass(name="review", begin=self.begin_review, step=self.review, batches=whole_set)
            )
        return tuple(passes)

    def survey(self, carry: Tree, batch: Batch, client: Client) -> dict[str, Tree]:
        batch = replace(batch, task=task_of(client))
        return {p.name: p.survey(batch, local) for p, local in self.locals(client, {}) if p.survey}

    def report(self, surveys: dict[str, Tree], client: Client) -> Upload:
        """The client's reply to a poll."""
        part, weight = self.owner("weight"), client.size
        if part.weight:
            weight = jnp.asarray(part.weight(self.local(part, client, surveys)))
        return Upload(surveys[self.owner("poll").name], weight)

    def begin(self, surveys: dict[str, Tree] | None, client: Client) -> Carry:
        part, surveys = self.owner("start"), surveys or {}
        local = self.local(part, client, surveys)
        start = part.start(local) if part.start else {}
        model = merge(local.received, Model(start, {}))
        own = {p.name: p.begin(local) for p, local in self.locals(client, surveys) if p.begin}
        begun, part = descent.start(model, client), self.owner("optimizer_state")
        if part.optimizer_state:
            begun = begun._replace(
                optimizer=part.optimizer_state(self.local(part, client, surveys))
            )
        return Carry(begun, {}, start, surveys, own, {})

    def begin_personal(self, surveys: dict[str, Tree] | None, client: Client) -> Carry:
        return self.train_only(self.begin(surveys, client), client, personal=True)

    def begin_shared(self, carry: Carry, client: Client) -> Carry:
        return self.train_only(carry, client, personal=False)

    def train_only(self, carry: Carry, client: Client, *, personal: bool) -> Carry:
        """Starts anew on the personal or the shared parameters, and holds the others."""
        trained, held = (
            self.subset(carry.model, personal=p).params for p in (personal, not personal)
        )
        begun = descent.start(carry.model._replace(params=trained), client)
        return carry._replace(descent=begun, held=held)

    def step(self, carry: Carry, batch: Batch, client: Client, personal: bool = False) -> Carry:
        """A local step. Parts add no correction and no step of their own to a `personal` one."""
        model = carry.descent.model
        batch = replace(batch, task=task_of(client).with_frozen(carry.held))

        def changed(forward: Forward, examples: Examples) -> jax.Array:
            terms = (part.loss(forward, examples, local) for part, local in views if part.loss)
            outputs = (part.outputs(forward.outputs, own) for part, own in views if part.outputs)
            return sum(terms, client.task.loss(next(outputs, forward.outputs), examples))

        def correct(grads: Params) -> Params:
            for part, local in views:
                if part.correction and not personal:
                    term = part.correction(local.shared(model.params), local)
                    grads = grads | {name: grads[name] + term[name] for name in term}
            return grads

        objective = changed if any(part.loss or part.outputs for part in self.parts) else None
        views: list[tuple[Part, Local]] = [
            (part, replace(local, model=carry.model, objective=objective))
            for part, local in self.locals(client, carry.surveys)
        ]
        own = {
            part.name: part.step(carry.parts[part.name], batch, local)
            for part, local in views
            if part.step and not personal
        }
        gradient_at = partial(batch.gradient, objective=objective)
        taken = (
            part.gradient(gradient_at, model, replace(local, batch=batch, carry=own.get(part.name)))
            for part, local in views
            if part.gradient
        )
        gradient = next(taken, None) or gradient_at(model)
        moved = descent.step(carry.descent, batch, client, gradient, correct)
        return carry._replace(descent=moved, parts=carry.parts | own)

    def begin_review(self, carry: Carry, client: Client) -> Carry:
        reviews = _blank(lambda *arguments: self.review(*arguments).reviews, carry, client)
        return carry._replace(reviews=reviews)

    def review(self, carry: Carry, batch: Batch, client: Client) -> Carry:
        batch, views = replace(batch, task=task_of(client)), self.locals(client, carry.surveys)
        found = {p.name: p.review(carry.model, batch, local) for p, local in views if p.review}
        return carry._replace(reviews=found)

    def end(self, carry: Carry, client: Client) -> Upload:
        trained = carry.model
        start = merge(client.down.model, Model(carry.start, {}))
        change = trees.sub(self.subset(trained, personal=False), start)
        delta, weight = change.params, client.size
        messages, states = {}, dict(client.state.parts)
        for part, local in self.locals(client, carry.surveys):
            local = replace(
                local,
                carry=carry.parts.get(part.name),
                review=carry.reviews.get(part.name),
                optimizer=carry.descent.optimizer,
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


def _blank(step: Callable[[Tree, Batch, Client], Tree], carry: Tree, client: Client) -> Tree:
    """Zeros in the shapes of a step's result: a loop's carry needs its shapes before the loop."""
    batch = Batch.of(client.task, [client.sample])
    return trees.zeros_like(jax.eval_shape(lambda: step(carry, batch, client)))
