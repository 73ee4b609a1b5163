"""LEAF's models of text. Each takes token ids, [rows, length]."""

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_sim.models.dense import GLOROT
from fedjax_sim.models.lstm import Lstm
from fedjax_sim.models.spec import UNKNOWN, ModelSpec

_FIRST_WORD = UNKNOWN + 1


class LeafLstm(nnx.Module):
    """LEAF's Shakespeare model: two LSTMs of 256 units on an embedding of 8, read at the end."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(spec.num_tokens("leaf_lstm"), 8, embedding_init=GLOROT, rngs=rngs)
        self.lstm1 = Lstm(8, 256, rngs)
        self.lstm2 = Lstm(256, 256, rngs)
        self.head = nnx.Linear(256, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        features = self.lstm2(self.lstm1(self.embed(x.T)))[-1]
        return {"outputs": self.head(features), "features": features}


class BagLogReg(nnx.Module):
    """Logistic regression on the counts of words. Padding and unknown words have no weight."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        words = spec.num_tokens("bag_logreg", least=_FIRST_WORD + 1) - _FIRST_WORD
        self.head = nnx.Linear(words, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # The sum of a few rows of the kernel is its product with the counts, which are mostly 0.
        rows = jnp.take(self.head.kernel[...], x - _FIRST_WORD, axis=0, mode="clip")
        assert self.head.bias is not None
        return jnp.where((x >= _FIRST_WORD)[..., None], rows, 0).sum(axis=1) + self.head.bias[...]


class Sent140Lstm(nnx.Module):
    """LEAF's Sent140 model: two LSTMs of 100 units, read at the end by two linear layers.

    As in LEAF, the embedding is learned, and padding is read as unknown words.
    """

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        tokens = spec.num_tokens("sent140_lstm", least=_FIRST_WORD + 1) - UNKNOWN
        self.embed = nnx.Embed(tokens, 100, embedding_init=GLOROT, rngs=rngs)
        self.lstm1 = Lstm(100, 100, rngs)
        self.lstm2 = Lstm(100, 100, rngs)
        self.dense = nnx.Linear(100, 128, kernel_init=GLOROT, rngs=rngs)
        self.head = nnx.Linear(128, spec.num_outputs, kernel_init=GLOROT, rngs=rngs)

    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        embedded = self.embed(jnp.maximum(x.T - UNKNOWN, 0))
        features = self.dense(self.lstm2(self.lstm1(embedded))[-1])
        return {"outputs": self.head(features), "features": features}


class RedditLstm(nnx.Module):
    """LEAF's Reddit model: two LSTMs of 256 units that predict a token at every position."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(
            spec.num_tokens("reddit_lstm"), 256, embedding_init=_small, rngs=rngs
        )
        self.lstm1 = Lstm(256, 256, rngs, forget_bias=0.0, kernel_init=_small)
        self.lstm2 = Lstm(256, 256, rngs, forget_bias=0.0, kernel_init=_small)
        self.head = nnx.Linear(
            256, spec.num_outputs, kernel_init=_small, bias_init=_small, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.lstm2(self.lstm1(self.embed(x.T))).swapaxes(0, 1)
        return self.head(hidden.reshape(x.size, -1)).reshape(*x.shape, -1)


def _small(key: jax.Array, shape: tuple[int, ...], dtype: type = jnp.float32) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -0.1, 0.1)
