"""Reference convolutional models. They use stock layers; the engine makes those fast."""

import jax
from flax import nnx

from fedjax_sim.models.dense import GLOROT
from fedjax_sim.models.spec import ModelSpec


class LeafCnn(nnx.Module):
    """LEAF's FEMNIST model: two 5 x 5 convolutions with pooling, then two dense layers."""

    hidden = 2048

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.image_shape = height, width, channels = spec.image_shape("This CNN", least=4)
        self.conv1 = nnx.Conv(channels, 32, (5, 5), kernel_init=GLOROT, rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (5, 5), kernel_init=GLOROT, rngs=rngs)
        features = (height // 4) * (width // 4) * 64
        self.dense = nnx.Linear(features, self.hidden, kernel_init=GLOROT, rngs=rngs)
        self.head = nnx.Linear(self.hidden, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, *self.image_shape)
        for conv in (self.conv1, self.conv2):
            # Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
            x = nnx.relu(nnx.max_pool(conv(x), (2, 2), strides=(2, 2)))
        return self.head(nnx.relu(self.dense(x.reshape(len(x), -1))))
