"""Models whose rows interact train as `debug` does, and predict each row on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import fedjax_sim as fs
from tests import support
from tests.support import CLASSES, FEATURES, assert_close, run, simulate, slow

SEQUENCES = (16, 2)


class Centred(nnx.Module):
    def __init__(self, spec, rngs):
        self.dense = nnx.Linear(spec.num_features, 5, rngs=rngs)
        self.head = nnx.Linear(5, CLASSES, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.dense(x))
        return self.head(hidden - hidden.mean(0))


class TimeMajor(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        steps = linen.BatchNorm(not train)(linen.Dense(3, use_bias=False)(x.swapaxes(0, 1)))
        return linen.Dense(CLASSES)(jnp.tanh(steps).mean(0))


class AlwaysByBatch(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(CLASSES)(linen.BatchNorm(use_running_average=False)(x))


def linear(apply):
    return fs.Function(lambda key: jax.random.normal(key, (FEATURES, CLASSES)), apply)


def masked_mean(x, mask):
    return x.mean(0, where=None if mask is None else mask[:, None])


def ranking_loss(outputs, examples):
    """Each example competes with the others of its batch."""
    return optax.softmax_cross_entropy_with_integer_labels(outputs - outputs.mean(0), examples.y)


def update(task, data, batch_size, **options):
    training = fs.Training(client_lr=0.1, batch_size=batch_size)
    sim = simulate(fs.fedavg(), data, task, training=training, **options)
    return fs.trees.sub(sim.model(run(sim, 1)[0]), sim.model(sim.init()))


@pytest.mark.parametrize(
    ("model", "shape", "loss", "batch_size", "chunk_size"),
    [
        (Centred, (FEATURES,), None, 8, 0),
        slow(Centred, (FEATURES,), None, 0, 2),
        slow(TimeMajor(), SEQUENCES, None, 8, 0),
        slow("logreg", (FEATURES,), ranking_loss, 8, 0),
    ],
    ids=["centred", "whole sets side by side", "time-major BatchNorm", "a loss"],
)
@jax.default_matmul_precision("float32")
def test_short_batches_give_the_update_of_debug(model, shape, loss, batch_size, chunk_size):
    data = support.federation((3, 13), shape)
    task = fs.make_task(model, data, loss=loss)
    found, wanted = (
        jax.flatten_util.ravel_pytree(update(task, data, batch_size, **options))[0]
        for options in ({"chunk_size": chunk_size}, {"debug": True})
    )
    assert_close(found, wanted, 1e-4)


@pytest.mark.parametrize(
    ("apply", "statistics", "reads_padding"),
    [
        (lambda w, x: x @ w, "never", False),
        (
            lambda w, x, key: (x.T * jax.random.bernoulli(key, shape=x.T.shape)).T @ w,
            "never",
            False,
        ),
        (lambda w, x, mask: (x - masked_mean(x, mask)) @ w, "train", False),
        (lambda w, x: jnp.cumsum(x, 0) @ w, "train", False),  # padding comes last
        (lambda w, x: jax.nn.softmax(x @ x.T) @ x @ w, "train", True),
        (lambda w, x: x @ w / len(x), "never", True),
        (lambda w, x: {"outputs": x @ w, "penalty": x.var()}, "never", True),
    ],
    ids=["plain", "dropout", "masked", "causal", "attention", "count", "extra"],
)
def test_only_a_model_that_padding_can_change_is_marked(apply, statistics, reads_padding):
    task = fs.make_task(linear(apply), support.federation())
    assert (task.batch_statistics, task.reads_padding) == (statistics, reads_padding)


def test_too_many_sizes_of_batch_are_refused_with_the_cause():
    data = support.federation(tuple(range(1, 70)))
    task = fs.make_task(linear(lambda w, x: (x - x.mean(0)) @ w), data)
    with pytest.raises(fs.UsageError, match=r"padding a short batch .* 69 sizes"):
        simulate(fs.fedavg(), data, task, training=fs.Training(batch_size=0))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (linear(lambda w, x, mask: (x + masked_mean(x, mask)) @ w), (FEATURES,)),
        slow(AlwaysByBatch(), (FEATURES,)),
        slow("celeba_cnn", (8, 8, 1)),
    ],
    ids=["own statistics", "BatchNorm without a mode", "celeba_cnn"],
)
def test_scores_and_predictions_do_not_depend_on_other_rows(model, shape, tmp_path):
    data = support.federation((4, 8), shape)
    settings = {"data": data, "model": model, "standardize": False}
    summary = fs.train(**settings, rounds=1, client_lr=0.01, report=False, out=tmp_path)
    loaded, test = fs.load_run(tmp_path, **settings), data.splits["test"].fields
    alone = np.concatenate([loaded.probabilities(row[None]) for row in test["x"]])
    assert_close(loaded.probabilities(test["x"]), alone)
    loss = -np.log(alone[np.arange(len(alone)), test["y"]]).mean()
    assert summary["test_loss"] == pytest.approx(loss, rel=1e-4)


def test_evaluation_by_batch_is_there_on_request(caplog):
    model, x = linear(lambda w, x: (x - x.mean(0)) @ w), jnp.eye(FEATURES)
    examples = fs.Examples({"x": x}, jax.random.key(0))
    task = fs.make_task(model, support.federation(), evaluate_by_batch=True)
    start = task.init(examples.key)
    wanted = model.apply(start.params["params"], x)
    assert_close(task.apply(start, examples, train=False).outputs, wanted)
    assert not caplog.text
    fs.make_task(model, support.federation())
    assert "a batch of its own" in caplog.text
