import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.models import metrics
from tests import support


def auroc_by_pairs(pairs):
    positive, negative = ([s for s, label in pairs if label == wanted] for wanted in (1, 0))
    wins = [(p > n) + (p == n) / 2 for p in positive for n in negative]
    return np.mean(wins) if wins else np.nan


scored = st.tuples(st.integers(-2, 2), st.integers(0, 1))


@given(st.lists(st.lists(scored, max_size=8), min_size=1, max_size=5))
def test_auroc_is_the_share_of_pairs_in_order_for_each_client_and_for_all(clients):
    everyone = [pair for client in clients for pair in client]
    statistics, value = np.array(everyone, "float32").reshape(-1, 2), metrics.auroc(None).value
    by_client = value(statistics, np.cumsum([0, *map(len, clients)]))
    assert by_client == pytest.approx([auroc_by_pairs(c) for c in clients], nan_ok=True)
    pooled = value(statistics, np.array([0, len(everyone)]))
    assert pooled == pytest.approx([auroc_by_pairs(everyone)], nan_ok=True)


def test_a_binary_task_on_a_worked_example():
    logits = np.array([[2], [-1], [0.5], [-3], [1], [3]], "float32")
    y = np.array([1, 1, 0, 0, 1, 1])
    data = fs.FederatedData.from_arrays(logits, y, list("aaaabb"))
    task = fs.make_task(fs.Function(lambda key: {}, lambda params, x: x), data, "binary")
    sim = support.simulate(fs.fedavg(), data, task)
    found = sim.evaluate(sim.init(), "train")
    assert found["train_accuracy"] == pytest.approx(4 / 6)
    assert found["train_f1"] == pytest.approx(3 / 4)
    assert found["train_auroc"] == pytest.approx(7 / 8)
    assert found.by_client["auroc"] == pytest.approx([3 / 4, np.nan], nan_ok=True)
    assert found["train_loss"] == pytest.approx(np.log1p(np.exp((1 - 2 * y) * logits[:, 0])).mean())


def scores_of(outputs, y, clients, kind=None, **more):
    """The task of a model that returns its inputs, and its evaluation."""
    data = fs.FederatedData.from_arrays(np.float32(outputs), y, clients)
    task = fs.make_task(fs.Function(lambda key: {}, lambda params, x: x), data, kind, **more)
    sim = support.simulate(fs.fedavg(), data, task)
    return task, sim.evaluate(sim.init(), "train")


def f1_of(predicted, actual):
    return 2 * (predicted & actual).sum() / (predicted.sum() + actual.sum())


def test_f1_is_of_the_rare_class_also_where_that_is_class_zero():
    y = ["case"] + ["control"] * 9
    _, found = scores_of(np.ones((10, 1)), y, [0] * 10, "binary", metrics=["balanced_accuracy"])
    assert found["train_accuracy"] == pytest.approx(0.9)
    assert (found["train_f1"], found["train_balanced_accuracy"]) == (0, 0.5)


def test_metrics_by_name_for_each_client_and_for_all():
    rng = np.random.default_rng(0)
    logits, y, clients = rng.normal(size=(40, 6)), rng.integers(6, size=40), np.arange(40) % 5
    names = "macro_f1,balanced_accuracy,top_2_accuracy,perplexity"
    _, found = scores_of(logits, y, clients, metrics=names)

    def expected(logits, y):
        predicted = logits.argmax(axis=1)
        likelihood = np.exp(logits[np.arange(len(y)), y]) / np.exp(logits).sum(axis=1)
        return [
            np.mean([f1_of(predicted == c, y == c) for c in {*y, *predicted}]),
            np.mean([(predicted[y == c] == c).mean() for c in set(y)]),
            (logits.argsort(axis=1)[:, -2:] == y[:, None]).any(axis=1).mean(),
            likelihood.prod() ** (-1 / len(y)),
        ]

    pooled = [found[f"train_{name}"] for name in names.split(",")]
    assert pooled == pytest.approx(expected(logits, y), rel=1e-5)
    np.testing.assert_allclose(
        np.transpose([found.by_client[name] for name in names.split(",")]),
        [expected(logits[clients == c], y[clients == c]) for c in range(5)],
        rtol=1e-5,
    )


def test_a_constant_model_gains_nothing_from_ties_in_top_k():
    assert metrics.is_in_top_k(np.zeros((4, 4)), np.arange(4), 2).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_rows_of_zeros_and_ones_are_a_multilabel_task(dtype):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(30, 3)), rng.random((30, 3)) < [0.1, 0.3, 0.6]
    task, found = scores_of(logits, y.astype(dtype), np.arange(30) % 2)
    predicted = logits > 0
    assert task.kind == "multilabel"
    assert {name: found[f"train_{name}"] for name in task.metrics} == pytest.approx(
        {
            "loss": np.log1p(np.exp((1 - 2 * y) * logits)).sum(axis=1).mean(),
            "accuracy": (predicted == y).mean(),
            "exact_match": (predicted == y).all(axis=1).mean(),
            "micro_f1": f1_of(predicted, y),
            "macro_f1": np.mean([f1_of(predicted[:, c], y[:, c]) for c in range(3)]),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize(
    ("kind", "names", "message"),
    [
        ("multiclass", "macro_f2", "Did you mean 'macro_f1'"),
        ("regression", "top_5_accuracy", "Choose from: rmse, mae"),
        ("multilabel", None, "needs a row of zeros and ones"),
    ],
)
def test_a_metric_or_a_kind_that_does_not_fit_is_refused(kind, names, message):
    with pytest.raises(fs.UsageError, match=message):
        fs.make_task("logreg", support.federation(), kind, metrics=names)
