import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import fedjax_sim as fs
from tests import support


def rounds_of(folder):
    with open(folder / "rounds.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_the_run_folder_agrees_with_itself_and_with_a_loop_over_step(tmp_path):
    data, seen = support.federation(), []
    summary = fs.train(
        data=data, rounds=5, eval_every=2, batch_size=4, out=tmp_path, callback=seen.append
    )
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["rounds"], summary["num_clients"], summary["num_params"]) == (5, 7, 21)
    assert summary["num_examples"] == 70 + 2 * 27

    rounds, clients = rounds_of(tmp_path), pq.read_table(tmp_path / "clients").to_pylist()
    assert [row["round"] for row in rounds if row["test_accuracy"]] == ["2", "4", "5"]
    assert [row["round"] for row in seen] == [1, 2, 3, 4, 5]
    for name in ("flops", "bytes_up", "bytes_down", "local_steps", "examples_trained"):
        assert summary[name] == sum(float(row[name]) for row in rounds) > 0
        assert summary[name] == sum(row[name] for row in clients if row["phase"] == "training")
    final = [row["accuracy"] for row in clients if (row["round"], row["phase"]) == (5, "test")]
    assert summary["test_accuracy_p25"] == pytest.approx(np.percentile(final, 25))

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["data_fingerprint"]) == (2, data.fingerprint)
    training = fs.Training(client_lr=config["settings"]["client_lr"], batch_size=4)
    sim = support.simulate(fs.fedavg(), training=training, clients_per_round=7)
    state, _ = support.run(sim, 5)
    support.assert_close(dict(np.load(tmp_path / "params.npz")), sim.model(state).params)
    assert summary["test_accuracy"] == sim.evaluate(state)["test_accuracy"]


def test_zero_rounds_evaluate_and_save_the_initial_model(tmp_path):
    numbers = dict(zip(("rounds", "clients_per_round", "batch_size"), np.arange(3), strict=True))
    summary = fs.train(data=support.federation(), out=tmp_path, **numbers)
    sim = support.simulate(fs.fedavg())
    support.assert_close(dict(np.load(tmp_path / "params.npz")), sim.model(sim.init()).params, 0)
    assert summary["flops"] == 0
    assert float(rounds_of(tmp_path)[0]["test_loss"]) == summary["test_loss"]


def test_divergence_names_the_round_and_keeps_what_was_logged(tmp_path):
    def rate(round):
        return 0.1 if round < 3 else 3e38

    with pytest.raises(fs.DivergedError, match="round 4"):
        fs.train(data=support.federation(), client_lr=rate, eval_every=2, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("diverged", 3)
    assert [row["round"] for row in rounds_of(tmp_path)] == ["1", "2", "3"]
    assert set(pq.read_table(tmp_path / "clients")["round"].to_pylist()) == {1, 2, 3}
    assert np.isfinite(np.load(tmp_path / "params.npz")["head/kernel"]).all()


@pytest.mark.slow
def test_fedavg_at_leafs_settings_lands_near_the_published_accuracy():
    data = fs.load_data("synthetic")
    task, training = fs.make_task("leaf_logreg", data), fs.Training(client_lr=0.1, batch_size=5)
    scores = []
    for seed in range(5):
        sim = support.simulate(
            fs.fedavg(), data, task, training=training, clients_per_round=10, seed=seed
        )
        scores.append(sim.evaluate(support.run(sim, 100)[0])["test_accuracy"])
    assert 0.68 <= np.mean(scores) <= 0.75


@pytest.mark.slow
def test_mnist_learns_and_is_scored_on_the_official_test_set(real_data, tmp_path):
    summary = fs.train(dataset="mnist", data=real_data / "mnist", rounds=5, out=tmp_path)
    assert summary["global_test_accuracy"] > 0.85


def test_settings_that_cannot_change_given_data_are_refused(tmp_path):
    with pytest.raises(fs.UsageError, match="split cannot change a FederatedData that is split"):
        fs.train(data=support.federation(), split="0.5,0.5", out=tmp_path)


def test_clients_in_several_groups_are_scored_in_each_and_reported_by_group(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (f"u{i % 4}", rng.choice(["=r/a", "r/b", "r/c"]), rng.normal(), i % 3) for i in range(90)
    ]
    with (tmp_path / "posts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("client", "forum", "length", "y"), *rows])
    table = {"dataset": "custom", "data": tmp_path / "posts.csv", "group_column": "forum"}
    fs.train(**table, split="1", model="logreg", rounds=1, out=tmp_path / "run")
    run = fs.load_run(tmp_path / "run")
    clients, forums, lengths, labels = map(np.array, zip(*rows, strict=True))
    right = run.probabilities({"length": lengths}).argmax(axis=1) == labels
    found = run.clients(phase="train_by_group").to_pylist()
    assert len(found) == len(set(zip(clients, forums, strict=True)))
    for row in found:
        own = right[(clients == row["client"]) & (forums == row["group"])]
        assert (row["num_examples"], row["accuracy"]) == (len(own), pytest.approx(own.mean()))
    by_sample = fs.Report(tmp_path / "run").figure("groups").axes[0].lines[0].get_xdata()
    expected = [right[forums == forum].mean() for forum in set(forums)]
    assert sorted(by_sample) == pytest.approx(sorted(expected))
