"""Gathers one client's batches on the device, in the fixed shapes of a compiled round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.core import trees
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client
from fedjax_sim.core.task import Examples
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import columns
from fedjax_sim.engine.batches import BatchPlan, Route
from fedjax_sim.engine.loops import loop
from fedjax_sim.engine.program import Program

Microbatch = Callable[[Any], tuple[Examples, jax.Array]]
"""A microbatch's number -> its examples, and their positions among the client's."""


@dataclass(frozen=True, eq=False)
class Feed:
    """The batches of one client in one pass.

    Attributes:
        data: The pass's split.
        order: The cohort's table of shuffled epochs.
        batches: The client's batch plan.
        widest: The largest batch in the client's chunk.
        differentiable: Whether loops need a static length.
    """

    program: Program
    route: Route
    client: Client
    data: columns.Columns
    order: Any
    batches: BatchPlan
    widest: Any
    differentiable: bool

    def microbatches(self, number: jax.Array) -> tuple[jax.Array, Microbatch]:
        """The size of a step's batch, and its microbatches. The step may be past the last."""
        route, batches, width = self.route, self.batches, self.route.microbatch
        epoch = lax.div(number, batches.steps_per_epoch.astype(number.dtype))
        done = (number - epoch * batches.steps_per_epoch) * batches.batch
        size = jnp.minimum(batches.batch, batches.drawn - done)
        if route.is_poisson:
            drawn, size = route.poisson_rows(batches, self.client, number)

        def microbatch(part: Any) -> tuple[Examples, jax.Array]:
            wanted = part * width + jnp.arange(width)
            own = done + jnp.minimum(wanted, size - 1)  # padding repeats the last real example
            if route.is_poisson:
                own = columns.take(drawn, own)
            elif route.shuffled:
                own = columns.take(self.order, batches.order_of(epoch) + own)
            stored = columns.gather(self.data, batches.first + own)
            # A microbatch past the end keeps one row, so that its means stay finite.
            mask = wanted < jnp.maximum(size, part * width + 1)
            return self.program.examples(route, stored, self.client, number, part, mask=mask), own

        return size, microbatch

    def batch(self, number: jax.Array) -> Batch:
        """A step's batch."""
        route, width = self.route, self.route.microbatch
        size, microbatch = self.microbatches(number)

        def total(function: Callable[[Examples], Tree]) -> Tree:
            if route.largest_batch <= width and not route.is_poisson:
                return function(microbatch(0)[0])
            term = jax.jit(lambda part: function(microbatch(part)[0]), inline=True)

            def add(part: jax.Array, so_far: Tree) -> Tree:
                return trees.where(part * width < size, trees.add(so_far, term(part)), so_far)

            parts = ((size if route.is_poisson else self.widest) + width - 1) // width
            most = route.largest_set if route.is_poisson else route.largest_batch
            limit = -(-most // width) if self.differentiable else None
            return loop(parts, limit, add, trees.zeros_like(jax.eval_shape(term, parts)))

        def others(steps: int) -> Batch:
            return self.batch(self.batches.following(number, steps))

        return Batch(self.client.task, size, total, others)
