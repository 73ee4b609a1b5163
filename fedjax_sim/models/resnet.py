"""Residual networks.

Beside its features, each offers "last_stage": that stage's input and output maps, and then the
same pair from a run at a quarter of its width, on slices of its own weights.
"""

from collections.abc import Callable
from functools import partial

import jax
from flax import nnx

from fedjax_sim.core.numerics import stop_local_gradient
from fedjax_sim.models.dense import TORCH, NamedOutputs
from fedjax_sim.models.norms import BatchStatisticsNorm
from fedjax_sim.models.spec import ModelSpec

_NARROW = 0.25  # FedAlign's width fraction
_KAIMING = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")  # as in torchvision


class ConvNorm(nnx.Module):
    """A convolution without bias, and its normalization."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        side: int,
        stride: int,
        *,
        norm: Callable[..., nnx.Module],
        initializer: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (side, side),
            stride,
            padding=side // 2,  # "SAME" would pad one side only where the stride is 2
            use_bias=False,
            kernel_init=initializer,
            rngs=rngs,
        )
        self.norm = norm(outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class BlockGroup(nnx.Module):
    """Basic residual blocks of one width. Only the first may change the shape of its input."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, depth: int, unit: Callable[..., ConvNorm]
    ) -> None:
        self.blocks = nnx.List(
            [Block(inputs, outputs, stride, unit)]
            + [Block(outputs, outputs, 1, unit) for _ in range(depth - 1)]
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return x


class Block(nnx.Module):
    """Two 3 x 3 convolutions, added to a shortcut."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, unit: Callable[..., ConvNorm]
    ) -> None:
        self.first = unit(inputs, outputs, 3, stride)
        self.second = unit(outputs, outputs, 3, 1)
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = None if same_shape else unit(inputs, outputs, 1, stride)

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(shortcut + self.second(nnx.relu(self.first(x))))


class ResNet(nnx.Module):
    """A stem, four stages of 64 to 512 channels, a global average and a dense layer."""

    depth: int  # blocks in a stage
    downsamples_early: bool  # a 7 x 7 stem of stride 2 with max-pooling, in place of a 3 x 3 one
    initializer: nnx.Initializer

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.image_shape = spec.image_shape("A ResNet")
        self.running = spec.running_statistics
        colours = self.image_shape[-1]
        self.stem = self._unit(rngs)(colours, 64, *((7, 2) if self.downsamples_early else (3, 1)))
        self.stage1 = BlockGroup(64, 64, 1, self.depth, self._unit(rngs))
        self.stage2 = BlockGroup(64, 128, 2, self.depth, self._unit(rngs))
        self.stage3 = BlockGroup(128, 256, 2, self.depth, self._unit(rngs))
        self.stage4 = self._last_stage(256, 512, rngs)
        self.head = nnx.Linear(512, spec.num_outputs, kernel_init=TORCH, rngs=rngs)

    def __call__(self, x: jax.Array) -> NamedOutputs:
        x = nnx.relu(self.stem(x.reshape(-1, *self.image_shape)))
        if self.downsamples_early:
            x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        before = self.stage3(self.stage2(self.stage1(x)))
        after = self.stage4(before)
        features = after.mean(axis=(1, 2))
        # Compilation drops this pair unless an algorithm reads it.
        inputs, outputs = (max(1, int(_NARROW * one.shape[-1])) for one in (before, after))
        narrow = stop_local_gradient(before[..., :inputs])
        return {
            "outputs": self.head(features),
            "features": features,
            "last_stage": (before, after, narrow, self._narrow_stage(inputs, outputs)(narrow)),
        }

    def norm(self, features: int, rngs: nnx.Rngs) -> nnx.Module:
        return BatchStatisticsNorm(features, rngs, running=self.running)

    def _unit(self, rngs: nnx.Rngs) -> Callable[..., ConvNorm]:
        return partial(ConvNorm, norm=self.norm, initializer=type(self).initializer, rngs=rngs)

    def _last_stage(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> BlockGroup:
        return BlockGroup(inputs, outputs, 2, self.depth, self._unit(rngs))

    def _narrow_stage(self, inputs: int, outputs: int) -> BlockGroup:
        """The last stage at a reduced width: each array is the leading slice of the full one."""
        stage = nnx.eval_shape(lambda: self._last_stage(inputs, outputs, nnx.Rngs(0)))
        graph, shapes = nnx.split(stage)
        corners = jax.tree.map(
            lambda shape, whole: whole[tuple(map(slice, shape.shape))],
            nnx.to_pure_dict(shapes),
            nnx.to_pure_dict(nnx.state(self.stage4)),
        )
        nnx.replace_by_pure_dict(shapes, corners)
        return nnx.merge(graph, shapes)


class ResNet10(ResNet):
    """FedNTD's ResNet-10, with batch normalization."""

    depth = 1
    downsamples_early = False
    initializer = TORCH


class ResNet18(ResNet):
    """FedInit's ResNet-18: the ImageNet layout, normalized in two groups of channels."""

    depth = 2
    downsamples_early = True
    initializer = _KAIMING

    def norm(self, features: int, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.GroupNorm(features, num_groups=2, epsilon=1e-5, rngs=rngs)
