"""Crop, flip and Cutout: each image must be one of those that NumPy says are possible."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.models.augment import augmentation
from tests.support import assert_close, federation, simulate

HEIGHT, WIDTH = 18, 20
IMAGE = np.arange(1, 1 + HEIGHT * WIDTH * 2, dtype=np.float32).reshape(HEIGHT, WIDTH, 2)


def cropped(image, top, left):
    return np.pad(image, ((4, 4), (4, 4), (0, 0)))[top : top + HEIGHT, left : left + WIDTH]


def cut_out(image, row, column):
    image = image.copy()
    image[max(row - 8, 0) : row + 8, max(column - 8, 0) : column + 8] = 0
    return image


@cache
def compiled(names):
    return jax.jit(augmentation(names, IMAGE.shape))


def drawn(names, count, seed=0):
    images = np.repeat(IMAGE[None], count, axis=0)
    return np.asarray(compiled(names)(jax.random.key(seed), images))


CROPS = [cropped(IMAGE, *corner) for corner in itertools.product(range(9), repeat=2)]
POSSIBLE = {
    "crop": CROPS,
    "flip": [IMAGE, IMAGE[:, ::-1]],
    "cutout": [cut_out(IMAGE, *centre) for centre in np.ndindex(HEIGHT, WIDTH)],
    "crop, flip": CROPS + [image[:, ::-1] for image in CROPS],
}


@pytest.mark.parametrize("names", POSSIBLE)
def test_every_possible_image_is_drawn_equally_often_and_no_other(names):
    possible = {image.tobytes(): index for index, image in enumerate(POSSIBLE[names])}
    counts = np.bincount([possible[image.tobytes()] for image in drawn(names, 30 * len(possible))])
    assert len(counts) == len(POSSIBLE[names])
    assert counts.all()
    chi_square = np.square(counts - 30).sum() / 30
    assert chi_square < len(counts) + 5 * np.sqrt(2 * len(counts))


def test_cutout_after_crop_keeps_the_cropped_pixels_outside_its_square():
    for both, crop in zip(drawn("crop,cutout", 20), drawn("crop", 20), strict=True):
        assert any(np.array_equal(both, cut_out(crop, *at)) for at in np.ndindex(HEIGHT, WIDTH))


def test_crop_pads_as_if_before_scaling():
    scale, shift = 2.0, np.array([-1, 0.5], np.float32)
    scaled = np.repeat(IMAGE[None], 20, axis=0) * scale + shift
    found = jax.jit(augmentation("crop", IMAGE.shape, shift))(jax.random.key(0), scaled)
    assert np.array_equal(found, drawn("crop", 20) * scale + shift)


def test_the_key_decides():
    assert np.array_equal(drawn("crop", 20), drawn("crop", 20))
    assert not np.array_equal(drawn("crop", 20), drawn("crop", 20, seed=1))


def test_only_training_batches_are_augmented():
    def summing(name):
        return fs.Pass(
            name=name,
            begin=lambda sums, client: (sums or {}) | {name: 0.0},
            step=lambda sums, batch, client: (
                sums | {name: sums[name] + batch.sum(lambda e: e.x).sum()}
            ),
        )

    algorithm = fs.Algorithm(
        name="sums",
        init_server=lambda model, context: model,
        broadcast=lambda model, client: None,
        passes=(summing("survey"), summing("train")),
        end=lambda sums, client: fs.Upload(None, 1.0, metrics=sums),
        update=lambda model, uploads, context: (model, {}),
        global_model=lambda model, context: model,
        client_model=lambda model, client: model,
    )
    data = federation(shape=(2, 2, 1))
    pixels = fs.Metric.of_means(lambda outputs, examples: examples.x.sum(axis=(1, 2, 3)))
    task = fs.make_task("logreg", data, metrics={"pixels": pixels})
    training = fs.Training(batch_size=4, augment=lambda key, x: x + 1)
    sim = simulate(algorithm, data, task, training=training, clients_per_round=7)
    state, metrics = sim.step(sim.init())
    train = data.splits["train"]
    sums = np.array([train.client(i)["x"].sum() for i in range(7)])
    assert_close(metrics.by_client["survey"], sums)
    assert_close(metrics.by_client["train"], sums + 4 * train.sizes)
    assert_close(sim.evaluate(state, "train").by_client["pixels"], sums / train.sizes)


@pytest.mark.parametrize(
    ("augment", "shape", "message"),
    [("crop,flop", (4, 4, 1), "Did you mean 'flip'"), ("flip", (6,), "needs images")],
)
def test_a_wrong_augmentation_is_refused_before_any_round(augment, shape, message):
    with pytest.raises(fs.UsageError, match=message):
        simulate(fs.fedavg(), federation(shape=shape), training=fs.Training(augment=augment))
