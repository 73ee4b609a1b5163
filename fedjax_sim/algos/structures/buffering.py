"""Asynchronous training. A round is one step of the server, on a buffer of stale updates.

Time does not depend on the weights, so the host knows each buffer ahead (`arrivals.py`). A client
is simulated in the round that applies its update, from the version that it downloaded, and so a
buffer's clients train side by side.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.hooks import Payload, Server
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.stages.stage import with_client
from fedjax_sim.algos.structures import arrivals
from fedjax_sim.algos.structures.structure import own_hparam, structure
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.federation import Federation, Roster
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Scalar, Tree

# For each weight on an update of staleness tau: its hyperparameters' defaults, and its formula.
_WEIGHTS: dict[str, tuple[dict[str, float], Callable[..., Scalar]]] = {
    "constant": ({}, lambda tau: 1.0),
    "polynomial": ({"e": 0.5}, lambda tau, e: (1 + tau) ** -e),
    "hinge": ({"b": 6.0, "c": 10.0}, lambda tau, b, c: 1 / (c * jnp.maximum(tau - b, 0) + 1)),
}


class Versions(NamedTuple):
    """The server's state."""

    now: Server
    earlier: Server  # leaves [slots, ...], without the optimizer: what clients at work downloaded


def buffered(
    part: Part,
    *,
    concurrency: int | None,
    usual: tuple[int, int],
    max_staleness: int | None,
    staleness: str,
    shape: Mapping[str, float | Schedule | None],
    mixing: str | None = None,
) -> Algorithm:
    """An asynchronous method.

    Args:
        part: Its change to federated averaging.
        concurrency, max_staleness, staleness: As for `fedbuff`.
        usual: The defaults of the concurrency and the buffer's size, if there are so many clients.
        shape: The hyperparameters of the staleness weight; None where the user gave none.
        mixing: If it mixes the clients' models into the server's, the hyperparameter that is their
            share. Otherwise it adds their changes.
    """
    name = part.name
    check_count("concurrency", concurrency, least=1)
    check_count("max_staleness", max_staleness)
    check_choice("staleness weight", staleness, _WEIGHTS)
    defaults, weigh = _WEIGHTS[staleness]
    given = {symbol: value for symbol, value in shape.items() if value is not None}
    if idle := given.keys() - defaults:
        raise UsageError(f"{min(idle)} has no effect on the staleness weight {staleness!r}.")

    def at_work(roster: Roster) -> int:
        if concurrency and concurrency > len(roster.trainers):
            raise UsageError(
                f"concurrency is {concurrency}, but only {len(roster.trainers)} clients have "
                "training examples."
            )
        return concurrency or min(usual[0], len(roster.trainers))

    def schedule(federation: Federation, seed: int) -> Iterator[Plan]:
        if others := set(federation.cutoffs) - {"availability"}:
            raise UsageError(
                f"{min(others)} cannot be combined with {name}: it waits for no round to end. Its "
                "max_staleness drops late updates."
            )
        return iter(arrivals.Arrivals(federation, seed, at_work(federation.roster), max_staleness))

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        def init_server(model: Model, context: Context) -> Versions:
            now = inner.init_server(model, context)
            slots = arrivals.slots_needed(at_work(context.roster), max_staleness)
            earlier = jax.tree.map(
                lambda a: jnp.broadcast_to(a, (slots, *jnp.shape(a))), _sent(now)
            )
            return Versions(now, earlier)

        def broadcast(server: Versions, client: Client) -> tuple[Tree, Aside]:
            old = jax.tree.map(lambda slots: slots[client.fields["slot"]], server.earlier)
            behind = trees.sub(old.model, server.now.model)
            # The server has both versions, so their difference rides along for nothing.
            return inner.broadcast(old, client), Aside(
                behind if mixing else behind._replace(params={})
            )

        def end(carry: Tree, client: Client) -> Upload:
            upload = local.end(carry, client)
            return upload._replace(message=(upload.message, client.down[1]))

        def receive(message: tuple[Tree, Aside], client: Client) -> Payload:
            payload, behind = inner.receive(message[0], client), message[1].value
            tau = client.fields["staleness"].astype(float)
            weight = weigh(tau, **{symbol: client.hparams[symbol] for symbol in defaults})
            if mixing:
                weight *= own_hparam(client, name, mixing)
            # Running statistics are always mixed: stale changes could make a variance negative.
            change = (
                {k: weight * (v + lag[k] if k in lag else v) for k, v in arrays.items()}
                for arrays, lag in zip(payload.model, behind, strict=True)
            )
            return payload._replace(model=Model(*change))

        def update(
            server: Versions, uploads: Uploads, context: Context
        ) -> tuple[Versions, Mapping[str, Scalar]]:
            now, metrics = inner.update(server.now, uploads, context)
            slot = context.fields["next_slot"][0]
            earlier = jax.tree.map(
                lambda slots, new: slots.at[slot].set(jnp.asarray(new, slots.dtype)),
                server.earlier,
                _sent(now),
            )
            return Versions(now, earlier), metrics

        local, own = with_client(inner, lambda c: replace(c, down=c.down[0])), inner.client_model
        return replace(
            local,
            init_server=init_server,
            broadcast=broadcast,
            end=end,
            receive=receive,
            update=update,
            global_model=lambda server, context: inner.global_model(server.now, context),
            client_model=own and (lambda server, client: own(server.now, client)),
            adaptation=inner.adaptation
            and inner.adaptation.with_client(lambda c: replace(c, down=c.down.now)),
            diagnose=lambda server, context: inner.diagnose(server.now, context),
            schedule=schedule,
            plan_fields=arrivals.FIELDS,
            default_cohort=usual[1],
        )

    constants = {"concurrency": concurrency, "max_staleness": max_staleness, "staleness": staleness}
    checks = dict.fromkeys(defaults, non_negative)
    return structure(part, wrap, constants, {**defaults, **given}, checks)


def _sent(server: Server) -> Server:
    """The part of a state that a broadcast can depend on."""
    return server._replace(optimizer=None)
