"""Reads the config.json of each family of checkpoints as an Architecture.

A key that is absent has the default that transformers gives it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.models.transformer.architecture import ACTIVATIONS, Architecture, BlockNames, Names

_MOST_LAYERS, _LARGEST_SIZE = 1000, 2**24


class _Config:
    """Gives the values of a config.json, and refuses those that the block cannot compute with."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = values, source

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int, most: int = _LARGEST_SIZE, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(f"{key} must be a whole number from {least} to {most}", value)
        return value

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(f"{key} must be a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, default, not default)

    def choice(self, key: str, default: Any, *others: Any) -> Any:
        if (value := self.get(key, default)) not in (default, *others):
            supported = " or ".join(dict.fromkeys(map(repr, (default, *others))))
            raise self.refusal(f"{key} is supported only as {supported}", value)
        return value

    def activation(self, key: str, default: str) -> str:
        return self.choice(key, default, *ACTIVATIONS)

    def attention(self, width: int, heads: int) -> dict[str, Any]:
        """The sizes of attention whose heads divide the width among them."""
        if width % heads:
            raise self.refusal(f"the number of heads must divide the width of {width}", heads)
        return {"width": width, "heads": heads, "key_heads": heads, "head_width": width // heads}

    def refusal(self, rule: str, value: Any) -> UsageError:
        return UsageError(f"In the config.json of {self.source}, {rule}, and it is {value!r}.")


def _gpt2(config: _Config) -> Architecture:
    config.choice("scale_attn_weights", True)
    config.choice("scale_attn_by_inverse_layer_idx", False)
    width = config.size("n_embd", 768)
    return Architecture(
        family="gpt2",
        names=Names(
            prefix="transformer.",
            tokens="transformer.wte",
            positions="transformer.wpe",
            blocks="transformer.h",
            block=BlockNames(
                "ln_1", ("attn.c_attn",), "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
            ),
            final_norm="transformer.ln_f",
            classifier="score",
            lora_targets=("c_attn",),
        ),
        **config.attention(width, config.size("n_head", 12)),
        layers=config.size("n_layer", 12, _MOST_LAYERS),
        mlp_width=config.size("n_inner", 4 * width),
        activation=config.activation("activation_function", "gelu_new"),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        causal=True,
        norm_first=True,
        classifier_bias=False,
        vocab_size=config.size("vocab_size", 50257),
        max_positions=config.size("n_positions", 1024),
        tied=config.flag("tie_word_embeddings", True),
    )


def _llama(config: _Config) -> Architecture:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    key_heads = config.size("num_key_value_heads", heads)
    head_width = config.size("head_dim", width // heads)
    if heads % key_heads:
        raise config.refusal(f"num_key_value_heads must divide the {heads} heads", key_heads)
    if head_width % 2:
        raise config.refusal("the width of a head must be even", head_width)
    bias = config.flag("attention_bias", False)
    return Architecture(
        family="llama",
        names=Names(
            prefix="model.",
            tokens="model.embed_tokens",
            blocks="model.layers",
            block=BlockNames(
                attention_norm="input_layernorm",
                query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                attention_output="self_attn.o_proj",
                mlp_norm="post_attention_layernorm",
                gate="mlp.gate_proj",
                up="mlp.up_proj",
                down="mlp.down_proj",
            ),
            final_norm="model.norm",
            classifier="score",
            lora_targets=("q_proj", "v_proj"),
        ),
        width=width,
        layers=config.size("num_hidden_layers", 32, _MOST_LAYERS),
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        mlp_width=config.size("intermediate_size", 11008),
        activation=config.activation("hidden_act", "silu"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        causal=True,
        norm_first=True,
        rms_norm=True,
        query_key_value_bias=bias,
        attention_output_bias=bias,
        mlp_bias=config.flag("mlp_bias", False),
        classifier_bias=False,
        rotary_base=_rotary_base(config),
        vocab_size=config.size("vocab_size", 32000),
        max_positions=config.size("max_position_embeddings", 2048),
        tied=config.flag("tie_word_embeddings", False),
    )


def _rotary_base(config: _Config) -> float:
    """transformers 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
    given = config.values.get("rope_scaling") or config.get("rope_parameters", {})
    kind = given.get("rope_type", given.get("type", "default")) if type(given) is dict else given
    if kind != "default":
        raise UsageError(
            f"{config.source} scales its rotary positions by the rule {kind!r}, which is not "
            "supported. Choose a checkpoint without rope_scaling, such as SmolLM2."
        )
    rotary = _Config({**config.values, **given}, config.source)
    rotary.choice("partial_rotary_factor", 1)
    return rotary.number("rope_theta", 10000)


def _bert_sizes(config: _Config) -> dict[str, Any]:
    return config.attention(
        config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    ) | {
        "layers": config.size("num_hidden_layers", 12, _MOST_LAYERS),
        "mlp_width": config.size("intermediate_size", 3072),
        "activation": config.activation("hidden_act", "gelu"),
        "norm_epsilon": config.number("layer_norm_eps", 1e-12),
    }


def _bert(config: _Config, prefix: str = "bert.", vocab_size: int = 30522) -> Architecture:
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    return Architecture(
        family="bert",
        names=Names(
            prefix=prefix,
            tokens=f"{prefix}embeddings.word_embeddings",
            positions=f"{prefix}embeddings.position_embeddings",
            token_types=f"{prefix}embeddings.token_type_embeddings",
            embedding_norm=f"{prefix}embeddings.LayerNorm",
            blocks=f"{prefix}encoder.layer",
            block=BlockNames(
                attention_norm="attention.output.LayerNorm",
                query_key_value=tuple(f"attention.self.{one}" for one in ("query", "key", "value")),
                attention_output="attention.output.dense",
                mlp_norm="output.LayerNorm",
                up="intermediate.dense",
                down="output.dense",
            ),
            pooler=f"{prefix}pooler.dense",
            classifier="classifier",
            lora_targets=("query", "value"),
        ),
        **_bert_sizes(config),
        vocab_size=config.size("vocab_size", vocab_size),
        token_types=config.size("type_vocab_size", 2),
        max_positions=config.size("max_position_embeddings", 512),
        padding_id=0,
    )


def _roberta(config: _Config) -> Architecture:
    bert, padding = _bert(config, "roberta.", 50265), config.size("pad_token_id", 1, least=0)
    return replace(
        bert,
        family="roberta",
        names=bert.names._replace(pooler="classifier.dense", classifier="classifier.out_proj"),
        first_position=padding + 1,
        max_positions=bert.max_positions - padding - 1,
        padding_id=padding,
    )


def _distilbert(config: _Config) -> Architecture:
    return Architecture(
        family="distilbert",
        names=Names(
            prefix="distilbert.",
            tokens="distilbert.embeddings.word_embeddings",
            positions="distilbert.embeddings.position_embeddings",
            embedding_norm="distilbert.embeddings.LayerNorm",
            blocks="distilbert.transformer.layer",
            block=BlockNames(
                attention_norm="sa_layer_norm",
                query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
                attention_output="attention.out_lin",
                mlp_norm="output_layer_norm",
                up="ffn.lin1",
                down="ffn.lin2",
            ),
            pooler="pre_classifier",
            classifier="classifier",
            lora_targets=("q_lin", "v_lin"),
        ),
        **config.attention(config.size("dim", 768), config.size("n_heads", 12)),
        layers=config.size("n_layers", 6, _MOST_LAYERS),
        mlp_width=config.size("hidden_dim", 3072),
        activation=config.activation("activation", "gelu"),
        norm_epsilon=1e-12,
        pooler_activation="relu",
        vocab_size=config.size("vocab_size", 30522),
        max_positions=config.size("max_position_embeddings", 512),
        padding_id=0,
    )


def _vit(config: _Config) -> Architecture:
    side, patch = config.size("image_size", 224), config.size("patch_size", 16)
    if side % patch:
        raise config.refusal(f"patch_size must divide the image_size of {side}", patch)
    return Architecture(
        family="vit",
        names=Names(
            prefix="vit.",
            patches="vit.embeddings.patch_embeddings.projection",
            class_token="vit.embeddings.cls_token",
            positions="vit.embeddings.position_embeddings",
            blocks="vit.encoder.layer",
            block=BlockNames(
                attention_norm="layernorm_before",
                query_key_value=tuple(
                    f"attention.attention.{one}" for one in ("query", "key", "value")
                ),
                attention_output="attention.output.dense",
                mlp_norm="layernorm_after",
                up="intermediate.dense",
                down="output.dense",
            ),
            final_norm="vit.layernorm",
            classifier="classifier",
            lora_targets=("query", "value"),
        ),
        **_bert_sizes(config),
        norm_first=True,
        query_key_value_bias=config.flag("qkv_bias", True),
        image_shape=(side, side, config.size("num_channels", 3)),
        patch_size=patch,
    )


FAMILIES: dict[str, Callable[[_Config], Architecture]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "distilbert": _distilbert,
    "vit": _vit,
}


def architecture_of(values: Mapping[str, Any], source: str = "the checkpoint") -> Architecture:
    """The Architecture that the content of a config.json describes. `source` is for messages."""
    config, family = _Config(values, source), str(values.get("model_type"))
    if family not in FAMILIES:
        raise UsageError(
            f"The architecture of {source}, {family!r}, is not supported, and a checkpoint's own "
            f"code is never run. The model_type must be one of: {', '.join(FAMILIES)}."
        )
    if values.get("quantization_config"):
        raise UsageError(f"{source} is quantized, which is not supported. Choose its original.")
    config.choice("add_cross_attention", False)
    architecture = FAMILIES[family](config)
    padding = config.get("pad_token_id", architecture.padding_id)
    return replace(
        architecture,
        padding_id=padding if isinstance(padding, int) else None,
        init_std=config.number("initializer_range", 0.02),
    )
