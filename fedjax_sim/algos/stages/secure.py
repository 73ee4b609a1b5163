"""Secure aggregation's arithmetic, bytes and threshold. Its masks cancel, so none are drawn."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.compose.hooks import Server
from fedjax_sim.algos.compose.part import equal_weight
from fedjax_sim.algos.stages import stage
from fedjax_sim.algos.stages.codecs import pack
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm, Aside, Unweighted, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Federation
from fedjax_sim.core.hparams import positive
from fedjax_sim.core.plan import Charges
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count, check_whole
from fedjax_sim.core.trees import Scalar, Tree

_NAME, _WORD = "secure_aggregation", 32


def secure_aggregation(
    *,
    cohort: int | None = None,
    bits: int = 22,
    range: float | Schedule = 8.0,
    threshold: int | None = None,
) -> Algorithm:
    """The server learns only a sum of whole numbers, and only if enough clients survive.

    A client weights its update by its share of the largest weight, clips each entry to
    [-range, range], and rounds it at random to one of Q + 1 levels, with Q = 2^bits. The server
    sums those modulo 2^32. "secure_clipped" is the share of a client's entries out of range.

    Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning",
    CCS 2017.

    Args:
        cohort: m, the most updates in a sum, and the default `clients_per_round`. An entry then
            travels in ceil(log2(m * Q + 1)) bits, and otherwise in 32.
        bits: Sets the levels.
        range: c, the largest entry.
        threshold: With fewer updates than this a round is lost, and changes no state. By default it
            is more than half of `clients_per_round`.

    >>> secure_aggregation(cohort=10, bits=16).name
    'fedavg+secure_aggregation(bits=16, cohort=10)'
    """
    check_whole("secure_bits", bits, least=1, most=24)
    check_count("cohort", cohort, least=1)
    check_count("secure_threshold", threshold, least=1)
    half, room = 2 ** (bits - 1), (2**_WORD - 1) // 2**bits
    most, width = cohort or room, (cohort * 2**bits).bit_length() if cohort else _WORD

    def check_room(count: int) -> None:
        if count > room:
            raise UsageError(
                f"A sum of {count:,} updates of {bits} bits could overflow {_WORD} bits. Lower "
                f"secure_bits to {_WORD - count.bit_length()}."
            )
        if count > most:
            raise UsageError(f"secure_aggregation has room for a cohort of {most}, not {count}.")

    def charge(federation: Federation, round: int, star: Charges) -> Charges:
        delivered = star.by_client["delivered"]
        check_room(max(federation.count, int(delivered.sum())))
        if (least := threshold or federation.count // 2 + 1) > federation.count:
            raise UsageError(
                f"secure_threshold is {least}, which no cohort of {federation.count} can meet."
            )
        survived = delivered & (delivered.sum() >= least)
        return star._replace(by_client=star.by_client | {"delivered": survived})

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        if not isinstance(method, Composed):
            stage.refuse(_NAME, method, "it is defined only for federated averaging")
        if inner.needs_each:
            stage.refuse(_NAME, inner, "its server reads single updates, which a secure sum hides")
        if inner.receive is not method.receive:
            stage.refuse(_NAME, inner, "each client has its own encoding, so no sum can be decoded")
        is_equal = any(part.weight is equal_weight for part in method.parts)

        def step(context: Context) -> jax.Array:
            """A level's width, in units of weight times update."""
            heaviest = 1 if is_equal else int(context.roster.sizes.max())
            return heaviest * context.hparams["secure_range"] / half

        def end(carry: Tree, client: Client) -> Upload:
            upload = inner.end(carry, client)
            message = stage.as_floats(upload.message)
            if not (arrays := stage.update_arrays(message)):
                stage.refuse(_NAME, method, "it sends no update")
            exact = ravel_pytree(arrays)[0] * (upload.weight / step(client))
            below = jnp.floor(within := jnp.clip(exact, -half, half))
            up = jax.random.uniform(keys.derive(client.key, _NAME), exact.shape) < within - below
            levels = (below.astype(jnp.int32) + up + half).astype(jnp.uint32)
            # The bits are what is charged. Unpacking them again would only take time.
            rest = stage.with_update_arrays(message, [None] * len(arrays))
            metrics = {**upload.metrics, "secure_clipped": (within != exact).mean()}
            return upload._replace(
                message=(rest, pack(levels, width), Aside(levels)), metrics=metrics
            )

        def update(
            server: Server, uploads: Uploads, context: Context
        ) -> tuple[Server, Mapping[str, Scalar]]:
            rest, (total,) = uploads.sum
            centred = total - uploads.delivered.astype(jnp.uint32) * half
            weighted = lax.bitcast_convert_type(centred, jnp.int32) * step(context)
            like = {name: server.model.params[name] for name in rest.model.params}
            params = ravel_pytree(jax.tree.map(lambda a: a.astype(weighted.dtype), like))[1](
                weighted
            )
            decoded = rest._replace(model=rest.model._replace(params=params))
            return inner.update(server, uploads._replace(sum=decoded), context)

        return replace(
            inner,
            end=end,
            receive=lambda message, client: (message[0], Unweighted(message[2].value)),
            update=update,
            charge=charge,
            default_cohort=cohort or inner.default_cohort,
        )

    check_room(most)
    chosen = {"bits": bits, "cohort": cohort, "threshold": threshold}
    options = ", ".join(f"{name}={value}" for name, value in chosen.items() if value)
    hparams, checks = {"secure_range": range}, {"secure_range": positive}
    return stage.staged(stage.Stage(stage.Kind.SECURE_AGGREGATION, wrap, options, hparams, checks))
