"""A run's summary compares it with a constant guess, and says when it is clearly worse."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.runs import constant_guess

COUNT = 2000


def data_of(y, x=None):
    x = np.random.default_rng(1).normal(size=(len(y), 2)) if x is None else x
    return fs.rearrange(fs.FederatedData.from_arrays(x, y, np.arange(len(y)) % 20), split="0.5,0.5")


def opposite(logit, examples):
    """A loss from which a model learns the opposite of the labels."""
    return jnp.logaddexp(0, logit * (2 * examples.y - 1))


def labels(data):
    return [np.asarray(data.splits[split].fields["y"]) for split in ("train", "test")]


def compared(data, kind, outputs, model="logreg"):
    """The summary's entries for a model that gives these outputs on the test examples."""
    task, fields = fs.make_task(model, data, kind), data.splits["test"].fields
    examples = fs.Examples({name: jnp.asarray(one) for name, one in fields.items()}, None)
    found = {n: np.asarray(m.statistic(outputs, examples)) for n, m in task.metrics.items()}
    scored = {"test": constant_guess.Scored(fields, None, found)}
    return constant_guess.compare(fs.Simulation(task, data, fs.fedavg()), scored)


def test_the_guess_for_classes_is_their_frequencies_in_training():
    data = data_of(np.random.default_rng(0).choice(3, COUNT, p=[0.2, 0.7, 0.1]))
    train, test = labels(data)
    shares = np.bincount(train) / len(train)
    found = compared(data, "multiclass", jnp.tile(jnp.array([1.0, 0, 0]), (len(test), 1)))
    assert found["constant_guess"] == {
        "test_accuracy": approx(np.mean(test == 1)),
        "test_loss": approx(-np.log(shares[test]).mean(), rel=1e-3),
    }
    assert found["worse_than_constant"] == ["test_accuracy"]


def test_clearly_is_beyond_sampling_error_and_the_loss_breaks_a_tie():
    data = data_of((np.random.default_rng(0).random(COUNT) < 0.3).astype(int))
    _, test = labels(data)
    logit = np.full(len(test), np.log(0.3 / 0.7))
    # Turning 40 cases right and 45 controls wrong loses 5 examples, with a deviation of 85**0.5.
    unlucky, sure = logit.copy(), np.where(test, 0.1, -30.0)
    unlucky[np.flatnonzero(test)[:40]] = unlucky[np.flatnonzero(test == 0)[:45]] = 0.01
    sure[np.flatnonzero(test)[:50]] = -30
    for outputs, worse in (
        (logit, []),
        (unlucky, []),
        (30 * logit, ["test_loss"]),  # as accurate as the guess, and far too sure
        (sure, []),  # a higher loss, and far more accurate
    ):
        assert compared(data, "binary", jnp.asarray(outputs))["worse_than_constant"] == worse


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_the_guess_for_a_regression_is_the_mean_in_training(scale):
    data = data_of(scale * np.random.default_rng(0).normal(5, 1, COUNT))
    train, test = labels(data)
    found = compared(data, "regression", jnp.full(len(test), 4 * scale))
    assert found["constant_guess"]["test_rmse"] == approx(
        np.sqrt(np.mean((test - train.mean()) ** 2)), rel=1e-4
    )
    assert found["worse_than_constant"] == ["test_rmse"]


@pytest.mark.slow
def test_the_guess_for_several_labels_is_each_ones_frequency():
    data = data_of((np.random.default_rng(0).random((COUNT, 2)) < [0.2, 0.9]).astype(int))
    _, test = labels(data)
    found = compared(data, "multilabel", jnp.tile(jnp.array([1.0, -1.0]), (len(test), 1)))
    assert found["constant_guess"]["test_accuracy"] == approx(np.mean(test == [0, 1]))
    assert found["worse_than_constant"] == ["test_accuracy"]


def test_a_task_with_outputs_of_its_own_shape_has_no_guess():
    data = data_of(np.arange(COUNT) % 3)
    task = replace(fs.make_task("logreg", data), kind="regression")  # three outputs, one target
    assert constant_guess.compare(fs.Simulation(task, data, fs.fedavg()), {}) == {}


@pytest.mark.slow
def test_the_guess_for_text_is_the_commonest_token_that_is_not_padding():
    rng = np.random.default_rng(0)
    tokens = rng.choice(5, (400, 3), p=[0, 0.1, 0.2, 0.5, 0.2])
    tokens[np.arange(3) >= rng.choice([1, 1, 1, 2, 3], (400, 1))] = 0  # padding fills the ends
    data = data_of(tokens, tokens)
    _, test = labels(data)
    model = fs.Function(
        lambda key: {"b": jnp.zeros((3, 5))}, lambda p, x: p["b"] + 0 * x[..., None]
    )
    found = compared(data, "next_token", jnp.zeros((*test.shape, 5)), model)
    assert found["constant_guess"]["test_accuracy"] == approx((test == 3).sum() / (test > 0).sum())


@pytest.mark.slow
def test_a_run_says_so_in_the_log_the_terminal_its_summary_and_its_report(tmp_path, caplog, capsys):
    x = np.random.default_rng(0).normal(size=(COUNT, 2))
    data = data_of((x[:, 0] > 0.5).astype(int), x).with_test_set("far", 3 * x, x[:, 0] > 0.5)
    shared = {"data": data, "task": "binary", "rounds": 3, "eval_clients": 5, "client_lr": 0.5}
    good = fs.train(**shared, out=tmp_path / "good", report=False)
    assert good["worse_than_constant"] == [] and "constant" not in caplog.text
    scored = fs.load_run(tmp_path / "good").clients(["client"], phase="test")["client"].to_pylist()
    own = [data.splits["test"].client(list(data.client_ids).index(one))["y"] for one in scored]
    assert good["constant_guess"]["test_accuracy"] == approx(1 - np.concatenate(own).mean())

    bad = fs.train(**shared, loss=opposite, out=tmp_path / "bad")
    assert bad["worse_than_constant"] == ["test_accuracy", "far_test_accuracy"]
    assert "worse than a constant guess" in caplog.text
    page = fs.Report(tmp_path / "bad").write(tmp_path / "page.html").read_text()
    assert "bad ends clearly worse than a constant" in page

    (tmp_path / "bad/summary.json").unlink()  # as if it was killed after its last checkpoint
    again = fs.train(**shared, loss=opposite, out=tmp_path / "bad", report=False)
    assert again["constant_guess"] == bad["constant_guess"]

    flags = ["train", "--num_clients=20", "--num_classes=2", "--task=binary", "--rounds=2"]
    flags.append(f"--loss={__name__}:opposite")
    assert execute([*flags, f"--out={tmp_path / 'cli'}"]) == 0
    assert "Warning: this run ends clearly worse than a constant guess" in capsys.readouterr().out
