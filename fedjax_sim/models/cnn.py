"""Reference convolutional models. They use stock layers; the engine makes those fast."""

import jax
from flax import nnx

from fedjax_sim.models.dense import GLOROT, TORCH, NamedOutputs
from fedjax_sim.models.spec import ModelSpec


def _pooled(x: jax.Array, *convolutions: nnx.Conv) -> jax.Array:
    """Each convolution with ReLU and 2 x 2 max-pooling, then flattened."""
    for conv in convolutions:
        # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
        x = nnx.relu(nnx.max_pool(conv(x), (2, 2), strides=(2, 2)))
    return x.reshape(len(x), -1)


class LeafCnn(nnx.Module):
    """LEAF's FEMNIST model: two 5 x 5 convolutions with pooling, then two dense layers."""

    kernel = (5, 5)
    channels = (32, 64)
    hidden = 2048
    initializer = staticmethod(GLOROT)

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.image_shape = height, width, colours = spec.image_shape("This CNN", least=4)
        first, second = self.channels
        init = self.initializer
        self.conv1 = nnx.Conv(colours, first, self.kernel, kernel_init=init, rngs=rngs)
        self.conv2 = nnx.Conv(first, second, self.kernel, kernel_init=init, rngs=rngs)
        features = (height // 4) * (width // 4) * second
        self.dense = nnx.Linear(features, self.hidden, kernel_init=init, rngs=rngs)
        self.head = nnx.Linear(self.hidden, spec.num_outputs, kernel_init=init, rngs=rngs)

    def __call__(self, x: jax.Array) -> NamedOutputs:
        x = _pooled(x.reshape(-1, *self.image_shape), self.conv1, self.conv2)
        features = nnx.relu(self.dense(x))
        return {"outputs": self.head(features), "features": features}


class FedAvgCnn(LeafCnn):
    """The FedAvg paper's CNN, which FedNTD and TraMark use too: LEAF's, with 512 hidden units."""

    hidden = 512


class SmallCnn(LeafCnn):
    """Two 3 x 3 convolutions of 16 and 32 channels with pooling, then 500 hidden units."""

    kernel = (3, 3)
    channels = (16, 32)
    hidden = 500
    initializer = staticmethod(TORCH)


class MoonCnn(nnx.Module):
    """MOON's CIFAR-10 model: a LeNet encoder, a projection head, and a classifier on that.

    Its features are the projection head's 256 outputs.
    """

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.image_shape = height, width, colours = spec.image_shape("MOON's CNN", least=16)
        self.conv1 = nnx.Conv(colours, 6, (5, 5), padding="VALID", kernel_init=TORCH, rngs=rngs)
        self.conv2 = nnx.Conv(6, 16, (5, 5), padding="VALID", kernel_init=TORCH, rngs=rngs)
        features = (height // 4 - 3) * (width // 4 - 3) * 16
        self.dense1 = nnx.Linear(features, 120, kernel_init=TORCH, rngs=rngs)
        self.dense2 = nnx.Linear(120, 84, kernel_init=TORCH, rngs=rngs)
        self.projection1 = nnx.Linear(84, 84, kernel_init=TORCH, rngs=rngs)
        self.projection2 = nnx.Linear(84, 256, kernel_init=TORCH, rngs=rngs)
        self.head = nnx.Linear(256, spec.num_outputs, kernel_init=TORCH, rngs=rngs)

    def __call__(self, x: jax.Array) -> NamedOutputs:
        x = _pooled(x.reshape(-1, *self.image_shape), self.conv1, self.conv2)
        for dense in (self.dense1, self.dense2, self.projection1):
            x = nnx.relu(dense(x))
        features = self.projection2(x)
        return {"outputs": self.head(features), "features": features}
