"""The batch normalization of the reference models."""

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_sim.models.masking import batch_mask, uses_running_statistics

_MOMENTUM = 0.9


class BatchStatisticsNorm(nnx.Module):
    """Batch normalization that leaves out padded rows. Features are on the last axis.

    Evaluation uses running averages of the statistics. They start at zero and are divided by their
    running weight, as Adam's moments are, so they are right after a few steps. Without `running`
    the layer keeps none, and evaluation uses the batch's statistics too.
    """

    def __init__(
        self, features: int, rngs: nnx.Rngs, epsilon: float = 1e-5, running: bool = True
    ) -> None:
        del rngs  # nothing is drawn; it is taken so that this layer can stand in for Flax's
        self.epsilon, self.running = epsilon, running
        self.scale = nnx.Param(jnp.ones(features))
        self.bias = nnx.Param(jnp.zeros(features))
        if running:
            self.mean = nnx.BatchStat(jnp.zeros(features))
            self.var = nnx.BatchStat(jnp.zeros(features))
            self.weight = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.running and uses_running_statistics():
            is_trained = self.weight[...] > 0
            weight = jnp.where(is_trained, self.weight[...], 1)
            centred = x - self.mean[...] / weight
            variance = jnp.where(is_trained, jnp.maximum(self.var[...], 0) / weight, 1)
        else:
            centred, mean, variance = self._statistics(x)
            if self.running:
                for average, new in ((self.mean, mean), (self.var, variance), (self.weight, 1)):
                    moved = _MOMENTUM * average[...] + (1 - _MOMENTUM) * new
                    average.set_value(jax.lax.stop_gradient(moved))
        gain = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        return centred * gain + self.bias[...]

    @staticmethod
    def _statistics(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`x` less its mean, that mean, and the variance."""
        axes = tuple(range(x.ndim - 1))
        # The mask is the same along a row, so one entry of each is enough.
        mask = batch_mask(x[(slice(None), *[slice(1)] * (x.ndim - 1))])

        def mean(values: jax.Array) -> jax.Array:
            if mask is None:
                return values.mean(axes)
            count = jnp.maximum(mask.sum(), 1) * (x[0].size // x.shape[-1])
            return jnp.where(mask, values, 0).sum(axes) / count

        centre = mean(x)
        centred = x - centre
        return centred, centre, mean(jnp.square(centred))
