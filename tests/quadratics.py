"""Clients with the losses a_i |y - z_i|^2 / 2, whose optima are known exactly."""

import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs

CURVATURES = np.array([0.2, 1.0, 3.0, 0.5], "float32")
CENTRES = np.array([[4, -1], [0, 2], [-3, 1], [1, 5]], "float32")
OPTIMUM = np.average(CENTRES, 0, CURVATURES)


def problem():
    data = fs.FederatedData.from_arrays(CURVATURES[:, None], CENTRES, np.arange(4))
    model = fs.Function(lambda key: {"y": jnp.ones(2)}, lambda p, x: jnp.tile(p["y"], (len(x), 1)))

    def loss(outputs, examples):
        return examples.x[:, 0] * jnp.square(outputs - examples.y).sum(axis=1) / 2

    return data, fs.make_task(model, data, loss=loss)
