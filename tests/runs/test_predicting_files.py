"""A run predicts from the kinds of file that it was trained on."""

import json

import numpy as np
import pytest
from PIL import Image

import fedjax_sim as fs
from fedjax_sim.data.config import DataConfig
from fedjax_sim.records.migration import migrated

pytestmark = pytest.mark.slow


def train(data, out, **settings):
    fs.train(
        dataset="custom", data=data, out=out, rounds=20, eval_every=0, report=False, **settings
    )
    return fs.load_run(out)


def test_pictures_in_folders(tmp_path):
    for colour in ("blue", "red"):
        (tmp_path / "set" / colour).mkdir(parents=True)
        for side in range(5, 15):
            Image.new("RGB", (side, 9), colour).save(tmp_path / "set" / colour / f"{side}.png")
    run = train(tmp_path / "set", tmp_path / "set/run", image_size=4)
    assert run.predict(tmp_path / "set").tolist() == ["blue"] * 10 + ["red"] * 10
    assert run.predict([tmp_path / "set/red/7.png"]).tolist() == ["red"]


def test_pytorchs_pictures_in_memory_with_a_reference_cnn(tmp_path):
    y = np.arange(8) % 2
    x = np.random.default_rng(0).normal(size=(8, 1, 16, 20)).astype(np.float32)
    data = fs.FederatedData.from_arrays(x, y, y)
    fs.train(data=data, out=tmp_path / "run", model="leaf_cnn", rounds=1, report=False)
    run = fs.load_run(tmp_path / "run", data=data)
    np.savez(tmp_path / "new.npz", x=x)
    expected = run.probabilities(x.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(run.probabilities(tmp_path / "new.npz"), expected)


def test_leafs_json_with_classes_from_one(tmp_path):
    examples = {"x": [[-1.0], [1.0]] * 5, "y": [1, 2] * 5}
    (file := tmp_path / "a.json").write_text(json.dumps({"user_data": {"a": examples}}))
    assert train(file, tmp_path / "run").predict(file).tolist() == examples["y"]


def test_the_settings_of_a_format_1_run_read_its_folder_as_then(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("a.csv", "old/a.csv"):
        (tmp_path / name).write_text("client,v,y\n1,-,1\n1.0,f,2\nTotal,f,2\n")
    settings = {"dataset": "custom", "data": str(tmp_path), "split": "1"}
    config = {
        "settings": settings,
        "resolved": {"task": "multiclass"},
        "examples": {"num_classes": 3},
    }
    settings = migrated(config, {})["settings"]
    data = fs.load_data(**{name: settings[name] for name in settings.keys() & vars(DataConfig())})
    assert data.client_ids.tolist() == ["1", "1.0", "Total"]
    assert data.preprocessing.feature_names == ("v=-", "v=f")
    assert data.splits["train"].fields["y"].tolist() == [1, 2, 2]
