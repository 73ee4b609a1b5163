"""Clients of several capacities, each of which trains a sub-model at its true size.

Each tier is a whole algorithm on narrow arrays, so what a client is charged for is what runs.
Clients that run side by side go through every tier's step, and keep the result of their own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_sim.algos.compose.hooks import Payload, Server
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.stages.stage import with_client
from fedjax_sim.algos.structures.structure import check_no_rule, only_local_steps, structure
from fedjax_sim.algos.structures.units import Narrowing, Units
from fedjax_sim.core.algorithm import Algorithm, Tiers, Upload, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Roster
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.task import Examples, Forward, Model, Task
from fedjax_sim.core.trees import Scalar, Tree

Capacities = str | float | Sequence[float]
TIER = "tier"  # among a message's `parts`: 1 for the client's tier, and 0 for the others
_MOST_TIERS = 8


class Widths(NamedTuple):
    """The sub-models of one model."""

    narrowing: Narrowing
    capacities: Sequence[float]  # of the tiers, the largest first

    def cut(self, model: Model, tier: int) -> Model:
        """The first units of each layer, as many as a tier holds."""
        share = self.capacities[tier]
        return self._along(model, lambda x, at, n: lax.slice_in_dim(x, 0, kept(share, n), axis=at))

    def padded(self, narrow: Model) -> Model:
        """A sub-model's arrays in the whole model's shapes, with zeros for the other units."""

        def pad(x: jax.Array, at: int, count: int) -> jax.Array:
            return jnp.pad(x, [(0, (count - n) * (axis == at)) for axis, n in enumerate(x.shape)])

        return self._along(narrow, pad)

    def rolled(self, model: Model, shift: jax.Array) -> Model:
        """The model with each layer's unit number `shift`, modulo its width, in the first place."""
        return self._along(model, lambda x, at, n: jnp.roll(x, -(shift % n), at))

    def held(self, like: Model, by_tier: jax.Array) -> Model:
        """For each entry, the sum of `by_tier` over the tiers that hold it."""
        ones = jax.tree.map(lambda a: jnp.ones(a.shape), like)
        masks = [self.padded(self.cut(ones, tier)) for tier in range(len(self.capacities))]
        return jax.tree.map(lambda *own: sum(map(jnp.multiply, by_tier, own)), *masks)

    def _along(self, model: Model, change: Callable[[jax.Array, int, int], jax.Array]) -> Model:
        """Applies (array, axis, the layer's units) -> array to every axis that runs over units."""

        def changed(x: jax.Array, axes: Mapping[int, Units]) -> jax.Array:
            for at, (outer, count, inner) in axes.items():
                before, after = x.shape[:at], x.shape[at + 1 :]
                x = change(x.reshape(*before, outer, -1, inner, *after), at + 1, count)
                x = x.reshape(*before, -1, *after)
            return x

        axes = self.narrowing.axes
        return Model(*({k: changed(v, axes.get(k, {})) for k, v in own.items()} for own in model))


def kept(capacity: float, units: int) -> int:
    """The units that a client holds. Rounded first, since 0.07 * 100 is just above 7."""
    return max(1, math.ceil(round(capacity * units, 6)))


def tiered(
    part: Part,
    capacities: Capacities,
    narrow: Callable[[Task, Examples], Narrowing],
    merge: Callable[[Widths, Model, Uploads, Context], Model],
    *,
    rolls: bool = False,
    needs_each: bool = False,
) -> Algorithm:
    """A method with uneven clients.

    Args:
        part: Its change to federated averaging.
        capacities: As for `heterofl`.
        narrow: Finds the axes that are cut. It may raise a UsageError with only the reason.
        merge: (widths, the model, uploads of Payloads, context) -> the server's delta. A client's
            delta has the whole model's shapes.
        rolls: The units that clients hold move on by one in each round.
        needs_each: `merge` reads `uploads.each`.
    """
    name, listed = part.name, listed_capacities(capacities)
    shares = sorted(set(listed), reverse=True)
    found: dict[Task, Widths] = {}

    def widths(context: Context) -> Widths:
        task = context.task.tree_flatten()[1]  # the same object in every trace
        if task not in found:
            try:
                found[task] = _checked(
                    Widths(narrow(context.task, context.sample), shares), context
                )
            except UsageError as error:
                raise UsageError(f"{name} cannot narrow this model: {error}.") from None
        return found[task]

    @cache
    def assign(roster: Roster) -> np.ndarray:
        """Deals the capacities out in turn, or the largest to the fastest devices."""
        trainers, tiers = roster.trainers, np.zeros(len(roster.sizes), np.int8)
        tiers[trainers] = np.resize([shares.index(one) for one in listed], len(trainers))
        if roster.speeds is not None:
            order = np.lexsort((tiers[trainers], -roster.speeds[trainers]))
            tiers[trainers[order]] = np.sort(tiers[trainers])
        return tiers

    def tier_of(client: Client) -> jax.Array:
        return jnp.asarray(assign(client.roster))[client.index].astype(jnp.int32)

    def at_size(inner: Algorithm, tier: int) -> Algorithm:
        def broadcast(server: Server, client: Client) -> Tree:
            own = widths(client)
            model = own.rolled(server.model, client.round) if rolls else server.model
            return inner.broadcast(server._replace(model=own.cut(model, tier)), client)

        def rescaled(client: Client) -> Client:
            readers = widths(client).narrowing.readers
            return replace(client, task=_rescaled(client.task, readers, shares[tier]))

        return replace(with_client(inner, rescaled), broadcast=broadcast)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        check_no_rule(name, inner, "the clients' updates differ in size")
        sizes = tuple(at_size(inner, tier) for tier in range(len(shares)))

        def init_client(model: Model, context: Context) -> Tree:
            if jax.tree.leaves(state := inner.init_client(model, context)):
                raise UsageError(
                    f"{name} cannot run as {inner.name}: its clients differ in size, so they can "
                    "keep no state, as for error feedback."
                )
            return state

        def each_tier(position: int) -> Pass:
            passes = [one.passes[position] for one in sizes]

            def begin(carries: Tree, client: Client) -> Tree:
                both = zip(passes, carries or [None] * len(sizes), client.down, strict=True)
                return [one.begin(carry, replace(client, down=down)) for one, carry, down in both]

            def step(carries: Tree, batch: Batch, client: Client) -> Tree:
                def own(tier: int, carry: Tree) -> Tree:
                    return passes[tier].step(carry, batch, replace(client, down=client.down[tier]))

                return [
                    lax.cond(tier_of(client) == tier, partial(own, tier), lambda same: same, carry)
                    for tier, carry in enumerate(carries)
                ]

            return replace(inner.passes[position], begin=begin, step=step)

        def end(carries: Tree, client: Client) -> Upload:
            def own(tier: int) -> Upload:
                upload = sizes[tier].end(carries[tier], replace(client, down=client.down[tier]))
                change = inner.receive(upload.message, replace(client, down=None, state=None)).model
                flags = {TIER: (jnp.arange(len(sizes)) == tier).astype(float)}
                metrics = {**upload.metrics, "capacity": shares[tier]}
                message = Payload(widths(client).padded(change), flags)
                return upload._replace(message=message, metrics=metrics)

            return lax.switch(tier_of(client), [partial(own, tier) for tier in range(len(sizes))])

        def update(
            server: Server, uploads: Uploads, context: Context
        ) -> tuple[Server, Mapping[str, Scalar]]:
            delta = merge(widths(context), server.model, uploads, context)
            delta = widths(context).rolled(delta, -context.round) if rolls else delta
            one = uploads._replace(sum=Payload(delta, {}), weight=jnp.ones(()), each=None)
            return inner.update(server, one, context)

        return replace(
            inner,
            init_client=init_client,
            broadcast=lambda server, client: [one.broadcast(server, client) for one in sizes],
            passes=tuple(map(each_tier, range(len(inner.passes)))),
            end=end,
            receive=lambda message, client: message,
            update=update,
            tiers=Tiers(sizes, assign),
            needs_each=needs_each,
            pads_each=needs_each,
        )

    reason = "its clients train sub-models of different sizes, and keep nothing"
    forbids = only_local_steps(reason, "init_client", "finish") | dict(part.forbids)
    return structure(
        replace(part, forbids=forbids), wrap, {"capacities": ",".join(map(str, listed))}
    )


def listed_capacities(given: Capacities) -> list[float]:
    """The shares in a text, a number or a list, in their order."""
    entries: Any = given.split(",") if isinstance(given, str) else np.atleast_1d(given).tolist()
    try:
        shares = [float(Fraction(one)) for one in entries]
    except (TypeError, ValueError, ArithmeticError):
        shares = []
    if not shares or not all(0 < share <= 1 for share in shares):
        raise UsageError(
            f"capacities must be shares above 0 and at most 1, as in 1,0.5,1/4, not {given!r}."
        )
    if len(set(shares)) > _MOST_TIERS:
        raise UsageError(f"Each capacity is compiled, so there can be at most {_MOST_TIERS}.")
    return shares


def _rescaled(task: Task, readers: frozenset[str], capacity: float) -> Task:
    """The task in whose training the hidden layers' outputs are divided by the capacity."""
    if capacity == 1 or not readers:
        return task

    def apply(model: Model, examples: Examples, *, train: bool) -> Forward:
        scaled = {name: model.params[name] / capacity for name in readers if train}
        return task.apply(model.updated(scaled), examples, train=train)

    return replace(task, apply=apply)


def _checked(widths: Widths, context: Context) -> Widths:
    """Refuses a model whose code has its layers' widths written into it."""

    def forward(task: Task, sample: Examples) -> Forward:
        narrowest = widths.cut(task.init(sample.key), len(widths.capacities) - 1)
        return task.apply(narrowest, sample, train=True)

    try:
        jax.eval_shape(forward, context.task, context.sample)
    except Exception as error:  # each library has its own kind for a wrong shape
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"it fails on narrower arrays, with: {cause}") from error
    return widths
