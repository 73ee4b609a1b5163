"""The evaluation-time diagnostics against NumPy."""

import csv
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from fedjax_sim.runs import diagnostics
from tests.support import examples, federation, matrix, run, simulate


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def by_class(w, fields, classes):
    right = (with_ones(fields["x"]) @ w).argmax(axis=1) == fields["y"]
    own = (right[fields["y"] == label] for label in range(classes))
    return np.array([hits.mean() if len(hits) else np.nan for hits in own])


def softmax_sharpness(w, x):
    x = with_ones(x)
    p = np.exp(x @ w) / np.exp(x @ w).sum(axis=1, keepdims=True)
    terms = (
        np.kron(np.outer(a, a), np.diag(q) - np.outer(q, q)) for a, q in zip(x, p, strict=True)
    )
    return np.linalg.eigvalsh(sum(terms) / len(x))[-1]


def gap(predicted, groups):
    rates = [predicted[groups == group].mean() for group in set(groups.tolist())]
    return max(rates) - min(rates) if len(rates) > 1 else np.nan


@cache
def sensitive(values=(0, 1)):
    """Two classes; client 0 has one group only, and the server's test set has no groups."""
    data, rng = federation(sizes=(9, 40, 60, 70), classes=2), np.random.default_rng(1)
    train = data.splits["train"]
    groups = rng.choice(values, len(train))
    groups[:9] = values[0]
    split = Split({**train.fields, "sensitive": groups}, train.offsets)
    splits = {"train": split, "test": split}
    return replace(data, splits=splits, server_test=data.splits["test"].fields)


@pytest.mark.slow
def test_a_run_logs_all_of_them_as_numpy_has_them(tmp_path):
    data, models = sensitive(), []

    def update(server, uploads, context):  # FedAvg's, which also logs the model
        server, _ = fs.fedavg().update(server, uploads, context)
        w = jnp.vstack([server.model.params["head/kernel"], server.model.params["head/bias"]])
        return server, {f"w{i}": value for i, value in enumerate(w.ravel())}

    summary = fs.train(
        data=data,
        algorithm=replace(fs.fedavg(), update=update),
        diagnostics="forgetting, sharpness,disparity",
        callback=lambda row: models.append(np.reshape([row[f"w{i}"] for i in range(14)], (7, 2))),
        rounds=5,
        eval_every=1,
        clients_per_round=1,
        client_lr=0.5,
        out=tmp_path,
    )
    with (tmp_path / "rounds.csv").open() as file:
        rows = list(csv.DictReader(file))
    test = data.splits["test"].fields
    for name, fields in (("test", test), ("global_test", data.server_test)):
        history = np.array([by_class(w, fields, 2) for w in models])
        logged = [[float(row[f"{name}_accuracy_class_{c}"]) for c in range(2)] for row in rows]
        np.testing.assert_allclose(logged, history)
        lost = [(history[:t].max(axis=0) - history[t]).mean() for t in range(1, 5)]
        assert np.any(lost)
        assert rows[0][f"{name}_forgetting"] == ""
        assert [float(row[f"{name}_forgetting"]) for row in rows[1:]] == pytest.approx(lost)
        assert diagnostics.forgetting(history) == pytest.approx(summary[f"{name}_forgetting"])
    sharp = [softmax_sharpness(w, test["x"]) for w in models]
    assert [float(row["sharpness"]) for row in rows] == pytest.approx(sharp, rel=2e-3)

    predicted = (with_ones(test["x"]) @ models[-1]).argmax(axis=1)
    owner = np.repeat(np.arange(4), data.splits["test"].sizes)
    table = pq.read_table(tmp_path / "clients", filters=[("phase", "=", "test"), ("round", "=", 5)])
    for name, counted in (
        ("demographic_parity", owner >= 0),
        ("equal_opportunity", test["y"] == 1),
    ):
        chosen = [counted & (owner == client) for client in range(4)] + [counted]
        *gaps, pooled = (gap(predicted[rows], test["sensitive"][rows]) for rows in chosen)
        np.testing.assert_allclose(table[f"{name}_gap"].to_numpy(), gaps, atol=1e-12)
        assert summary[f"test_{name}_gap"] == pytest.approx(pooled)
        assert summary[f"test_{name}_gap_client_max"] == pytest.approx(np.nanmax(gaps))
        assert summary[f"global_test_{name}_gap"] is None


def test_disparity_of_a_binary_task_over_three_groups():
    data = sensitive((2.5, 3.0, 7.0))
    task = fs.make_task("logreg", data, "binary", metrics=diagnostics.disparity(data))
    sim = simulate(fs.fedavg(), data, task)
    state, test = sim.init(), data.splits["test"].fields
    predicted = with_ones(test["x"]) @ matrix(sim.model(state).params)[:, 0] >= 0
    wanted = gap(predicted, test["sensitive"])
    assert wanted > 0
    assert sim.evaluate(state)["test_demographic_parity_gap"] == pytest.approx(wanted)


@pytest.mark.slow
def test_class_accuracy_and_sharpness_follow_each_clients_own_model():
    data = replace(federation(), num_classes=4)  # the last class has no examples
    sim = simulate(fs.fedper(personal="bias"), data, training=fs.Training(client_lr=1.0))
    state, _ = run(sim, 2)
    models = [matrix(sim.model(state, client).params) for client in range(7)]
    guesses = [(with_ones(examples(data, i, "val")[0]) @ models[i]).argmax(1) for i in range(7)]
    guesses, labels = np.concatenate(guesses), data.splits["val"].fields["y"]
    wanted = [(guesses[labels == label] == label).mean() for label in range(3)]
    np.testing.assert_allclose(diagnostics.class_accuracy(sim, state, "val"), [*wanted, np.nan])
    own = softmax_sharpness(models[6], examples(data, 6)[0])
    assert diagnostics.sharpness(sim, state, client=6) == pytest.approx(own, rel=2e-3)


@pytest.mark.parametrize(
    ("curvatures", "largest"),
    [([-9.0, 2.0, 1.0], 2.0), ([0.0, 0.0], 0.0), (np.linspace(-1, 3, 500) ** 3, 27.0)],
)
def test_sharpness_is_the_largest_eigenvalue_and_not_the_largest_in_size(curvatures, largest):
    def apply(w, x):
        return jnp.full(len(x), jnp.sum(jnp.asarray(curvatures) * w**2) / 2)

    data = federation()
    model = fs.Function(lambda key: jnp.ones(len(curvatures)), apply)
    task = fs.make_task(model, data, "regression", loss=lambda outputs, examples: outputs)
    sim = simulate(fs.fedavg(), data, task)
    assert diagnostics.sharpness(sim, sim.init(), examples=5) == pytest.approx(largest, rel=1e-2)


def test_forgetting_skips_absent_classes_and_may_be_negative():
    assert diagnostics.forgetting([[0.25, np.nan], [0.75, np.nan]]) == -0.5
    assert np.isnan(diagnostics.forgetting([[0.5, 0.5]]))
    with pytest.raises(fs.UsageError, match=r"\[evaluations, classes\]"):
        diagnostics.forgetting([0.5, 0.5])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"diagnostics": "sharpnes"}, "Did you mean 'sharpness'"),
        ({"diagnostics": "conflicts"}, r"--algorithm=fedavg\+conflicts"),
        ({"diagnostics": "disparity", "data": federation()}, "--sensitive_column"),
        ({"diagnostics": "disparity", "data": replace(sensitive(), num_classes=3)}, "two classes"),
        ({"diagnostics": "disparity", "data": sensitive((4,))}, "sensitive values is 1"),
        ({"diagnostics": "disparity", "task": "regression"}, "multiclass or binary task"),
        ({"diagnostics": ["forgetting"], "task": "regression"}, "multiclass or binary task"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_nothing_written(settings, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        fs.train(**{"data": sensitive(), "out": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_sharpness_of_a_convolutional_model_matches_its_whole_hessian():
    def apply(w, x):
        maps = jax.lax.conv(x.transpose(0, 3, 1, 2), w[:8].reshape(2, 1, 2, 2), (1, 1), "SAME")
        pooled = nnx.max_pool(jnp.tanh(maps).transpose(0, 2, 3, 1), (2, 2), strides=(2, 2))
        return pooled.reshape(len(x), -1) @ w[8:].reshape(8, 3)

    data, w = federation(shape=(4, 4, 1)), jnp.sin(jnp.arange(32.0)) / 2
    train = data.splits["train"].fields

    def loss(w):
        return -jax.nn.log_softmax(apply(w, train["x"]))[np.arange(70), train["y"]].mean()

    sim = simulate(fs.fedavg(), data, fs.make_task(fs.Function(lambda key: w, apply), data))
    wanted = np.linalg.eigvalsh(jax.jit(jax.hessian(loss))(w))[-1]
    assert diagnostics.sharpness(sim, sim.init()) == pytest.approx(wanted, rel=2e-3)
