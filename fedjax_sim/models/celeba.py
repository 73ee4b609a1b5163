"""LEAF's model for CelebA."""

import math

import jax
from flax import nnx

from fedjax_sim.models.dense import GLOROT
from fedjax_sim.models.norms import BatchStatisticsNorm
from fedjax_sim.models.spec import ModelSpec

_FILTERS, _BLOCKS = 32, 4


class _Block(nnx.Module):
    def __init__(self, channels: int, running: bool, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(channels, _FILTERS, (3, 3), kernel_init=GLOROT, rngs=rngs)
        self.norm = BatchStatisticsNorm(_FILTERS, rngs, epsilon=1e-3, running=running)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.conv(x))
        return nnx.relu(nnx.max_pool(x, (2, 2), strides=(2, 2), padding="SAME"))


class CelebaCnn(nnx.Module):
    """Four blocks of a 3 x 3 convolution, batch normalization and pooling, then a dense layer.

    As in LEAF, it trains on a batch's summed loss.
    """

    summed_loss = True

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.image_shape = height, width, channels = spec.image_shape("celeba_cnn")
        self.blocks = nnx.List(
            _Block(_FILTERS if i else channels, spec.running_statistics, rngs)
            for i in range(_BLOCKS)
        )
        features = math.ceil(height / 2**_BLOCKS) * math.ceil(width / 2**_BLOCKS) * _FILTERS
        self.head = nnx.Linear(features, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        x = x.reshape(-1, *self.image_shape)
        for block in self.blocks:
            x = block(x)
        features = x.reshape(len(x), -1)
        return {"outputs": self.head(features), "features": features}
