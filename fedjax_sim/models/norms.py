"""Normalization layers that keep no state."""

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_sim.models.masking import batch_mask


class BatchStatisticsNorm(nnx.Module):
    """Batch normalization by the batch's own statistics, in evaluation as in training.

    It has no running averages, so a client sends only its scale and bias. Features are on the last
    axis. Padded rows are left out of the statistics.
    """

    def __init__(self, features: int, rngs: nnx.Rngs, epsilon: float = 1e-5) -> None:
        del rngs  # nothing is drawn; it is taken so that this layer can stand in for Flax's
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(features))
        self.bias = nnx.Param(jnp.zeros(features))

    def __call__(self, x: jax.Array) -> jax.Array:
        axes = tuple(range(x.ndim - 1))
        # The mask is the same along a row, so one entry of each is enough.
        mask = batch_mask(x[(slice(None), *[slice(1)] * (x.ndim - 1))])

        def mean(values: jax.Array) -> jax.Array:
            if mask is None:
                return values.mean(axes)
            count = jnp.maximum(mask.sum(), 1) * (x[0].size // x.shape[-1])
            return jnp.where(mask, values, 0).sum(axes) / count

        centred = x - mean(x)
        gain = self.scale[...] * jax.lax.rsqrt(mean(jnp.square(centred)) + self.epsilon)
        return centred * gain + self.bias[...]
