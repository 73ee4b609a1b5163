"""An LSTM layer whose time loops hold only the work that depends on the previous time step.

Left to autodiff, the backward loop adds a thin outer product into the whole weight gradient at
every time step. Here that gradient, like the projection of the inputs, is one large matrix product
outside the loop. The arithmetic is the same, and so are the FLOPs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_sim.models.dense import GLOROT


class Lstm(nnx.Module):
    """Maps [time, rows, inputs] to [time, rows, units], starting from a zero state.

    As in TensorFlow's BasicLSTMCell, there is one bias, the gates are in the order input, cell,
    forget, output, and `forget_bias` is a constant. Only reverse-mode derivatives are defined.
    """

    def __init__(
        self,
        inputs: int,
        units: int,
        rngs: nnx.Rngs,
        *,
        forget_bias: float = 1.0,
        kernel_init: nnx.Initializer = GLOROT,
    ) -> None:
        self.forget_bias = forget_bias
        # Drawn as one matrix, as TensorFlow does: Glorot's scale depends on the shape.
        kernel = kernel_init(rngs.params(), (inputs + units, 4 * units))
        self.input_kernel = nnx.Param(kernel[:inputs])
        self.recurrent_kernel = nnx.Param(kernel[inputs:])
        self.bias = nnx.Param(jnp.zeros(4 * units))

    def __call__(self, x: jax.Array) -> jax.Array:
        offset = jnp.repeat(jnp.array([0, 0, self.forget_bias, 0]), len(self.recurrent_kernel[...]))
        projected = x.reshape(-1, x.shape[-1]) @ self.input_kernel[...] + (self.bias[...] + offset)
        return _recur(projected.reshape(*x.shape[:2], -1), self.recurrent_kernel[...])


class _Step(NamedTuple):
    """What the backward pass needs of a time step. Each is [rows, units]."""

    i: jax.Array
    g: jax.Array
    f: jax.Array
    o: jax.Array
    cell_before: jax.Array
    tanh_cell: jax.Array  # of the new cell


_State = tuple[jax.Array, jax.Array]  # the cell and the hidden state


def _advance(before: jax.Array, gates: Sequence[jax.Array]) -> tuple[_State, _Step]:
    """One time step, from the cell before it and the inputs of the four gates."""
    i, g, f, o = gates
    i, g, f, o = nnx.sigmoid(i), jnp.tanh(g), nnx.sigmoid(f), nnx.sigmoid(o)
    cell = f * before + i * g
    tanh_cell = jnp.tanh(cell)
    return (cell, o * tanh_cell), _Step(i, g, f, o, before, tanh_cell)


def _unroll(projected: jax.Array, kernel: jax.Array) -> tuple[jax.Array, _Step]:
    return jax.lax.platform_dependent(
        projected, kernel, cpu=_unroll_by_gate, default=_unroll_joined
    )


def _unroll_by_gate(projected: jax.Array, kernel: jax.Array) -> tuple[jax.Array, _Step]:
    """On a CPU, a product for each gate takes less work than one for all four."""
    kernels = jnp.split(kernel, 4, axis=1)

    def step(state: _State, inputs: jax.Array) -> tuple[_State, tuple[jax.Array, _Step]]:
        before, hidden = state
        pairs = zip(jnp.split(inputs, 4, 1), kernels, strict=True)
        state, saved = _advance(before, [x + hidden @ w for x, w in pairs])
        return state, (state[1], saved)

    zeros = jnp.zeros_like(projected[0, :, : len(kernel)])
    return jax.lax.scan(step, (zeros, zeros), projected)[1]


def _unroll_joined(projected: jax.Array, kernel: jax.Array) -> tuple[jax.Array, _Step]:
    """An accelerator launches a kernel for each product, and for each array that a loop saves."""

    def step(state: _State, inputs: jax.Array) -> tuple[_State, tuple[jax.Array, jax.Array]]:
        before, hidden = state
        state, saved = _advance(before, jnp.split(inputs + hidden @ kernel, 4, 1))
        return state, (state[1], jnp.stack(saved))

    zeros = jnp.zeros_like(projected[0, :, : len(kernel)])
    hidden, saved = jax.lax.scan(step, (zeros, zeros), projected)[1]
    return hidden, _Step(*jnp.unstack(saved, axis=1))


@jax.custom_vjp
def _recur(projected: jax.Array, kernel: jax.Array) -> jax.Array:
    """The hidden states, given the inputs' share of the gates, [time, rows, 4 * units]."""
    return _unroll(projected, kernel)[0]


_Saved = tuple[jax.Array, jax.Array, _Step]


def _forward(projected: jax.Array, kernel: jax.Array) -> tuple[jax.Array, _Saved]:
    hidden, steps = _unroll(projected, kernel)
    return hidden, (kernel, hidden, steps)


def _backward(saved: _Saved, d_outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    kernel, hidden, steps = saved
    transposed = kernel.T

    def backward_step(
        later: tuple[jax.Array, jax.Array], now: tuple[jax.Array, _Step]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        d_output, (i, g, f, o, before, tanh_cell) = now
        d_hidden = later[1] + d_output
        d_cell = later[0] + d_hidden * o * (1 - tanh_cell**2)
        d_gates = jnp.concatenate(
            [
                d_cell * g * i * (1 - i),
                d_cell * i * (1 - g**2),
                d_cell * before * f * (1 - f),
                d_hidden * tanh_cell * o * (1 - o),
            ],
            axis=-1,
        )
        return (d_cell * f, d_gates @ transposed), d_gates

    zeros = jnp.zeros_like(hidden[0])
    _, d_gates = jax.lax.scan(backward_step, (zeros, zeros), (d_outputs, steps), reverse=True)
    # The state before the first step is zero, so that step adds nothing.
    return d_gates, jnp.tensordot(hidden[:-1], d_gates[1:], axes=((0, 1), (0, 1)))


_recur.defvjp(_forward, _backward)
