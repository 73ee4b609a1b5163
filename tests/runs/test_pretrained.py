"""`--model=hf:` from raw text to an adapter, and from that adapter to another run."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedjax_sim as fs
from fedjax_sim.runs.settings.build import load_data_of, make_simulation, with_training_defaults
from fedjax_sim.runs.settings.config import RunConfig
from tests.data.test_raw_text import WORDS, counting, lines, save_tokenizer
from tests.models.transformer.checkpoints import V, write_checkpoint
from tests.test_docs import python_blocks

WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def settings(tmp_path):
    """Two users who count, and a tiny GPT-2 with a tokenizer of its own."""
    base = write_checkpoint(save_tokenizer(tmp_path / "base", words=WORDS[:V]), "gpt2")
    rows = [{"user": str(at % 2), "text": counting(at % 5, at % 5 + 5)} for at in range(40)]
    (tmp_path / "texts.jsonl").write_text(lines(*rows))
    data = {"data": tmp_path / "texts.jsonl", "client_column": "user", "text_column": "text"}
    return {"dataset": "custom", "model": f"hf:{base}", "split": "0.8,0.2", **data}


@pytest.mark.slow
def test_a_runs_adapter_starts_another_run_where_it_ended(settings, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    lora = {"lora_rank": 3, "lora_targets": "c_fc,attn.c_proj", "client_lr": 0.03}
    settings |= {"algorithm": "fedex_lora", "eval_every": 1}
    ended = fs.train(**settings, **lora, rounds=8, out=first)
    losses = fs.load_run(first).rounds()["test_loss"].to_pylist()
    assert losses[-1] < 0.9 * losses[0]
    assert sum("base_layer" in name for name in load_file(first / WEIGHTS)) == 4
    config = json.loads((first / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")

    again = settings | {"init_from": first / "adapter", "out": second}
    assert fs.train(**again, rounds=0)["test_loss"] == pytest.approx(ended["test_loss"], 1e-5)
    np.testing.assert_equal(load_file(second / WEIGHTS), load_file(first / WEIGHTS))
    other = again | {"out": tmp_path / "rescaled", "lora_alpha": 12, "rounds": 0}
    assert fs.train(**other)["test_loss"] == pytest.approx(ended["test_loss"], 1e-5)
    texts = [counting(0, 3), counting(2, 4)]
    expected = fs.load_run(first).probabilities(texts)
    shutil.rmtree(first)
    run = fs.load_run(second)
    np.testing.assert_allclose(run.probabilities(texts), expected, atol=1e-6)
    run.save_adapter(tmp_path / "copy/adapter")
    np.testing.assert_equal(load_file(tmp_path / "copy" / WEIGHTS), load_file(second / WEIGHTS))
    assert fs.train(**again, rounds=1)["rounds"] == 1  # with the rank that the folder remembers
    name = "base_model.model.transformer.h.0.mlp.c_fc.lora_B.weight"
    assert (load_file(second / WEIGHTS)[name] != load_file(tmp_path / "copy" / WEIGHTS)[name]).any()


def test_the_small_transformer_brings_its_optimizer(settings):
    config = RunConfig.from_settings(settings | {"model": "transformer"})
    training = make_simulation(with_training_defaults(config)).training_in_force
    assert (training.client_optimizer, training.client_lr) == ("adam", 1e-3)


def test_pictures_in_bytes_are_prepared_as_the_checkpoint_asks(tmp_path):
    base = write_checkpoint(tmp_path / "base", "vit")
    asked = {
        "do_resize": True,
        "size": 4,
        "do_normalize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (base / "preprocessor_config.json").write_text(json.dumps(asked))
    x = np.full((8, 6, 6), 255, np.uint8)
    np.savez(tmp_path / "grey.npz", x=x, y=np.arange(8) % 2, client=np.arange(8) // 4)
    given = {"dataset": "custom", "data": tmp_path / "grey.npz", "model": f"hf:{base}"}
    data = load_data_of(RunConfig.from_settings(given))
    np.testing.assert_allclose(data.preprocessing.apply(x), np.full((8, 4, 4, 3), 2), 1e-5)
    assert fs.make_task(f"hf:{base}", data, lora_rank=1).lora.targets == ("query", "value")


def test_a_model_of_text_is_refused_for_data_without_text(settings):
    with pytest.raises(fs.UsageError, match="is a model of text, and synthetic has none"):
        fs.train(dataset="synthetic", model=settings["model"])


@pytest.mark.slow
def test_the_docs_classifier_learns_on_a_small_stand_in(tmp_path, monkeypatch):
    """Its base is random, and the first word of a review tells its stars."""
    monkeypatch.chdir(tmp_path)
    write_checkpoint(save_tokenizer(tmp_path / "base", encoder=True, words=WORDS[:V]), "distilbert")
    rows = (
        f"u{at % 3},{('bad', 'good')[at % 2]} w{at % 7},{1 + 4 * (at % 2)}" for at in range(900)
    )
    (tmp_path / "reviews.csv").write_text("\n".join(["user,review,stars", *rows]))
    (block,) = python_blocks("docs/pretrained.md")
    exec(block.replace("distilbert/distilbert-base-uncased", "base"), {})
    (tmp_path / "other.csv").write_text((tmp_path / "reviews.csv").read_text().replace(",1", ",9"))
    columns = {"client_column": "user", "text_column": "review", "label_column": "stars"}
    start = {"model": "hf:base", "init_from": "runs/reviews/adapter", "rounds": 0}
    with pytest.raises(fs.UsageError, match="class number 0 is '1' in"):
        fs.train(dataset="custom", data="other.csv", task="multiclass", **columns, **start)
    monkeypatch.chdir(tmp_path / "runs")  # from where the checkpoint's relative path leads nowhere
    assert fs.load_run("reviews").predict(["good w1", "bad w1"]).tolist() == [5, 1]
    assert "base_model.model.pre_classifier.weight" in load_file(f"reviews/{WEIGHTS}")
