"""Tiny checkpoints with random weights, with the names and layouts of the published ones."""

import json

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from fedjax_sim.core.task import Examples, Model
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.pretrained import Pretrained

D, F, V, L, LAYERS = 8, 12, 20, 6, 2  # the width, the MLP's width, tokens, and the longest input
_SIZES = {
    "hidden_size": D,
    "intermediate_size": F,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "vocab_size": V,
    "max_position_embeddings": L,
}
CONFIGS = {
    "gpt2": {"n_embd": D, "n_head": 2, "n_layer": LAYERS, "n_positions": L, "vocab_size": V},
    "llama": _SIZES
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "rope_theta": 50},
    "bert": _SIZES,
    "roberta": _SIZES | {"max_position_embeddings": L + 2, "type_vocab_size": 1},
    "distilbert": {"dim": D, "hidden_dim": F, "n_layers": LAYERS, "n_heads": 2}
    | {"vocab_size": V, "max_position_embeddings": L},
    "vit": _SIZES | {"image_size": 4, "patch_size": 2},
}


def _biased(**layers):
    """The shapes of layers with a bias, given those of their weights."""
    return {
        f"{name}.{kind}": shape if kind == "weight" else shape[:1]
        for name, shape in layers.items()
        for kind in ("weight", "bias")
    }


def _under(prefix, shapes):
    prefixes = {prefix.replace("#", str(layer)) for layer in range(LAYERS)}
    return {one + name: shape for one in sorted(prefixes) for name, shape in shapes.items()}


def _bert(prefix, positions, types):
    tables = {"word": V, "position": positions, "token_type": types}
    block = {f"attention.self.{one}": (D, D) for one in ("query", "key", "value")}
    block |= {"attention.output.dense": (D, D), "attention.output.LayerNorm": (D,)}
    block |= {"intermediate.dense": (F, D), "output.dense": (D, F), "output.LayerNorm": (D,)}
    shapes = {f"embeddings.{one}_embeddings.weight": (rows, D) for one, rows in tables.items()}
    shapes |= _biased(**{"embeddings.LayerNorm": (D,)})
    return _under(prefix, shapes | _under("encoder.layer.#.", _biased(**block)))


def _gpt2():
    dense = {"attn.c_attn": (D, 3 * D), "attn.c_proj": (D, D)}
    dense |= {"mlp.c_fc": (D, 4 * D), "mlp.c_proj": (4 * D, D)}
    block = _biased(ln_1=(D,), ln_2=(D,)) | {f"{k}.weight": v for k, v in dense.items()}
    block |= {f"{name}.bias": shape[1:] for name, shape in dense.items()}
    shapes = {"wte.weight": (V, D), "wpe.weight": (L, D)} | _biased(ln_f=(D,))
    return _under("transformer.", shapes | _under("h.#.", block))


def _llama():
    block = {"self_attn.q_proj": (16, D), "self_attn.k_proj": (8, D), "self_attn.v_proj": (8, D)}
    block |= {"self_attn.o_proj": (D, 16), "input_layernorm": (D,)}
    block |= {"mlp.gate_proj": (F, D), "mlp.up_proj": (F, D), "mlp.down_proj": (D, F)}
    block |= {"post_attention_layernorm": (D,)}
    shapes = {"model.embed_tokens": (V, D), "model.norm": (D,), "lm_head": (V, D)}
    return {f"{k}.weight": v for k, v in (shapes | _under("model.layers.#.", block)).items()}


def _distilbert():
    block = {f"attention.{one}_lin": (D, D) for one in ("q", "k", "v", "out")}
    block |= {"ffn.lin1": (F, D), "ffn.lin2": (D, F)}
    block |= {"sa_layer_norm": (D,), "output_layer_norm": (D,)}
    embeddings = {"word_embeddings.weight": (V, D), "position_embeddings.weight": (L, D)}
    shapes = _under("embeddings.", embeddings | _biased(LayerNorm=(D,)))
    return _under("distilbert.", shapes | _under("transformer.layer.#.", _biased(**block)))


def _vit():
    block = {f"attention.attention.{one}": (D, D) for one in ("query", "key", "value")}
    block |= {"attention.output.dense": (D, D), "intermediate.dense": (F, D)}
    block |= {"output.dense": (D, F), "layernorm_before": (D,), "layernorm_after": (D,)}
    embeddings = {"cls_token": (1, 1, D), "position_embeddings": (1, 5, D)}
    embeddings |= _biased(**{"patch_embeddings.projection": (D, 3, 2, 2)})
    shapes = _under("embeddings.", embeddings) | _under("encoder.layer.#.", _biased(**block))
    return _under("vit.", shapes | _biased(layernorm=(D,))) | _biased(classifier=(5, D))


SHAPES = {
    "gpt2": _gpt2(),
    "llama": _llama(),
    "bert": _bert("bert.", L, 2) | _biased(**{"bert.pooler.dense": (D, D)}),
    "roberta": _bert("roberta.", L + 2, 1),
    "distilbert": _distilbert(),
    "vit": _vit(),
}


def tensors_of(family):
    rng = np.random.default_rng(0)
    return {k: rng.normal(0, 0.5, shape).astype(np.float32) for k, shape in SHAPES[family].items()}


def write_checkpoint(folder, family, tensors=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    values = {"model_type": family, **CONFIGS[family], **config}
    (folder / "config.json").write_text(json.dumps(values))
    tensors = tensors_of(family) if tensors is None else tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def inputs_of(family):
    """Three pictures, or three sequences of which two are padded."""
    rng = np.random.default_rng(1)
    if family == "vit":
        return rng.normal(size=(3, 4, 4, 3)).astype(np.float32)
    return np.where(np.arange(L) < [[L], [3], [1]], rng.integers(2, V, (3, L)), -1).astype(np.int32)


def load(name, x, outputs=3, task="multiclass", **spec):
    """The model of a checkpoint, for inputs such as `x`."""
    tokens = int(x.max()) + 1 if x.ndim == 2 else None
    spec = ModelSpec(
        input_shape=x.shape[1:], num_outputs=outputs, vocab_size=tokens, task=task, **spec
    )
    return Pretrained(str(name))(spec, nnx.Rngs(0))


def data_of(family, task):
    """Two clients with the rows of `inputs_of`, for three classes or for the next token."""
    x = np.concatenate([inputs_of(family).clip(0)] * 2)
    y = np.roll(x, -1, axis=1) if task == "next_token" else np.arange(6) % 3
    split = Split({"x": x, "y": y.astype(np.int32)}, np.array([0, 3, 6]))
    return FederatedData(
        splits={"train": split, "test": split},
        client_ids=np.array(["a", "b"]),
        num_classes=V if task == "next_token" else 3,
    )


def trained(task):
    """A model in which every array that trains, and so each B, is far from its start."""
    rng, params = np.random.default_rng(2), jax.eval_shape(task.init, jax.random.key(0)).params
    return Model({k: rng.normal(0, 0.3, v.shape).astype(np.float32) for k, v in params.items()}, {})


def logits(task, model, x):
    def forward(task, model):
        return task.apply(model, Examples({"x": x}, jax.random.key(0)), train=False).outputs

    return np.asarray(jax.jit(forward)(task, model))
