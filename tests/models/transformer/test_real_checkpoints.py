"""Logits against those of transformers, on one published checkpoint of each family."""

import jax
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.core import trees
from fedjax_sim.core.hub import checkpoint_file
from fedjax_sim.models.transformer.tensors import tensor_name
from fedjax_sim.runs.adapter import write_adapter
from tests.models.transformer.checkpoints import L, data_of, load, logits, trained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub_access")]


def ids(first, last, padding):
    """A full row and two padded ones, between a tokenizer's special ids, with their mask."""
    x = np.random.default_rng(0).integers(1000, 5000, (3, 12))
    lengths = np.array([[12], [7], [3]])
    x[:, 0] = first
    np.put_along_axis(x, lengths - 1, last, axis=1)
    real = np.arange(12) < lengths
    return np.where(real, x, -1), np.where(real, x, padding), real


def folder_of(name):
    checkpoint_file(name, "config.json")
    return checkpoint_file(name, "model.safetensors").parent


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_next_token_logits(name, torch, transformers):
    ours, theirs, real = ids(1, 13, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32)
    expected = model(torch.tensor(theirs), attention_mask=torch.tensor(real)).logits.numpy()
    found = load(name, ours, model.config.vocab_size, "next_token")(ours)["outputs"]
    np.testing.assert_allclose(np.asarray(found)[real], expected[real], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "special", "new_layers"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", (101, 102, 0), ["classifier"]),
        ("FacebookAI/roberta-base", (0, 2, 1), ["classifier.dense", "classifier.out_proj"]),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", (101, 102, 0), []),
    ],
)
def test_class_logits(name, special, new_layers, torch, transformers):
    ours, theirs, real = ids(*special)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of(name))
    model, rng = load(name, ours, 2), np.random.default_rng(0)
    for path in new_layers:  # with weights that are large enough to show a fault in the base
        kernel = rng.normal(0, 0.1, model.at(path).kernel.shape).astype(np.float32)
        nnx.update(model.at(path), {"kernel": kernel})
        reference.get_parameter(tensor_name(f"{path}/kernel")).copy_(torch.tensor(kernel.T))
    expected = reference(torch.tensor(theirs), attention_mask=torch.tensor(real)).logits.numpy()
    assert np.ptp(expected, axis=0).max() > 0.02
    np.testing.assert_allclose(model(ours)["outputs"], expected, atol=1e-3, rtol=0)


def test_an_adapter_of_rank_8_on_distilgpt2(tmp_path, torch, transformers, peft):
    name, (ours, theirs, real) = "distilbert/distilgpt2", ids(1, 13, 0)
    task = fs.make_task(f"hf:{name}", data_of("gpt2", "next_token"), lora_rank=8)
    model = jax.tree.map(lambda array: array / 10, trained(task))
    assert trees.nbytes(model) == 589_824
    write_adapter(tmp_path, task, model)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name))
    adapted, inputs = peft.PeftModel.from_pretrained(base, tmp_path), torch.tensor(theirs[:, :L])
    expected, real = adapted(inputs).logits.numpy(), real[:, :L]
    np.testing.assert_allclose(
        logits(task, model, ours[:, :L])[real], expected[real], atol=1e-3, rtol=0
    )
    with adapted.disable_adapter():
        assert np.abs(adapted(inputs).logits.numpy() - expected).max() > 0.1


def test_picture_logits(torch, transformers):
    name = "google/vit-base-patch16-224"
    x = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
    reference = transformers.AutoModelForImageClassification.from_pretrained(folder_of(name))
    expected = reference(torch.tensor(x.transpose(0, 3, 1, 2))).logits.numpy()
    np.testing.assert_allclose(load(name, x, 1000)(x)["outputs"], expected, atol=1e-3, rtol=0)
