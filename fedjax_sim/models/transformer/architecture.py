"""The sizes, switches and layer names that tell one Transformer from another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


class BlockNames(NamedTuple):
    """The paths of a block's layers, within the block."""

    attention_norm: str
    query_key_value: tuple[str, ...]  # three layers, or one that computes all three
    attention_output: str
    mlp_norm: str
    up: str
    down: str
    gate: str | None = None


class Names(NamedTuple):
    """The paths of a model's layers, as transformers has them. A model lacks those left None."""

    blocks: str
    block: BlockNames
    classifier: str
    prefix: str = ""  # which the checkpoint of a model without a head leaves out
    tokens: str | None = None
    patches: str | None = None
    class_token: str | None = None
    positions: str | None = None
    token_types: str | None = None
    embedding_norm: str | None = None
    final_norm: str | None = None
    pooler: str | None = None  # a dense layer and an activation, before the classifier
    next_token: str = "lm_head"  # unless the logits are tied to the embedding
    lora_targets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A Transformer without its weights.

    Attributes:
        family: The `model_type` of a checkpoint's config.json.
        key_heads: Each serves `heads / key_heads` neighbouring query heads.
        causal: A position attends only to itself and to earlier ones.
        norm_first: Each branch normalizes its input. Otherwise the residual sum is normalized.
        rms_norm: Norms neither centre nor shift.
        rotary_base: Queries and keys are rotated by their position, at frequencies of this base.
        max_positions: The length of the longest input.
        first_position: The row of the position embedding that the first token takes.
        padding_id: The token that fills the end of a sequence, where the data names none.
        tied: The logits of the next token are products with the token embedding.
        image_shape: (height, width, channels), where the input is a picture.
        init_std: Of the normal distribution that new weights are drawn from.
    """

    family: str
    names: Names
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    mlp_width: int
    activation: str
    norm_epsilon: float
    causal: bool = False
    norm_first: bool = False
    rms_norm: bool = False
    query_key_value_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    classifier_bias: bool = True
    pooler_activation: str = "tanh"
    rotary_base: float | None = None
    vocab_size: int = 0
    token_types: int = 0
    max_positions: int = 0
    first_position: int = 0
    padding_id: int | None = None
    tied: bool = False
    image_shape: tuple[int, int, int] = (0, 0, 0)
    patch_size: int = 0
    init_std: float = 0.02

    def dense_layers(self) -> list[str]:
        """The paths of the blocks' dense layers, and then of those that a head may have."""
        names, block = self.names, self.names.block
        inner = (*block.query_key_value, block.attention_output, block.gate, block.up, block.down)
        paths = [f"{names.blocks}.{at}.{one}" for at in range(self.layers) for one in inner if one]
        return [*paths, *filter(None, (names.pooler, names.classifier, names.next_token))]
