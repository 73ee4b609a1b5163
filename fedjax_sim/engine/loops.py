"""A loop whose length is traced, and that can still be differentiated."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.core.trees import Tree


def loop(
    count: jax.Array, limit: int | None, body: Callable[..., Tree], start: Tree, inner: int = 1
) -> Tree:
    """`lax.fori_loop(0, count, body, start)`. With a static `limit` on `count` it has a gradient.

    The backward pass then keeps only the carry of each iteration, and computes the rest again.
    Without a limit, `count` is rounded up to a multiple of `inner`, and `body` must then do
    nothing past it.
    """
    if limit is None and inner > 1:

        def run_inner(at: jax.Array, so_far: Tree) -> Tree:
            return lax.fori_loop(0, inner, lambda i, carry: body(at * inner + i, carry), so_far)

        return lax.fori_loop(0, (count + inner - 1) // inner, run_inner, start)
    if limit is None:
        return lax.fori_loop(0, count, body, start)

    @partial(jax.checkpoint, prevent_cse=False)
    def iterate(so_far: Tree, number: jax.Array) -> tuple[Tree, None]:
        return lax.cond(number < count, partial(body, number), lambda same: same, so_far), None

    return lax.scan(iterate, start, jnp.arange(limit, dtype=count.dtype))[0]
