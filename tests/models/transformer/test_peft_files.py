"""Adapters in PEFT's format: their layout, those that cannot be used, and PEFT's own logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fedjax_sim as fs
from fedjax_sim.core.task import Model
from fedjax_sim.models.transformer.peft_files import CONFIG, WEIGHTS
from fedjax_sim.runs.adapter import adapter_arrays, adapter_at, lora_settings, write_adapter
from tests.models.transformer.checkpoints import (
    D,
    data_of,
    inputs_of,
    logits,
    trained,
    write_checkpoint,
)

ATTENTION = "base_model.model.transformer.h.1.attn.c_attn"


def task_of(folder, family, kind="multiclass", **tuning):
    name = f"hf:{write_checkpoint(folder / 'base', family)}"
    return fs.make_task(name, data_of(family, kind), kind, **{"lora_rank": 2} | tuning)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return task_of(tmp_path_factory.mktemp("gpt2"), "gpt2")


def rewrite(folder, config=None, tensors=None):
    (folder / CONFIG).write_text(
        json.dumps(json.loads((folder / CONFIG).read_text()) | (config or {}))
    )
    changed = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({k: v for k, v in changed.items() if v is not None}, folder / WEIGHTS)


def test_the_files_have_pefts_names_and_layout_and_read_back(gpt2, tmp_path):
    write_adapter(tmp_path, gpt2, model := trained(gpt2))
    tensors, config = load_file(tmp_path / WEIGHTS), json.loads((tmp_path / CONFIG).read_text())
    assert len(tensors) == 5
    assert tensors[f"{ATTENTION}.lora_A.weight"].shape == (2, D)
    assert tensors[f"{ATTENTION}.lora_B.weight"].shape == (3 * D, 2)
    assert tensors["base_model.model.score.weight"].shape == (3, D)
    stated = ("r", "lora_alpha", "target_modules", "modules_to_save", "fan_in_fan_out", "task_type")
    assert [config[key] for key in stated] == [2, 4, ["c_attn"], ["score"], True, "SEQ_CLS"]
    np.testing.assert_equal(adapter_arrays(adapter_at(tmp_path / WEIGHTS), gpt2), model.params)


def test_another_scale_goes_into_b(gpt2, tmp_path):
    write_adapter(tmp_path, gpt2, model := trained(gpt2))
    rewrite(tmp_path, {"use_rslora": True, "lora_alpha": 6})
    name = "transformer/h/0/attn/c_attn/lora_b"
    found = adapter_arrays(adapter_at(tmp_path), gpt2)[name]
    np.testing.assert_allclose(gpt2.lora.scale * found, 6 / 2**0.5 * model.params[name], 1e-6)


def test_the_targets_are_those_of_the_tensors(gpt2, tmp_path):
    write_adapter(tmp_path, gpt2, trained(gpt2))
    rewrite(tmp_path, tensors={f"{ATTENTION}.lora_{one}.weight": None for one in "AB"})
    settings = lora_settings(tmp_path, f"hf:{gpt2.checkpoint.name}", None)
    assert settings == {"lora_rank": 2, "lora_alpha": 4, "lora_targets": "0.attn.c_attn"}
    with pytest.raises(fs.UsageError, match=r"needs its base as the model, which is hf:.*base"):
        lora_settings(tmp_path, "mlp", None)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True, and only plain LoRA"),
        ({"rank_pattern": {"c_attn": 4}}, {}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"r": "2"}, {}, "r must be a positive whole number"),
        ({}, {f"{ATTENTION}.lora_B.weight": None}, r"lacks the tensor .*1\.attn\.c_attn\.lora_B"),
        ({}, {f"{ATTENTION}.lora_A.weight": np.ones((4, D), "f")}, r"\(4, 8\), and not \(2, 8\)"),
        ({}, {f"{ATTENTION}.lora_A.weight": np.full((2, D), np.nan, "f")}, "finite"),
        ({}, {"base_model.model.lm_head.weight": np.ones(1, "f")}, r"lm_head\.weight, for which"),
    ],
)
def test_an_adapter_that_cannot_be_followed_is_refused(config, tensors, message, gpt2, tmp_path):
    write_adapter(tmp_path, gpt2, trained(gpt2))
    rewrite(tmp_path, config, tensors)
    with pytest.raises(fs.UsageError, match=message):
        adapter_arrays(adapter_at(tmp_path), gpt2)


def test_a_pickled_adapter_is_refused(gpt2, tmp_path):
    write_adapter(tmp_path, gpt2, trained(gpt2))
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(fs.UsageError, match="Pickled weights"):
        adapter_at(tmp_path)


def base_in_torch(transformers, folder, family, kind):
    if kind == "next_token":
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    what = "Image" if family == "vit" else "Sequence"
    options = {"pad_token_id": 0} if family in ("gpt2", "llama") else {}
    return getattr(transformers, f"AutoModelFor{what}Classification").from_pretrained(
        folder, num_labels=3, ignore_mismatched_sizes=True, **options
    )


def assert_same_logits(torch, theirs, ours, x):
    if x.ndim == 4:
        expected = theirs.eval()(torch.tensor(x.transpose(0, 3, 1, 2))).logits.numpy()
    else:
        ids = torch.tensor(np.where(x < 0, theirs.config.pad_token_id or 0, x)).long()
        expected = theirs.eval()(ids, attention_mask=torch.tensor(x >= 0)).logits.numpy()
    real = x >= 0 if expected.ndim == 3 else ...
    np.testing.assert_allclose(ours[real], expected[real], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("family", "kind", "tuning"),
    [
        ("gpt2", "next_token", {"lora_targets": "attn.c_proj,wte/embedding", "trainable": "bias"}),
        ("gpt2", "multiclass", {"lora_targets": "score"}),
        ("llama", "next_token", {"lora_targets": "q_proj,down_proj,lm_head", "lora_alpha": 2.5}),
        ("bert", "multiclass", {"lora_targets": "all"}),
        ("roberta", "multiclass", {"lora_targets": "dense", "trainable": "LayerNorm"}),
        ("distilbert", "multiclass", {}),
        ("vit", "multiclass", {"lora_targets": "all", "trainable": "classifier|bias|cls_token"}),
    ],
)
def test_peft_gives_our_logits(family, kind, tuning, tmp_path, torch, transformers, peft):
    task, x = task_of(tmp_path, family, kind, **tuning), inputs_of(family)
    matrix = min(task.lora.kernels.values())  # which changes as under fedex_lora
    model = Model(trained(task).params, {matrix: 2 * np.asarray(task.frozen[matrix])})
    write_adapter(tmp_path / "adapter", task, model)
    base = base_in_torch(transformers, tmp_path / "base", family, kind)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same_logits(torch, theirs, logits(task, model, x), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("roberta", {"task_type": "SEQ_CLS", "use_rslora": True, "bias": "lora_only"}),
        ("vit", {"target_modules": r".*\.0\..*(v_proj|fc2)", "modules_to_save": ["classifier"]}),
    ],
)
def test_an_adapter_of_peft_gives_its_logits(family, config, tmp_path, torch, transformers, peft):
    folder, data = write_checkpoint(tmp_path / "base", family), data_of(family, "multiclass")
    base = base_in_torch(transformers, folder, family, "multiclass")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **config))
    torch.manual_seed(0)
    for one in theirs.parameters():
        if one.requires_grad:
            one.normal_(0, 0.3)
    theirs.save_pretrained(tmp_path / "adapter")
    settings = lora_settings(tmp_path / "adapter", f"hf:{folder}", None)
    task, x = fs.make_task(f"hf:{folder}", data, **settings), inputs_of(family)
    model = Model(adapter_arrays(adapter_at(tmp_path / "adapter"), task), {})
    assert_same_logits(torch, theirs, logits(task, model, x), x)
