"""A whole model that a client keeps between rounds, once it has trained one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.core import trees
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model, Params


class StoredModel(NamedTuple):
    """A client's model, or a placeholder of the same shapes until the client has one."""

    model: Model  # zeros until it is set
    is_set: jax.Array

    @classmethod
    def of(cls, model: Model) -> "StoredModel":
        """The state of a client that has trained `model`."""
        return cls(model, jnp.array(True))

    @classmethod
    def empty(cls, params: Params, context: Context) -> "StoredModel":
        """The state of a client that has not taken part: a part's `init_client`."""
        shapes = jax.eval_shape(context.task.init, context.key)
        return cls(trees.zeros_like(shapes), jnp.array(False))

    def or_else(self, fallback: Model) -> Model:
        """The stored model, or `fallback` if there is none."""
        return trees.where(self.is_set, self.model, fallback)
