import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.loading import load
from tests.support import assert_close, federation, run, simulate

# 0 is padding and 1 is unknown. Token 5 is only ever an input.
X = np.array([[5, 2, 3, 4], [5, 3, 0, 0], [5, 2, 1, 0], [5, 0, 0, 0]])
Y = np.array([[2, 3, 4, 2], [3, 1, 0, 0], [2, 1, 4, 0], [4, 0, 0, 0]])
DATA = load(DataConfig("custom", unknown_id=1), fs.FederatedData.from_arrays(X, Y, list("aabb")))
PREDICTED = [0, 0, 3, 1, 2, 2]  # after each token
TABLE = np.eye(5, dtype=np.float32)[PREDICTED] + np.linspace(0, 0.5, 30).reshape(6, 5)


def bigrams(spec, rngs):
    assert (spec.vocab_size, spec.num_outputs) == (6, 5)
    return fs.Function(lambda key: {"table": jnp.array(TABLE)}, lambda p, x: p["table"][x])


@pytest.fixture(scope="module")
def sim():
    return simulate(fs.fedavg(), DATA, fs.make_task(bigrams, DATA, metrics="top_5_accuracy"))


def test_metrics_count_tokens_and_never_credit_unknown_or_padding(sim):
    scores = sim.evaluate(sim.init(), "train")
    # Client a has three of six right. It also predicts one unknown word and two paddings.
    assert scores.by_client["accuracy"] == pytest.approx([3 / 6, 1 / 4])
    assert scores["train_accuracy"] == pytest.approx(4 / 10)
    losses = np.log(np.exp(TABLE).sum(axis=1))[X] - TABLE[X, Y]
    assert scores["train_loss"] == pytest.approx(losses[Y != 0].mean())
    assert scores.by_client["loss"][1] == pytest.approx(losses[2:][Y[2:] != 0].mean())
    assert scores["train_perplexity"] == pytest.approx(np.exp(losses[Y != 0].mean()))
    assert scores["train_top_5_accuracy"] == pytest.approx(8 / 10)  # all but the unknown words


def test_ids_of_another_tokenizer_all_count():
    x = (np.arange(4)[:, None] + np.arange(6)) % 4
    data = fs.FederatedData.from_arrays(x, (x + 1) % 4, list("aabb"))
    perfect = fs.Function(lambda key: {}, lambda params, x: jax.nn.one_hot((x + 1) % 4, 4))
    sim = simulate(fs.fedavg(), data, fs.make_task(perfect, data))
    assert sim.evaluate(sim.init(), "train")["train_accuracy"] == 1


def test_every_real_token_has_the_same_weight_in_training(sim):
    gradient = np.zeros_like(TABLE)
    for x, y in zip(X[Y != 0], Y[Y != 0], strict=True):
        gradient[x] += np.exp(TABLE[x]) / np.exp(TABLE[x]).sum() - np.eye(5)[y]
    state, _ = run(sim, 1)
    assert_close(TABLE - sim.model(state).params["table"], 0.1 * gradient / Y.size, 1e-4)


def test_a_users_own_loss_is_the_one_reported():
    task = fs.make_task(bigrams, DATA, loss=lambda logits, examples: logits.sum(axis=(1, 2)))
    examples = fs.Examples({"x": X, "y": Y}, jax.random.key(0))
    assert_close(task.metrics["loss"].statistic(TABLE[X], examples), TABLE[X].sum(axis=(1, 2)))


@pytest.mark.parametrize(
    ("model", "data", "kind", "message"),
    [
        ("logreg", federation(), "next_token", "needs a sequence of token ids"),
        ("logreg", DATA, "multiclass", "'next_token'"),
        ("logreg", DATA, "next_token", r"needs \(2, 4, 5\)"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(model, data, kind, message):
    with pytest.raises(fs.UsageError, match=message):
        fs.make_task(model, data, kind)
