from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.core import trees
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.masking import padding
from fedjax_sim.models.norms import BatchStatisticsNorm
from tests.support import assert_close, federation, run, simulate


def text(length, vocab_size, classes):
    rng = np.random.default_rng(0)
    x, y = rng.integers(vocab_size, size=(4, length)), rng.integers(classes, size=4)
    data = fs.FederatedData.from_arrays(x, y, ["a"] * 4, num_classes=classes)
    return replace(data, preprocessing=Preprocessing(vocabulary=tuple(map(str, range(vocab_size)))))


def built(name, input_shape, outputs, vocab_size=None):
    spec = fs.ModelSpec(input_shape=input_shape, num_outputs=outputs, vocab_size=vocab_size)
    return MODELS[name](spec, nnx.Rngs(0))


def randomized(name, *sizes):
    """A model with NumPy's random weights, which take no compiling."""
    graph, state = nnx.split(nnx.eval_shape(lambda: built(name, *sizes)))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda a: 0.1 * rng.normal(size=a.shape), state))


@pytest.mark.parametrize(
    ("name", "sizes", "count"),
    [
        ("leaf_logreg", ((60,), 5), 305),
        ("leaf_cnn", ((28, 28, 1), 62), 6_603_710),
        ("leaf_lstm", ((80,), 80, 80), 817_872),
        # GloVe's 400,000 words, and the ids of padding and unknown words.
        ("bag_logreg", ((25,), 2, 400_002), 800_002),
        ("sent140_lstm", ((25,), 2, 400_002), 40_174_086),
        ("celeba_cnn", ((84, 84, 3), 2), 31_202),
        ("reddit_lstm", ((10,), 10_000, 10_000), 6_180_624),
    ],
)
def test_parameter_counts_are_leafs(name, sizes, count):
    model = nnx.eval_shape(lambda: built(name, *sizes))
    assert trees.size(nnx.state(model, nnx.Param)) == count
    assert model.head.bias.shape == (sizes[1],)


@pytest.mark.slow
def test_a_round_of_the_shakespeare_model_is_costed_for_all_80_time_steps():
    data = text(80, 80, 80)
    _, (metrics,) = run(simulate(fs.fedavg(), data, fs.make_task("leaf_lstm", data)), 1)
    weights_used = 80 * 4 * 256 * ((8 + 256) + (256 + 256)) + 256 * 80
    # Each use of a weight is a multiplication and an addition, in one forward and two backward
    # products. Activations and the update add a little.
    assert 1 <= metrics["flops"] / (4 * 2 * 3 * weights_used) <= 1.02


def test_bag_logreg_is_a_dense_layer_on_the_counts_of_known_words():
    model = randomized("bag_logreg", (6,), 2, 7)
    x = np.array([[2, 2, 6, 1, 0, 0], [1, 1, 0, 0, 0, 0], [3, 4, 5, 3, 3, 6]])
    counts = np.stack([np.bincount(row, minlength=7)[2:] for row in x])
    assert_close(jax.jit(model)(x), counts @ model.head.kernel[...] + model.head.bias[...])


def test_sent140_lstm_reads_padding_as_unknown_and_tells_all_words_apart():
    model = randomized("sent140_lstm", (2,), 2, 5)
    x = np.array([[2, last] for last in range(5)])
    outputs = np.asarray(jax.jit(lambda x: model(x)["outputs"])(x))
    assert_close(outputs[0], outputs[1])
    assert np.isfinite(outputs).all() and len(np.unique(outputs[1:, 0].round(6))) == 4


def test_reddit_lstm_predicts_each_position_from_its_own_rows_past():
    model = randomized("reddit_lstm", (4,), 9, 9)
    x = np.array([[2, 3, 4, 5], [2, 3, 8, 5]])
    first, second = np.asarray(jax.jit(lambda x: model(x))(x))
    assert (np.abs(first - second).max(axis=1) > 1e-5).tolist() == [False, False, True, True]


@pytest.mark.parametrize("shape", [(5, 3), (5, 4, 2, 3)])
def test_batch_statistics_are_those_of_the_real_rows(shape):
    x = np.random.default_rng(0).normal(3, 2, shape).astype(np.float32)
    layer = BatchStatisticsNorm(3, nnx.Rngs(0), epsilon=0.5, running=False)
    layer.scale[...], layer.bias[...] = jnp.array([1.0, 2, 3]), jnp.array([4.0, 5, 6])
    real, axes = x[:3], tuple(range(x.ndim - 1))
    expected = (real - real.mean(axes)) / np.sqrt(real.var(axes) + 0.5) * [1, 2, 3] + [4, 5, 6]
    assert_close(jax.jit(lambda x: layer(x))(real), expected)
    with padding(np.arange(5) < 3):
        assert_close(jax.jit(lambda x: layer(x))(x)[:3], expected)


def test_running_statistics_are_weighted_means_of_the_batches_from_the_first_step():
    batches = np.random.default_rng(0).normal(3, 0.1, (2, 5, 3)).astype(np.float32)
    layer = BatchStatisticsNorm(3, nnx.Rngs(0), epsilon=0.01)
    for batch in batches:
        layer(batch)
    mean, variance = (np.average(a, 0, [0.9, 1]) for a in (batches.mean(1), batches.var(1)))
    with padding(None, running=True):
        assert_close(layer(batches[0]), (batches[0] - mean) / np.sqrt(variance + 0.01), 1e-4)


def test_celeba_cnn_has_leafs_summed_loss_and_on_request_its_batch_statistics_in_evaluation():
    task = fs.make_task("celeba_cnn", federation((2, 3), (20, 20, 3), 2), evaluate_by_batch=True)
    assert task.summed_loss and task.batch_statistics == "always"
    assert jax.eval_shape(task.init, jax.random.key(0)).buffers == {}


@pytest.mark.parametrize("name", ["leaf_lstm", "bag_logreg", "sent140_lstm", "reddit_lstm"])
def test_text_models_refuse_other_data(name):
    with pytest.raises(fs.UsageError, match=f"{name} needs text"):
        fs.make_task(name, federation())


def test_models_of_words_refuse_a_vocabulary_without_any():
    with pytest.raises(fs.UsageError, match="has none"):
        fs.make_task("bag_logreg", text(3, 2, 2))
