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
