"""A Transformer of any family, with the head that a task needs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_sim.core.errors import UsageError
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.architecture import ACTIVATIONS, Architecture
from fedjax_sim.models.transformer.block import Block, Layers, dense, norm


class Transformer(Layers):
    """Takes token ids, [rows, length], or pictures, [rows, height, width, channels].

    Padding fills the end of a sequence, with negative ids or with the padding id. A causal model
    classifies by the last real token, and any other by the first.
    """

    def __init__(self, architecture: Architecture, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        _check_fit(architecture, spec)
        self.architecture = a = architecture
        self.predicts_tokens = spec.task == "next_token"
        self.padding_id = a.padding_id if spec.padding_id is None else spec.padding_id
        names, init = a.names, nnx.initializers.normal(a.init_std)
        self.lora_targets = names.lora_targets
        if names.patches:
            self._add_picture_embeddings(init, rngs)
        else:
            self._add_token_embeddings(init, rngs)
        self.put(names.blocks, nnx.List([Block(a, init, rngs) for _ in range(a.layers)]))
        for path in filter(None, (names.embedding_norm, names.final_norm)):
            self.put(path, norm(a, rngs))
        if not self.predicts_tokens:
            if names.pooler:
                self.put(names.pooler, dense(a.width, a.width, True, init, rngs))
            classifier = dense(a.width, spec.num_outputs, a.classifier_bias, init, rngs)
            self.put(names.classifier, classifier)
        elif not a.tied:
            self.put(names.next_token, dense(a.width, spec.num_outputs, False, init, rngs))

    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        a, names = self.architecture, self.architecture.names
        real = None
        if names.patches:
            hidden = self._embed_pictures(x)
        else:
            real = (x >= 0) & (x != (-1 if self.padding_id is None else self.padding_id))
            hidden = self._embed_tokens(x)
        if names.embedding_norm:
            hidden = self.at(names.embedding_norm)(hidden)
        for block in self.at(names.blocks):
            # No token of a causal model sees the padding, which comes after it.
            hidden = _run_block(*nnx.split(block), hidden, None if a.causal else real)
        if not self.predicts_tokens:
            hidden = _last_real(hidden, real) if a.causal and real is not None else hidden[:, 0]
        if names.final_norm:
            hidden = self.at(names.final_norm)(hidden)
        if self.predicts_tokens:
            return {"outputs": self._token_logits(hidden)}
        if names.pooler:
            hidden = ACTIVATIONS[a.pooler_activation](self.at(names.pooler)(hidden))
        return {"outputs": self.at(names.classifier)(hidden), "features": hidden}

    def _add_token_embeddings(self, init: Any, rngs: nnx.Rngs) -> None:
        a, names = self.architecture, self.architecture.names
        for path, rows in (
            (names.tokens, a.vocab_size),
            (names.positions, a.first_position + a.max_positions),
            (names.token_types, a.token_types),
        ):
            if path:
                self.put(path, nnx.Embed(rows, a.width, embedding_init=init, rngs=rngs))

    def _add_picture_embeddings(self, init: Any, rngs: nnx.Rngs) -> None:
        a, names = self.architecture, self.architecture.names
        (height, width, channels), side = a.image_shape, a.patch_size
        for path, shape in (
            (f"{names.patches}.weight", (a.width, channels, side, side)),
            (f"{names.patches}.bias", (a.width,)),
            (f"{names.class_token}", (1, 1, a.width)),
            (f"{names.positions}", (1, 1 + (height // side) * (width // side), a.width)),
        ):
            self.put(path, nnx.Param(init(rngs.params(), shape, jnp.float32)))

    def _table(self, path: str | None) -> jax.Array:
        assert path is not None
        return jnp.asarray(self.at(path).embedding.get_value())

    def _embed_tokens(self, x: jax.Array) -> jax.Array:
        a, names = self.architecture, self.architecture.names
        # Activations are floats of the default type, in whatever type the weights are stored.
        hidden = jnp.take(self._table(names.tokens), x, axis=0, mode="clip").astype(float)
        if names.positions:
            hidden += self._table(names.positions)[a.first_position :][: x.shape[1]]
        if names.token_types:
            hidden += self._table(names.token_types)[0]
        return hidden

    def _embed_pictures(self, x: jax.Array) -> jax.Array:
        a, names = self.architecture, self.architecture.names
        (height, width, channels), side = a.image_shape, a.patch_size
        patches = x.reshape(len(x), height // side, side, width // side, side, channels)
        projection = self.at(f"{names.patches}")
        hidden = jnp.einsum("rhiwjc,dcij->rhwd", patches.astype(float), projection.weight[...])
        hidden = hidden.reshape(len(x), -1, a.width) + projection.bias[...]
        first = jnp.broadcast_to(self.at(f"{names.class_token}")[...], (len(x), 1, a.width))
        return jnp.concatenate([first, hidden], axis=1) + self.at(f"{names.positions}")[...]

    def _token_logits(self, hidden: jax.Array) -> jax.Array:
        names = self.architecture.names
        if self.architecture.tied:
            return jnp.einsum("rld,vd->rlv", hidden, self._table(names.tokens))
        return self.at(names.next_token)(hidden)


@jax.jit(static_argnums=0)
def _run_block(graph: Any, state: nnx.State, x: jax.Array, real: jax.Array | None) -> jax.Array:
    """Equal blocks share one trace, which JAX then differentiates and lowers once.

    A scan would also compile once, but it copies each layer's weights out of a stack in each step.
    """
    return nnx.merge(graph, state)(x, real)


def _last_real(hidden: jax.Array, real: jax.Array) -> jax.Array:
    last = jnp.where(real, jnp.arange(real.shape[1]), 0).max(axis=1)
    return jnp.take_along_axis(hidden, last[:, None, None], axis=1)[:, 0]


def _check_fit(architecture: Architecture, spec: ModelSpec) -> None:
    model = f"This {architecture.family} model"
    if spec.task == "next_token" and not architecture.causal:
        raise UsageError(
            f"{model} sees its whole input at once, so it cannot predict the next token. Give it "
            "labels to classify, or choose a GPT-2 or a Llama."
        )
    if architecture.names.patches:
        shape = architecture.image_shape
        if spec.input_shape not in (shape, shape[:2] if shape[2] == 1 else shape):
            raise UsageError(
                f"{model} takes pictures of shape {shape}, as (height, width, channels). The "
                f"data's examples have the shape {spec.input_shape}."
            )
        return
    if (tokens := spec.num_tokens(model, least=1)) > architecture.vocab_size:
        raise UsageError(
            f"{model} knows {architecture.vocab_size} tokens, and the data has {tokens}. Use the "
            "model's own tokenizer."
        )
    if (length := math.prod(spec.input_shape)) > architecture.max_positions:
        raise UsageError(
            f"{model} takes at most {architecture.max_positions} tokens, and the data's sequences "
            f"have {length}. Choose a smaller sequence_length."
        )
