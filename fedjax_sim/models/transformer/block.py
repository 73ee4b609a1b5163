"""The Transformer block of all families: attention, then an MLP, each added to its input."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fedjax_sim.models.transformer.architecture import ACTIVATIONS, Architecture


class Layers(nnx.Module):
    """A module whose layers lie at paths such as "attention.self.query", as in a checkpoint."""

    def put(self, path: str, layer: Any) -> None:
        first, _, rest = path.partition(".")
        if not rest:
            setattr(self, first, layer)
            return
        if not hasattr(self, first):
            setattr(self, first, Layers())
        getattr(self, first).put(rest, layer)

    def at(self, path: str) -> Any:
        return attrgetter(path)(self)


def dense(inputs: int, outputs: int, bias: bool, init: Any, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=init, rngs=rngs)


def norm(architecture: Architecture, rngs: nnx.Rngs) -> nnx.Module:
    width, epsilon = architecture.width, architecture.norm_epsilon
    if architecture.rms_norm:
        return nnx.RMSNorm(width, epsilon=epsilon, rngs=rngs)
    # The one-pass variance loses digits to the very large activations of trained models.
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class Block(Layers):
    """Maps [rows, length, width] to the same shape. `real`, [rows, length], marks the keys."""

    def __init__(self, architecture: Architecture, init: Any, rngs: nnx.Rngs) -> None:
        self.architecture = a = architecture
        names, widths = a.names.block, self._widths()
        fused = len(names.query_key_value) == 1
        for path, width in zip(
            names.query_key_value, [sum(widths)] if fused else widths, strict=True
        ):
            self.put(path, dense(a.width, width, a.query_key_value_bias, init, rngs))
        output = dense(widths[0], a.width, a.attention_output_bias, init, rngs)
        self.put(names.attention_output, output)
        for path in filter(None, (names.gate, names.up)):
            self.put(path, dense(a.width, a.mlp_width, a.mlp_bias, init, rngs))
        self.put(names.down, dense(a.mlp_width, a.width, a.mlp_bias, init, rngs))
        for path in (names.attention_norm, names.mlp_norm):
            self.put(path, norm(a, rngs))

    def __call__(self, x: jax.Array, real: jax.Array | None) -> jax.Array:
        names = self.architecture.names.block
        x = self._residual(x, lambda x: self._attention(x, real), names.attention_norm)
        return self._residual(x, self._mlp, names.mlp_norm)

    def _residual(
        self, x: jax.Array, branch: Callable[[jax.Array], jax.Array], norm_path: str
    ) -> jax.Array:
        normalize = self.at(norm_path)
        if self.architecture.norm_first:
            return x + branch(normalize(x))
        return normalize(x + branch(x))

    def _widths(self) -> list[int]:
        """Of all heads' queries, keys and values."""
        a = self.architecture
        return [heads * a.head_width for heads in (a.heads, a.key_heads, a.key_heads)]

    def _attention(self, x: jax.Array, real: jax.Array | None) -> jax.Array:
        a, (rows, length, _) = self.architecture, x.shape
        parts = [self.at(path)(x) for path in a.names.block.query_key_value]
        if len(parts) == 1:
            parts = jnp.split(parts[0], np.cumsum(self._widths())[:2], axis=-1)
        query, key, value = (part.reshape(rows, length, -1, a.head_width) for part in parts)
        if a.rotary_base:
            query, key = _rotated(query, a.rotary_base), _rotated(key, a.rotary_base)
        query = query.reshape(rows, length, a.key_heads, -1, a.head_width)
        scores = jnp.einsum("rqhgd,rkhd->rhgqk", query, key) / a.head_width**0.5
        lowest = jnp.finfo(scores.dtype).min  # finite, so that a row of padding stays finite too
        if a.causal:
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, lowest)
        if real is not None:
            scores = jnp.where(real[:, None, None, None, :], scores, lowest)
        mixed = jnp.einsum("rhgqk,rkhd->rqhgd", jax.nn.softmax(scores), value)
        return self.at(a.names.block.attention_output)(mixed.reshape(rows, length, -1))

    def _mlp(self, x: jax.Array) -> jax.Array:
        names, activate = self.architecture.names.block, ACTIVATIONS[self.architecture.activation]
        up = self.at(names.up)(x)
        hidden = activate(self.at(names.gate)(x)) * up if names.gate else activate(up)
        return self.at(names.down)(hidden)


def _rotated(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions on [rows, length, heads, width]. Coordinate k pairs with k + width / 2."""
    length, half = x.shape[1], x.shape[-1] // 2
    frequencies = base ** (-jnp.arange(half, dtype=x.dtype) / half)
    angles = jnp.arange(length)[:, None, None] * frequencies
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
