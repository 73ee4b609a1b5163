"""The reference model `transformer`, which is trained from scratch."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from flax import nnx

from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.architecture import Architecture, BlockNames, Names
from fedjax_sim.models.transformer.network import Transformer

_NAMES = Names(
    tokens="embed",
    blocks="blocks",
    block=BlockNames("norm1", ("query", "key", "value"), "output", "norm2", "up", "down"),
    final_norm="norm",
    classifier="head",
    next_token="head",
    lora_targets=("query", "value"),
)


class SmallTransformer(Transformer):
    """Two causal blocks of width 128, with four heads and rotary positions."""

    training_defaults: Mapping[str, Any] = MappingProxyType(
        {"client_optimizer": "adam", "client_lr": 1e-3}
    )

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        architecture = Architecture(
            family="transformer",
            names=_NAMES,
            vocab_size=spec.num_tokens("transformer"),
            max_positions=spec.input_shape[0],
            width=128,
            layers=2,
            heads=4,
            key_heads=4,
            head_width=32,
            mlp_width=512,
            activation="gelu_new",
            norm_epsilon=1e-5,
            causal=True,
            norm_first=True,
            rotary_base=10000.0,
        )
        super().__init__(architecture, spec, rngs)
