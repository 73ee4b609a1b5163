"""Attacks in which all faulty clients send one update, made from the round's honest ones."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from fedjax_sim.algos.compose.part import real_rows, single_uploads
from fedjax_sim.algos.stages import stage
from fedjax_sim.core import numerics
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.trees import Scalar, Tree

ATTACKS = ("alie", "ipm")


def alie_z(n: jax.Array, faulty: jax.Array) -> jax.Array:
    """The most deviations at which the attackers still have enough honest clients beyond them.

    >>> round(float(alie_z(25, 5)), 4), round(float(alie_z(25, 11)), 4)
    (0.2533, 1.0676)
    """
    honest = jnp.maximum(n - faulty, 2)
    supporters = jnp.clip(n // 2 + 1 - faulty, 1, honest - 1)
    return ndtri((honest - supporters) / honest)


def colluding(
    attack: str, inner: Algorithm, is_faulty: Callable[[jax.Array, Context], jax.Array]
) -> Algorithm:
    """`inner`, whose server gets the attack's vector in place of each faulty client's update."""

    def update(
        server: Tree, uploads: Uploads, context: Context
    ) -> tuple[Tree, Mapping[str, Scalar]]:
        each = single_uploads(uploads)
        is_real = real_rows(uploads)
        is_honest = is_real & ~is_faulty(each.clients, context)
        honest, scale = is_honest.sum(), context.hparams.get("fault_scale")
        if scale is None:
            scale = alie_z(uploads.delivered, uploads.delivered - honest)

        def attacked(rows: jax.Array) -> jax.Array:
            own = is_honest.reshape(-1, *[1] * (rows.ndim - 1))
            mean = jnp.where(own, rows, 0).sum(axis=0) / jnp.maximum(honest, 1)
            if attack == "ipm":
                return jnp.where(own, rows, -scale * mean)
            squares = jnp.where(own, jnp.square(rows - mean), 0).sum(axis=0)
            deviation = numerics.sqrt(squares / jnp.maximum(honest - 1, 1))
            return jnp.where(own, rows, mean + scale * deviation)

        arrays = list(map(attacked, stage.update_arrays(each.messages)))
        weights = jnp.where(is_real, each.weights, 0)
        sums = [jnp.tensordot(weights, rows, 1, precision="highest") for rows in arrays]
        each = each._replace(messages=stage.with_update_arrays(each.messages, arrays))
        total = stage.with_update_arrays(uploads.sum, sums)
        seen = uploads._replace(sum=total, each=each if inner.needs_each else None)
        return inner.update(server, seen, context)

    pads = inner.pads_each or not inner.needs_each
    return replace(inner, update=update, needs_each=True, pads_each=pads)
