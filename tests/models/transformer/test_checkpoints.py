"""Checkpoints as they are really saved, and the one message for each that cannot be used."""

import json
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import fedjax_sim as fs
from fedjax_sim.core.task import flatten
from tests.models.transformer.checkpoints import inputs_of, load, tensors_of, write_checkpoint


def arrays(folder, family, outputs=3):
    return flatten(nnx.to_pure_dict(nnx.state(load(folder, inputs_of(family), outputs))))


def assert_same_model(first, second, family):
    np.testing.assert_equal(*(jax.device_get(arrays(one, family)) for one in (first, second)))


@pytest.mark.parametrize(
    ("family", "spellings"),
    [
        ("gpt2", {"transformer.wte": "lm_head"}),
        ("bert", {"bert.": "", "LayerNorm.weight": "LayerNorm.gamma", "Norm.bias": "Norm.beta"}),
        (
            "vit",
            {"encoder.layer": "layers", "attention.query": "q_proj", "attention.key": "k_proj"}
            | {"attention.value": "v_proj", "attention.output.dense": "attention.o_proj"}
            | {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"},
        ),
    ],
)
def test_other_spellings_and_spare_tensors_give_the_same_model(family, spellings, tmp_path):
    tensors = tensors_of(family)
    for old, new in spellings.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    tensors |= {"embeddings.position_ids": np.arange(6), "h.0.attn.bias": np.ones((1, 6, 6), "f")}
    other = write_checkpoint(tmp_path / "other", family, tensors)
    assert_same_model(write_checkpoint(tmp_path / "usual", family), other, family)


def test_shards_give_the_same_model_and_a_lost_one_is_named(tmp_path):
    folder, tensors = write_checkpoint(tmp_path / "shards", "llama"), tensors_of("llama")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_model(write_checkpoint(tmp_path / "whole", "llama"), folder, "llama")
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(fs.UsageError, match=r"lacks the file part-1\.safetensors"):
        arrays(folder, "llama")


def test_weights_are_views_of_the_file_in_its_own_type(tmp_path):
    tensors = {k: v.astype(jnp.bfloat16) for k, v in tensors_of("llama").items()}
    found = arrays(write_checkpoint(tmp_path, "llama", tensors), "llama")
    kernel = found["model/layers/1/mlp/up_proj/kernel"]
    assert kernel.dtype == jnp.bfloat16 and not kernel.flags.writeable
    np.testing.assert_array_equal(kernel.T, tensors["model.layers.1.mlp.up_proj.weight"])


def test_the_head_is_kept_if_it_fits_and_else_drawn_from_the_key(tmp_path):
    folder, x = write_checkpoint(tmp_path, "vit"), inputs_of("vit")
    kept = load(folder, x, 5).draw_head(jax.random.key(0))
    np.testing.assert_array_equal(
        kept["classifier/kernel"].T, tensors_of("vit")["classifier.weight"]
    )
    draw = load(folder, x, 3).draw_head
    first, second = (draw(jax.random.key(seed))["classifier/kernel"] for seed in (0, 1))
    assert first.shape == (8, 3) and (first != second).all()


@pytest.mark.parametrize("has_pooler", [True, False])
def test_berts_pooler_is_in_the_head_only_if_it_is_new(has_pooler, tmp_path):
    tensors = {k: v for k, v in tensors_of("bert").items() if has_pooler or "pooler" not in k}
    model = load(write_checkpoint(tmp_path, "bert", tensors), inputs_of("bert"))
    assert ("bert/pooler/dense/kernel" in model.draw_head(jax.random.key(0))) != has_pooler


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("gpt2", {"model_type": "t5"}, "'t5', is not supported.*gpt2, llama, bert"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rotary.*'linear'"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rotary.*'llama3'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "is quantized"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "supported only as False"),
        ("gpt2", {"n_layer": 10**9}, "n_layer must be a whole number from 1 to 1000"),
        ("gpt2", {"n_embd": "8"}, "n_embd must be a whole number"),
        ("bert", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("bert", {"hidden_act": "mish"}, "hidden_act.*'mish'"),
        ("bert", {"num_hidden_layers": 3}, r"lacks the tensor bert\.encoder\.layer\.2\."),
        ("llama", {"intermediate_size": 9}, r"down_proj\.weight .* \(8, 12\), where .* \(8, 9\)"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(family, config, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        arrays(write_checkpoint(tmp_path, family, **config), family)


def test_transformers_5_keeps_the_rotary_base_in_rope_parameters(tmp_path):
    rotary = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 7}}
    model = load(write_checkpoint(tmp_path, "llama", **rotary), inputs_of("llama"))
    assert model.architecture.rotary_base == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classifier.bias": None}, r"lacks the tensor classifier\.bias"),
        ({"classifier.weight": np.ones((5, 7), "f")}, r"classifier\.weight .* shape \(5, 7\)"),
        ({"vit.layernorm.weight": np.ones(8, np.int8)}, "calls for, as floats"),
    ],
)
def test_a_damaged_layer_is_refused_and_not_drawn_anew(change, message, tmp_path):
    tensors = {k: v for k, v in (tensors_of("vit") | change).items() if v is not None}
    with pytest.raises(fs.UsageError, match=message):
        arrays(write_checkpoint(tmp_path, "vit", tensors), "vit", 5)


@pytest.mark.parametrize(
    ("file", "message"), [("model.safetensors", "cut short"), ("config.json", "as JSON")]
)
def test_a_file_that_is_cut_short_is_named(file, message, tmp_path):
    path = write_checkpoint(tmp_path, "gpt2") / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(fs.UsageError, match=f"{file}.*{message}"):
        arrays(tmp_path, "gpt2")


def test_neither_a_pickle_nor_a_checkpoints_module_is_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_checkpoint(tmp_path, "gpt2", auto_map={"AutoModel": "own.Model"})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
    assert "transformer/wte/embedding" in arrays(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(fs.UsageError, match=r"no model\.safetensors\. Pickled weights"):
        arrays(tmp_path, "gpt2")
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "gpt2")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(fs.UsageError, match=r"safetensors: pip install 'fedjax-sim\[hf\]'"):
        arrays(tmp_path, "gpt2")
