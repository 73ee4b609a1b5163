"""Reference models of dense layers."""

from typing import Any

import jax
from flax import nnx

from fedjax_sim.models.spec import ModelSpec

GLOROT = nnx.initializers.glorot_uniform()  # TensorFlow's default, and so LEAF's
# PyTorch's default for weights: uniform within 1 / sqrt(fan_in).
TORCH = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

NamedOutputs = dict[str, Any]
"""A model's "outputs", and one entry for each capability that it offers."""


class LogReg(nnx.Module):
    """One dense layer: logistic regression, or linear regression for a regression task."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.head = nnx.Linear(spec.num_features, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(x.reshape(len(x), -1))


class LeafLogReg(LogReg):
    """LEAF's model for its synthetic set: sigmoid outputs taken as logits, and a summed loss."""

    summed_loss = True

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.sigmoid(super().__call__(x))


class Mlp(nnx.Module):
    """The FedAvg paper's "2NN": two hidden layers of 200 units."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.dense1 = nnx.Linear(spec.num_features, 200, kernel_init=GLOROT, rngs=rngs)
        self.dense2 = nnx.Linear(200, 200, kernel_init=GLOROT, rngs=rngs)
        self.head = nnx.Linear(200, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> NamedOutputs:
        x = nnx.relu(self.dense1(x.reshape(len(x), -1)))
        features = nnx.relu(self.dense2(x))
        return {"outputs": self.head(features), "features": features}
