"""A whole model that a client keeps between rounds, once it has trained one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Context
from fedjax_sim.core.task import Model, Params


class Kept(NamedTuple):
    model: Model  # zeros until it is set
    is_set: jax.Array

    @classmethod
    def of(cls, model: Model) -> "Kept":
        return cls(model, jnp.array(True))

    @classmethod
    def none(cls, params: Params, context: Context) -> "Kept":
        """The state of a client that has not taken part: a part's `init_client`."""
        shapes = jax.eval_shape(context.task.init, context.key)
        return cls(trees.zeros_like(shapes), jnp.array(False))

    def otherwise(self, fallback: Model) -> Model:
        """The kept model, or `fallback` if there is none."""
        return trees.where(self.is_set, self.model, fallback)
