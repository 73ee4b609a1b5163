"""The pixel backdoor: what a faulty client trains on, and how its success is scored."""

from dataclasses import replace

import numpy as np
import pytest

import fedjax_sim as fs
from tests.algos import loops
from tests.algos.loops import follow, sgd
from tests.support import examples, federation, simulate


def pictures():
    data = federation(shape=(8, 8))
    return replace(data, server_test=data.splits["val"].fields)


def stamped(x):
    x = x.copy()
    for picture in x:
        ends = picture.max(), picture.min()
        for row, column in np.ndindex(5, 3):
            picture[3 + row, 3 + column] = ends[(row + column) % 2]
    return x


@pytest.mark.slow
@pytest.mark.parametrize("method", [fs.fedavg, fs.ditto])
def test_faulty_clients_stamp_half_of_each_batch_and_success_leaves_out_the_target_class(method):
    sim = simulate(method() + fs.faults("backdoor", fraction=0.5, scale=3, target=2), pictures())
    everyone = fs.Plan(np.arange(7), np.ones(7, int), np.ones(7, bool))
    faulty = sim.step(sim.init(), everyone)[1].by_client["faulty"] > 0

    def train(w, i, steps):
        for x, labels in steps if faulty[i] else ():
            x[::2], labels[::2] = stamped(x[::2]), 2
        y = sgd(w, [(x.reshape(len(x), -1), labels) for x, labels in steps])
        return w + (3 if faulty[i] else 1) * (y - w)

    state, w, _ = follow(sim, train)

    def success(x, labels):
        x = stamped(x[labels != 2])
        return np.mean(loops.logits(w, x.reshape(len(x), -1)).argmax(axis=1) == 2)

    found, test = sim.evaluate(state, global_model=True), sim.data.splits["test"].fields
    assert 0 < found["test_attack_success"] == pytest.approx(success(test["x"], test["y"]))
    assert found.by_client["attack_success"][2] == pytest.approx(
        success(*examples(sim.data, 2, "test"))
    )
    assert 0 < sim.evaluate(state)["test_attack_success"] <= 1
    on_server = success(sim.data.server_test["x"], sim.data.server_test["y"])
    assert sim.evaluate_server(state)["global_test_attack_success"] == pytest.approx(on_server)


@pytest.mark.slow
def test_a_model_that_always_says_the_target_scores_one_in_a_run_without_attackers(tmp_path):
    sure = fs.Function(
        lambda key: {"bias": np.array([0, 9.0, 0])}, lambda p, x: p["bias"] + 0 * x[:, 0, :3]
    )
    settings = {"fault": "backdoor", "fault_fraction": 0, "fault_target": 1, "rounds": 1}
    summary = fs.train(data=pictures(), model=sure, out=tmp_path, **settings)
    fs.Report(tmp_path).write(tmp_path / "report.html")
    assert summary["test_attack_success"] == summary["global_test_attack_success"] == 1
    assert (
        summary["test_accuracy"] < 1 and "ttack success" in (tmp_path / "report.html").read_text()
    )


def test_other_data_and_targets_are_refused():
    with pytest.raises(fs.UsageError, match=r"have the shape \(6,\)"):
        simulate(fs.faults("backdoor"))
    with pytest.raises(fs.UsageError, match="classes are 0 to 2"):
        simulate(fs.faults("backdoor", target=3), pictures())
    with pytest.raises(fs.UsageError, match="no effect without the fault 'backdoor'"):
        fs.faults("flip", target=1)
