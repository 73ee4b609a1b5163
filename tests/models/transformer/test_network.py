"""The forward pass of each family, against a NumPy loop over the checkpoint's tensors."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import erf, expit, softmax

import fedjax_sim as fs
from fedjax_sim.core import trees
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.families import architecture_of
from fedjax_sim.models.transformer.network import Transformer
from fedjax_sim.models.transformer.small import SmallTransformer
from tests.models.transformer import checkpoints
from tests.models.transformer.checkpoints import LAYERS, V, inputs_of, load, write_checkpoint


def outputs(model, x):
    return np.asarray(nnx.jit(lambda model, x: model(x)["outputs"])(model, x))


def attend(queries, keys, values, heads, causal, turn=lambda head: head):
    """One sequence's attention, head by head and position by position."""
    queries = np.split(queries, heads, axis=1)
    count = keys.shape[1] // queries[0].shape[1]
    keys, values, mixed = np.split(keys, count, axis=1), np.split(values, count, axis=1), []
    for head, query in enumerate(map(turn, queries)):
        key, value = turn(keys[head * count // heads]), values[head * count // heads]
        ends = [at + 1 if causal else len(key) for at in range(len(key))]
        scores = [key[:end] @ one / np.sqrt(len(one)) for one, end in zip(query, ends, strict=True)]
        mixed.append([softmax(one) @ value[: len(one)] for one in scores])
    return np.concatenate(mixed, axis=1)


def layer_norm(t, name, x, epsilon):
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return unit * t[f"{name}.weight"] + t[f"{name}.bias"]


def gpt2(t, ids):
    def dense(name, x):
        return x @ t[f"{name}.weight"] + t[f"{name}.bias"]

    x = t["transformer.wte.weight"][ids] + t["transformer.wpe.weight"][: len(ids)]
    for at in (f"transformer.h.{layer}." for layer in range(LAYERS)):
        parts = np.split(dense(f"{at}attn.c_attn", layer_norm(t, f"{at}ln_1", x, 1e-5)), 3, axis=1)
        x = x + dense(f"{at}attn.c_proj", attend(*parts, 2, True))
        h = dense(f"{at}mlp.c_fc", layer_norm(t, f"{at}ln_2", x, 1e-5))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(f"{at}mlp.c_proj", h)
    return layer_norm(t, "transformer.ln_f", x, 1e-5) @ t["transformer.wte.weight"].T


def llama(t, ids):
    def norm(name, x):
        return t[f"{name}.weight"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def turn(head):
        angles = np.outer(np.arange(len(head)), 50.0 ** -np.array([0, 0.5]))
        turned = (head[:, :2] + 1j * head[:, 2:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=1)

    x = t["model.embed_tokens.weight"][ids]
    for at in (f"model.layers.{layer}." for layer in range(LAYERS)):
        h = norm(f"{at}input_layernorm", x)
        parts = [h @ t[f"{at}self_attn.{one}_proj.weight"].T for one in "qkv"]
        x = x + attend(*parts, 4, True, turn) @ t[f"{at}self_attn.o_proj.weight"].T
        h = norm(f"{at}post_attention_layernorm", x)
        gate, up = (h @ t[f"{at}mlp.{one}_proj.weight"].T for one in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ t[f"{at}mlp.down_proj.weight"].T
    return norm("model.norm", x) @ t["lm_head.weight"].T


def roberta_base(t, ids):
    def dense(name, x):
        return x @ t[f"{name}.weight"].T + t[f"{name}.bias"]

    table = "roberta.embeddings.{}_embeddings.weight".format
    x = t[table("word")][ids] + t[table("position")][2 : 2 + len(ids)] + t[table("token_type")][0]
    x = layer_norm(t, "roberta.embeddings.LayerNorm", x, 1e-12)
    for at in (f"roberta.encoder.layer.{layer}." for layer in range(LAYERS)):
        parts = [dense(f"{at}attention.self.{one}", x) for one in ("query", "key", "value")]
        x = x + dense(f"{at}attention.output.dense", attend(*parts, 2, False))
        x = layer_norm(t, f"{at}attention.output.LayerNorm", x, 1e-12)
        h = dense(f"{at}intermediate.dense", x)
        x = x + dense(f"{at}output.dense", h / 2 * (1 + erf(h / np.sqrt(2))))
        x = layer_norm(t, f"{at}output.LayerNorm", x, 1e-12)
    return x


@pytest.mark.parametrize("reference", [gpt2, llama])
def test_a_decoder_gives_each_padded_row_the_logits_of_that_row_alone(reference, tmp_path):
    family = reference.__name__
    x, tensors = inputs_of(family), checkpoints.tensors_of(family)
    found = outputs(load(write_checkpoint(tmp_path, family), x, V, "next_token"), x)
    for row, logits in zip(x, found, strict=True):
        np.testing.assert_allclose(logits[row >= 0], reference(tensors, row[row >= 0]), atol=2e-5)


@pytest.mark.parametrize("padding", [-1, 1], ids=["negative", "the config's id"])
def test_an_encoder_classifies_by_its_first_token_and_sees_no_padding(padding, tmp_path):
    tensors, rng = checkpoints.tensors_of("roberta"), np.random.default_rng(0)
    for name, shape in (("dense", (8, 8)), ("out_proj", (3, 8))):
        tensors[f"classifier.{name}.weight"] = rng.normal(size=shape).astype(np.float32)
        tensors[f"classifier.{name}.bias"] = np.zeros(shape[0], np.float32)
    x = inputs_of("roberta")
    model = load(write_checkpoint(tmp_path, "roberta", tensors), x)
    first = np.array([roberta_base(tensors, row[row >= 0])[0] for row in x])
    pooled = np.tanh(first @ tensors["classifier.dense.weight"].T)
    expected = pooled @ tensors["classifier.out_proj.weight"].T
    np.testing.assert_allclose(outputs(model, np.where(x < 0, padding, x)), expected, atol=2e-5)


def test_a_decoder_classifies_by_its_last_token_even_if_that_is_the_configs_padding(tmp_path):
    tensors, x = checkpoints.tensors_of("llama"), inputs_of("llama")
    tensors["score.weight"] = tensors["lm_head.weight"][:3]
    folder = write_checkpoint(tmp_path, "llama", tensors, pad_token_id=int(x[0, -1]))
    expected = [llama(tensors, row[row >= 0])[-1, :3] for row in x]
    np.testing.assert_allclose(outputs(load(folder, x, padding_id=-1), x), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ({"model_type": "gpt2", "n_layer": 6}, 81_912_576),
        ({"model_type": "vit"}, 86_567_656),
    ],
)
def test_a_config_with_the_defaults_gives_the_published_parameter_count(config, count):
    spec = ModelSpec(input_shape=(224, 224, 3), num_outputs=1000)
    if config["model_type"] == "gpt2":
        spec = ModelSpec(input_shape=(8,), num_outputs=50257, vocab_size=50257, task="next_token")
    model = nnx.eval_shape(lambda: Transformer(architecture_of(config), spec, nnx.Rngs(0)))
    assert trees.size(nnx.state(model)) == count


def test_all_blocks_share_one_trace(tmp_path):
    x = inputs_of("gpt2")
    model = load(write_checkpoint(tmp_path, "gpt2"), x, V, "next_token")
    calls = [one for one in jax.make_jaxpr(model)(x).eqns if one.params.get("name") == "_run_block"]
    assert len(calls) == LAYERS
    assert len({id(one.params["jaxpr"]) for one in calls}) == 1


def test_the_small_transformer_has_its_documented_size():
    spec = ModelSpec(input_shape=(80,), num_outputs=80, vocab_size=80)
    model = nnx.eval_shape(lambda: SmallTransformer(spec, nnx.Rngs(0)))
    block = 4 * (128 * 128 + 128) + 2 * 128 * 512 + 512 + 128 + 4 * 128
    assert trees.size(nnx.state(model)) == 2 * block + 2 * 128 + 2 * 80 * 128 + 80 == 417_360


@pytest.mark.parametrize(
    ("family", "x", "task", "message"),
    [
        ("bert", np.ones((1, 4), int), "next_token", "cannot predict the next token"),
        ("roberta", np.ones((1, 7), int), "multiclass", "at most 6 tokens.*have 7"),
        ("gpt2", np.full((1, 4), V), "multiclass", "knows 20 tokens, and the data has 21"),
        ("gpt2", np.ones((1, 4, 4, 3)), "multiclass", "needs text"),
        ("vit", np.ones((1, 8, 8, 3)), "multiclass", r"pictures of shape \(4, 4, 3\)"),
    ],
)
def test_data_that_does_not_fit_is_refused(family, x, task, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        load(write_checkpoint(tmp_path, family), x, task=task)
