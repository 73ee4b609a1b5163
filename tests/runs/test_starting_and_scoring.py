"""`init_from`, further test sets, and scoring a finished run on new data."""

import shutil

import numpy as np
import pytest

import fedjax_sim as fs
from tests import support
from tests.runs.resumable import assert_same_run
from tests.support import assert_close, federation


def table(path, rows, shift=0.0, seed=0):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(60 + shift, 10, rows), rng.choice(["north", "south"], rows)
    y = np.where(age + 10 * (ward == "north") > 65, "stay", "home")
    lines = (
        f"h{i % 3},{a:.1f},{w},{c}" for i, (a, w, c) in enumerate(zip(age, ward, y, strict=True))
    )
    path.write_text("\n".join(["client,age,ward,y", *lines]))
    return path, y


@pytest.mark.slow
def test_a_run_from_another_runs_model_resumes_and_loads_without_it(tmp_path):
    """A client keeps its personal arrays as they started until it first trains."""
    sim = support.simulate(fs.fedper(personal="bias"), clients_per_round=1)
    fs.train(first := support.simulate(fs.fedavg()), rounds=2, out=tmp_path / "first")
    start = fs.load_run(tmp_path / "first", simulation=first).model()
    start.params["head/bias"] += 1
    np.savez(tmp_path / "first" / "params.npz", **start.params)
    fs.train(sim, rounds=3, init_from=tmp_path / "first" / "params.npz", out=tmp_path / "whole")
    state = sim.init(start)
    for _ in range(3):
        state, _ = sim.step(state)

    again = {"init_from": tmp_path / "first", "out": tmp_path / "halves", "eval_every": 0}
    fs.train(sim, rounds=1, **again)
    for other in (None, sim.model(state, 0)):
        with pytest.raises(fs.UsageError, match="started from another model"):
            fs.train(sim, rounds=3, **again | {"init_from": other})
    shutil.rmtree(tmp_path / "first")
    fs.train(sim, rounds=3, **again)
    for name in ("whole", "halves"):
        run = fs.load_run(tmp_path / name, simulation=sim)
        models = [(run.model(client), sim.model(state, client)) for client in (None, *range(7))]
        assert_close(*zip(*models, strict=True), 0)
    assert any(
        np.array_equal(m.params["head/bias"], start.params["head/bias"]) for m, _ in models[1:]
    )


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_start_from_a_run_with_another_scaling_is_refused(task, tmp_path):
    def train(name, seed, mean=50, **settings):
        rng = np.random.default_rng(seed)
        x = rng.normal(mean, 10, (300, 2))
        y = x[:, 0] > mean if task == "binary" else x.sum(axis=1)
        data = fs.FederatedData.from_arrays(x, y, np.arange(300) % 2)
        fs.train(data=data, task=task, rounds=0, out=tmp_path / name, **settings)

    train("first", 0)
    train("another sample", 1, init_from=tmp_path / "first")
    changes = [{"mean": 70}, {"standardize": False}]
    for change in changes + [{"standardize_targets": False}] * (task == "regression"):
        with pytest.raises(fs.UsageError, match="are scaled otherwise"):
            train("other", 0, init_from=tmp_path / "first", **change)


def test_a_start_that_does_not_fit_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", **{"head/kernel": np.zeros((6, 3)), "head/bias": np.zeros(2)})
    (tmp_path / "text.npz").write_text("weights")
    for source, message in [
        ("other.npz", r"its head/bias is \[2\], and this model's is \[3\]"),
        ("text.npz", r"Cannot read .* as an \.npz file"),
        ("absent", "no file or folder"),
        (".", "not a run folder"),
        ("run", "the run's own folder"),
    ]:
        with pytest.raises(fs.UsageError, match=message):
            fs.train(data=federation(), init_from=tmp_path / source, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_test_set_and_new_data_are_scored_as_predict_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (train, _), (new, y) = table(tmp_path / "a.csv", 90), table(tmp_path / "b.csv", 40, 8.0, 1)
    settings = {
        "dataset": "custom",
        "data": train,
        "standardize": True,
        "rounds": 20,
        "client_lr": 0.3,
    }
    summary = fs.train(**settings, test_sets="older:b.csv", out=tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    run = fs.load_run(".")
    right = run.predict(new) == y
    assert 0.5 < right.mean() < 1
    assert summary["older_test_accuracy"] == pytest.approx(right.mean())
    assert run.evaluate()["older_test_loss"] == summary["older_test_loss"]

    train.unlink()
    scores = fs.load_run(".").evaluate(new)
    assert scores["test_accuracy"] == pytest.approx(right.mean())
    by_client = [right[client::3].mean() for client in range(3)]
    assert scores["test_accuracy_client_mean"] == pytest.approx(np.mean(by_client))
    new.write_text(new.read_text().replace(",y", ",outcome"))
    assert run.evaluate(new, label_column="outcome") == scores


def test_of_split_data_only_the_test_examples_are_scored(tmp_path):
    summary = fs.train(data=federation(), rounds=1, out=tmp_path)
    scores = fs.load_run(tmp_path).evaluate(federation())
    assert scores == pytest.approx({key: summary[key] for key in scores})


def test_a_cosine_ends_with_the_run_which_then_cannot_be_extended(tmp_path):
    shared = {"data": federation(), "client_lr": 0.2, "rounds": 4}
    flags = {"lr_schedule": "cosine", "warmup_rounds": 2, "server_lr_schedule": "step:3:0.5"}
    fs.train(**shared, **flags, out=tmp_path / "flags")
    rates = {
        "client_lr": lambda t: [0.1, 0.2, 0.2, 0.1, 0][t],
        "server_lr": lambda t: 1 / (1 + t // 3),
    }
    fs.train(**shared | rates, out=tmp_path / "functions")
    assert_same_run(tmp_path / "flags", tmp_path / "functions")
    with pytest.raises(fs.UsageError, match=r"cosine:4.*they must stay 4"):
        fs.train(**shared | {"rounds": 8}, **flags, out=tmp_path / "flags")


def test_token_ids_that_the_model_lacks_are_refused(tmp_path):
    x = np.arange(40).reshape(20, 2) % 10
    data = fs.FederatedData.from_arrays(x, x[:, 0] % 4 // 2, np.arange(20) % 2)
    fs.train(data=data, model="bag_logreg", rounds=0, out=tmp_path)
    with pytest.raises(fs.UsageError, match="token id 10, and the model's end at 9"):
        fs.load_run(tmp_path).evaluate(fs.FederatedData.from_arrays(x + 1, x[:, 0] % 4 // 2))


def test_a_run_whose_features_mean_something_else_is_no_start(tmp_path):
    shared = {"dataset": "custom", "data": table(tmp_path / "a.csv", 60)[0], "rounds": 0}
    fs.train(**shared, columns="age,ward", out=tmp_path / "first")
    with pytest.raises(fs.UsageError, match=r"feature number 0 is 'age'.*params\.npz"):
        fs.train(**shared, columns="ward,age", init_from=tmp_path / "first", out=tmp_path / "next")
