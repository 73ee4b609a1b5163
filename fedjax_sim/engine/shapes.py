"""Traces an algorithm's hooks without compiling them: for shapes, costs and early refusals."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.accounting.flops import count_flops
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Upload, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.passes import batches_of
from fedjax_sim.core.task import Model, Params, Task
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import server
from fedjax_sim.engine.clients import contribution, receive, weighted
from fedjax_sim.engine.plan.tariff import Tariff
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.records.resolved import INITIAL_WEIGHTS


class _Values(NamedTuple):
    """What passes between the hooks in one client's round."""

    initial: server.Initial
    down: Tree
    carries: list[Tree]  # before the first pass, and of each pass
    sent: Tree  # the message before `receive`
    upload: Upload  # after it
    uploads: Uploads


class Shapes:
    """The abstract states and messages of a program.

    Attributes:
        initial: The initial states.
        upload: One client's upload, as received.
        uploads: Their sum.
        costs: What a client's round costs, as it is simulated.
        billed: What a client of each tier is charged for. Without tiers that is `costs`.
    """

    def __init__(self, program: Program) -> None:
        self._program, algorithm = program, program.algorithm
        self._scalars = RoundScalars.of(0, 0, dict.fromkeys(program.traced, 1.0))
        self._context = jax.eval_shape(program.context, self._scalars, program.task.frozen)
        found = jax.eval_shape(self._one_client, self._context)
        self.initial, self.upload, self.uploads = found.initial, found.upload, found.uploads
        client = jax.eval_shape(_any_client, self._context)
        client = replace(client, down=found.down, state=self.initial.client)
        self.costs = ClientCosts(algorithm, client, self.initial.example, found.carries, found.sent)
        tiers = algorithm.tiers.algorithms if algorithm.tiers else ()
        self.billed = [Shapes(replace(program, algorithm=one)).costs for one in tiers] or [
            self.costs
        ]
        what = f"{algorithm.name}'s client state"
        server.check_same_shapes(what, self.initial.client, self.upload.state)
        if algorithm.guarantee:  # what its server reads may void it
            jax.eval_shape(partial(self.update, 1), *self._received, self._context)

    def update(
        self, delivered: int, state: Tree, uploads: Uploads, upload: Upload, context: Context
    ) -> tuple[Tree, Any]:
        """The server's update, when so many clients have sent the same upload."""
        arrivals = None
        if self._program.algorithm.needs_each:
            stacked = jax.tree.map(lambda a: jnp.broadcast_to(a, (delivered, *a.shape)), upload)
            arrivals = server.Arrivals(stacked, *[jnp.arange(delivered)] * 2)
        return server.update(self._program, state, uploads, arrivals, context)

    @cached_property
    def shared_arrays(self) -> str:
        """Whether the global model has "all" of the task's arrays, "some" or "none"."""
        algorithm = self._program.algorithm
        if algorithm.client_model is None:
            return "all"
        shared = jax.eval_shape(algorithm.global_model, self.initial.server, self._context)
        count, whole = (len(jax.tree.leaves(model)) for model in (shared, self._model))
        return "all" if count == whole else "some" if count else "none"

    def tariff(self, hardware: Hardware | None) -> Tariff:
        """The prices of the clients' work."""
        program, tiers = self._program, self._program.algorithm.tiers
        assigned = tiers.assign(program.roster) if tiers else None
        unsent = (
            program.algorithm.unsent_bytes(self._context)
            if program.algorithm.unsent_bytes
            else None
        )
        return Tariff(program, self.billed, assigned, hardware, trees.nbytes(self._model), unsent)

    def server_flops(self, delivered: int) -> float:
        """The FLOPs of receiving, adding up and applying this many uploads, or NaN."""
        program, client = self._program, replace(self.costs.client, down=None, state=None)

        def accumulate(message: Tree, total: Tree, weight: jax.Array, client: Client) -> Tree:
            return trees.add(total, weighted(weight, program.algorithm.receive(message, client)))

        def apply(state: Tree, uploads: Uploads, upload: Upload, frozen: Params) -> Tree:
            context = program.context(self._scalars, frozen)
            return self.update(delivered, state, uploads, upload, context)[0]

        total = self.uploads
        each = count_flops(accumulate, self.costs.message, total.sum, total.weight, client)
        return delivered * each + count_flops(apply, *self._received, client.task.frozen)

    def digest(self, cohort: int) -> str:
        """A hash of what the hooks compile to, equal for programs that differ only in arguments.

        A hook that reads a number from `context.training` or from its closure, and not from
        `context.hparams`, gives another digest for each value.
        """
        batches = [one.batches for one in self._program.routes]
        if adaptation := self._program.algorithm.adaptation:
            batches.append(batches_of(adaptation.batches, self._program.training))
        return _digest(self._hooks(cohort), repr(batches))

    def task_digests(self) -> dict[str, str]:
        """Such a hash for each part of the task, under the name that a message gives it."""
        task, sample = self._context.task, self._context.sample

        def forward(train: bool, task: Task, *args: Any) -> Tree:
            return task.apply(*args, train=train)

        def init(pretrained: Params, key: jax.Array) -> Model:
            return task.init(key).updated(pretrained)

        modes = [(partial(forward, train), task, self._model, sample) for train in (False, True)]
        outputs, start = jax.eval_shape(*modes[0]).outputs, (init, task.pretrained, sample.key)
        found = {"the model": _digest(modes), INITIAL_WEIGHTS: _digest([start])}
        found["the loss"] = _digest([(task.loss, outputs, sample)])
        for name, metric in task.metrics.items():
            found[f"the metric {name!r}"] = _digest([(metric.statistic, outputs, sample)])
        return found

    def hparams_read(self, cohort: int) -> set[str]:
        """The names in `context.hparams` that go into the result of some hook."""
        read = set()
        for hook, *args in self._hooks(cohort):
            jaxpr = jax.make_jaxpr(hook)(*args).jaxpr
            used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
            context = jax.tree.unflatten(jax.tree.structure(args), used)[-1]
            read |= {name for name, is_used in context.hparams.items() if is_used}
        return read

    @cached_property
    def _model(self) -> Model:
        return jax.eval_shape(self._program.task.init, self._context.key)

    @cached_property
    def _received(self) -> tuple[Tree, Uploads, Upload]:
        return self.initial.server, self.uploads, self.upload

    def _one_client(self, context: Context, model: Model | None = None) -> _Values:
        """One client's round without its steps, which leave the shapes of a carry as they are."""
        program, algorithm, client = self._program, self._program.algorithm, _any_client(context)
        initial = server.initialize(program, context, model)
        down = algorithm.broadcast(initial.server, client)
        client, carries = replace(client, down=down, state=initial.client), [None]
        for pass_ in algorithm.passes:
            carries.append(pass_.begin(carries[-1], client))
        sent = algorithm.end(carries[-1], client)
        upload = receive(program, sent, client)
        uploads = contribution(upload, True, True)
        return _Values(initial, down, carries, sent.message, upload, uploads)

    def _hooks(self, cohort: int) -> Iterator[tuple[Any, ...]]:
        """Functions that call every hook, each with abstract arguments that end in a context."""
        algorithm, context, state = self._program.algorithm, self._context, self.initial.server
        yield lambda model, context: self._one_client(context, model), self._model, context
        for position, route in enumerate(self._program.routes):
            yield self.costs.step(position, route.microbatch)
        yield partial(self.update, cohort), *self._received, context
        yield algorithm.global_model, state, context
        yield algorithm.diagnose, state, context
        if algorithm.client_model:
            yield algorithm.client_model, state, replace(self.costs.client, down=None)
        if algorithm.adaptation:
            yield self._adapt, self._model, replace(self.costs.client, down=state)
        if algorithm.poll:
            yield self._poll, state, self.costs.carries[1], self.costs.client

    def _adapt(self, model: Model, client: Client) -> Tree:
        own = self._program.algorithm.adaptation
        assert own is not None
        carry = own.step(own.begin(model, client), Batch.of(client.task, [client.sample]), client)
        return own.end(carry, client), own.skips and own.skips(client.state)

    def _poll(self, state: Tree, carry: Tree, client: Client) -> Tree:
        poll = self._program.algorithm.poll
        assert poll is not None
        return poll.answer(state, contribution(poll.report(carry, client), True, True), client)


def _digest(calls: Iterable[tuple[Any, ...]], more: str = "") -> str:
    """A hash of the programs that some functions lower to, each on its abstract arguments."""
    digest = hashlib.sha256(more.encode())
    for function, *args in calls:
        # A new, nameless function: JAX would reuse the trace of one whose globals have changed.
        digest.update(jax.jit(lambda *a, f=function: f(*a)).lower(*args).as_text().encode())
    return digest.hexdigest()[:16]


def _any_client(context: Context) -> Client:
    return context.client(*[context.round] * 3)  # any traced integers will do
