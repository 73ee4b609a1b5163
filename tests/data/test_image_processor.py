"""Pictures as a checkpoint's preprocessor_config.json asks, against Pillow's own resizing."""

import json

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import fedjax_sim as fs
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.loading import load
from fedjax_sim.data.new_data import read_new_data
from fedjax_sim.data.store import open_store, save_store
from fedjax_sim.engine.columns import decode

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])
COLOURS = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
PLAIN = {"size": {"height": 20, "width": 16}, **COLOURS}
CROPPED = {"size": {"shortest_edge": 21}, "do_center_crop": True, "crop_size": 16, **COLOURS}
ROUNDING = 1.2 / 255 / STD.min()  # Pillow rounds to bytes after each of its two passes


def by_pillow(pixels, config):
    image, size = Image.fromarray(pixels).convert("RGB"), config["size"]
    if "height" in size:
        image = image.resize((size["width"], size["height"]), config.get("resample", 2))
    else:
        image = image.resize([21 * side // min(image.size) for side in image.size], 2)
        left, top = ((side - 16) // 2 for side in image.size)
        image = image.crop((left, top, left + 16, top + 16))
    return (np.asarray(image) / 255 - MEAN) / STD


def save(folder, shapes):
    rng, pictures = np.random.default_rng(0), []
    for number, shape in enumerate(shapes):
        pictures.append(rng.integers(60, 200, shape, np.uint8))
        (folder / "ab"[2 * number // len(shapes)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[-1]).save(
            folder / "ab"[2 * number // len(shapes)] / f"{number}.png"
        )
    return pictures


def inputs(data):
    train = data.splits["train"]
    return np.asarray(decode(train.fields, data.scaling)["x"])[np.argsort(train.source_rows)]


@pytest.mark.parametrize("config", [PLAIN, {**PLAIN, "resample": 3}, CROPPED])
@pytest.mark.parametrize(
    ("shapes", "stays_small"),
    [([(8, 10, 3)] * 2, True), ([(8, 8)] * 2, True), ([(9, 8), (40, 50, 3)], False)],
)
def test_the_model_gets_what_pillow_gives(write, tmp_path, config, shapes, stays_small):
    processor = write("vit/preprocessor_config.json", json.dumps(config)).parent
    wanted = np.stack([by_pillow(one, config) for one in save(tmp_path / "pictures", shapes)])
    settings = {"image_processor": processor, "partition": "iid", "num_clients": 1, "split": "1"}
    data = fs.load_data("custom", tmp_path / "pictures", **settings)
    assert data.splits["train"].fields["x"].shape[1:3] == (
        shapes[0][:2] if stays_small else wanted.shape[1:3]
    )
    np.testing.assert_allclose(inputs(data), wanted, atol=ROUNDING)
    new = read_new_data(tmp_path / "pictures", data, DataConfig("custom", **settings))
    np.testing.assert_array_equal(inputs(new), inputs(data))


def test_arrays_and_stores_take_a_processor_too(write, tmp_path):
    processor = write("preprocessor_config.json", json.dumps(PLAIN))
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
    plain = fs.FederatedData.from_arrays(pixels, [0, 1, 0, 1], [0, 0, 1, 1])
    save_store(load(DataConfig("custom", image_processor=processor), plain), tmp_path / "store")
    data, wanted = open_store(tmp_path / "store"), [by_pillow(one, PLAIN) for one in pixels]
    np.testing.assert_allclose(inputs(data), wanted, atol=ROUNDING)
    np.testing.assert_allclose(data.preprocessing.apply(pixels), inputs(data), atol=1e-5)
    floats = fs.FederatedData.from_arrays(pixels / 255, [0, 1, 0, 1])
    with pytest.raises(UsageError, match="arrays of bytes"):
        load(DataConfig("custom", image_processor=processor), floats)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"do_pad": True}, "asks for do_pad"),
        ({"size": {"shortest_edge": 9}}, "one size"),
        ({"size": 10**6}, "from 1 to"),
        ({"image_std": [1, 0, 1]}, "each channel"),
    ],
)
def test_what_is_not_implemented_is_refused(write, config, message):
    data = fs.FederatedData.from_arrays(np.zeros((2, 8, 8), np.uint8), [0, 1], [0, 1])
    with pytest.raises(UsageError, match=message):
        load(DataConfig("custom", image_processor=write("a.json", json.dumps(config))), data)


class Linear(nnx.Module):
    def __init__(self, spec, rngs):
        assert spec.input_shape == (20, 16, 3)
        self.head = nnx.Linear(spec.num_features, spec.num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(x.reshape(len(x), -1))


@pytest.mark.slow
def test_a_run_predicts_on_pictures_of_any_size(write, tmp_path):
    processor = write("preprocessor_config.json", json.dumps(PLAIN))
    pictures = save(tmp_path / "small", [(8, 8, 3)] * 8)
    settings = {"partition": "iid", "num_clients": 2, "client_lr": 1e-4, "rounds": 1}
    out = tmp_path / "run"
    fs.train(
        dataset="custom",
        data=tmp_path / "small",
        image_processor=processor,
        model=Linear,
        out=out,
        **settings,
    )
    run = fs.load_run(out, model=Linear)
    kernel, bias = (run.model().params[f"head/{name}"] for name in ("kernel", "bias"))
    others = save(tmp_path / "others", [(30, 40, 3), (8, 8)])
    for given, pixels in ((tmp_path / "others", others), (np.stack(pictures[:2]), pictures[:2])):
        logits = np.stack([by_pillow(one, PLAIN).ravel() for one in pixels]) @ kernel + bias
        wanted = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
        np.testing.assert_allclose(run.probabilities(given)[:, 1], wanted, atol=0.01)
