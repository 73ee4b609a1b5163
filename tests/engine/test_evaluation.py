from dataclasses import replace

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.evaluation import by_client, global_model
from tests import support
from tests.support import examples, matrix, run, simulate


def by_hand(w, x, y):
    correct = (np.column_stack([x, np.ones(len(x))]) @ w).argmax(axis=1) == y
    return correct.mean(), support.softmax_loss_and_gradient(w, x, y)[0]


def test_scores_by_client_their_percentiles_and_the_servers_set_match_numpy(monkeypatch):
    monkeypatch.setattr(global_model, "_SLICE_ROWS", 16)  # slices then cut across clients
    data = support.federation()
    sim = simulate(fs.fedavg(), replace(data, server_test=data.splits["val"].fields))
    state, _ = run(sim, 1)
    w, found = matrix(sim.model(state).params), sim.evaluate(state, "train")
    expected = np.array([by_hand(w, *examples(data, client)) for client in range(7)])
    for name, values in zip(("accuracy", "loss"), expected.T, strict=True):
        each_example = np.repeat(values, support.SIZES)
        summary = {"": each_example.mean(), "_client_mean": values.mean()}
        for level in (10, 25, 50, 75, 90):
            summary[f"_p{level}"] = np.percentile(values, level)
            summary[f"_weighted_p{level}"] = np.percentile(each_example, level)
        assert found.by_client[name] == pytest.approx(values, rel=1e-5)
        assert {k: found[f"train_{name}{k}"] for k in summary} == pytest.approx(summary, rel=1e-5)
    accuracy, loss = by_hand(w, **data.splits["val"].fields)
    on_server = {"global_test_accuracy": accuracy, "global_test_loss": loss}
    assert dict(sim.evaluate_server(state)) == pytest.approx(on_server, rel=1e-5)


def test_each_client_is_scored_with_its_own_model(monkeypatch):
    monkeypatch.setattr(by_client, "_GROUP_CLIENTS", 3)
    sim = simulate(fs.fedper(personal="bias"), chunk_size=2)
    state, _ = run(sim, 2)
    models = [matrix(sim.model(state, client).params) for client in range(7)]
    assert len({model.tobytes() for model in models}) > 4
    expected = [by_hand(w, *examples(sim.data, client))[1] for client, w in enumerate(models)]
    assert sim.evaluate(state, "train").by_client["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_fine_tuning_takes_a_momentum_of_zero_with_any_optimizer():
    sim = simulate(fs.fedavg())
    state, tuning = sim.init(), fs.Training(client_optimizer="adam", client_momentum=0.0)
    before, after = (sim.evaluate(state, "train", finetune=one) for one in (None, tuning))
    assert after["train_loss"] < before["train_loss"]


def test_a_missing_split_or_server_set_is_named():
    sim = simulate(fs.fedavg(), debug=True)
    with pytest.raises(fs.UsageError, match="no 'valid' split"):
        sim.evaluate(sim.init(), "valid")
    with pytest.raises(fs.UsageError, match="no server-side test set"):
        sim.evaluate_server(sim.init())


@pytest.mark.four_devices
@pytest.mark.parametrize("personal", [False, support.slow(True)])
def test_a_sample_of_clients_gets_the_scores_that_it_has_among_all(personal):
    sim = simulate(fs.ditto() if personal else fs.fedavg(), devices=support.devices(3))
    state = run(sim, 1)[0]
    everyone, sample = sim.evaluate(state), sim.evaluate(state, clients=[5, 1, 2])
    assert sample.by_client["client"].tolist() == [1, 2, 5]
    losses, sizes = (everyone.by_client[name][[1, 2, 5]] for name in ("loss", "num_examples"))
    np.testing.assert_allclose(sample.by_client["loss"], losses, rtol=1e-5)
    assert sample["test_loss"] == pytest.approx(np.average(losses, weights=sizes), rel=1e-5)
    with pytest.raises(fs.UsageError, match="indices from 0 to 6"):
        sim.evaluate(state, clients=[7])
