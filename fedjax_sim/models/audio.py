"""The reference model of recordings."""

import jax
from flax import nnx

from fedjax_sim.core.errors import UsageError
from fedjax_sim.models.dense import GLOROT, NamedOutputs
from fedjax_sim.models.spec import ModelSpec

_CHANNELS = 64


class AudioCnn(nnx.Module):
    """Three convolutions along time with layer normalization, then each channel's maximum.

    Examples are [frames, bands], and the bands are the first convolution's channels. The maximum
    makes the size of the model independent of the length, and lets a sound come at any time.
    """

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        if len(spec.input_shape) != 2:
            raise UsageError(
                "audio_cnn needs recordings, or other examples of the shape (frames, bands). The "
                f"data's examples have the shape {spec.input_shape}."
            )
        self.conv1 = nnx.Conv(spec.input_shape[1], _CHANNELS, 5, strides=2, rngs=rngs)
        self.norm1 = nnx.LayerNorm(_CHANNELS, epsilon=1e-2, rngs=rngs)
        self.conv2 = nnx.Conv(_CHANNELS, _CHANNELS, 5, strides=2, rngs=rngs)
        self.norm2 = nnx.LayerNorm(_CHANNELS, epsilon=1e-2, rngs=rngs)
        self.conv3 = nnx.Conv(_CHANNELS, _CHANNELS, 5, strides=2, rngs=rngs)
        self.norm3 = nnx.LayerNorm(_CHANNELS, epsilon=1e-2, rngs=rngs)
        self.head = nnx.Linear(_CHANNELS, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> NamedOutputs:
        x = nnx.relu(self.norm1(self.conv1(x)))
        x = nnx.relu(self.norm2(self.conv2(x)))
        features = nnx.relu(self.norm3(self.conv3(x))).max(axis=1)
        return {"outputs": self.head(features), "features": features}
