"""What a run saves beside its global model."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.federated import Scaling
from fedjax_sim.data.preprocessing import Preprocessing
from tests import support


def saved_preprocessing(folder):
    return Preprocessing.from_dict(json.loads((folder / "preprocessing.json").read_text()))


def test_models_that_the_server_holds_for_clients_are_saved_with_their_ids(tmp_path):
    def own(server, client):
        bias = jnp.full(3, client.index + 0.5)
        return fs.Model(server.model.params | {"head/bias": bias}, {})

    data = support.federation()
    fs.train(data=data, algorithm=replace(fs.fedavg(), client_model=own), rounds=0, out=tmp_path)
    shared = np.load(tmp_path / "params.npz")
    for index in range(data.num_clients):
        saved = np.load(tmp_path / "client_params" / f"{index}.npz")
        assert saved.files == shared.files
        assert np.array_equal(saved["head/kernel"], shared["head/kernel"])
        assert saved["head/bias"].tolist() == [index + 0.5] * 3
    listed = json.loads((tmp_path / "client_params" / "client_ids.json").read_text())
    assert listed == {"format_version": 1, "client_ids": data.client_ids.tolist()}


def test_the_scaling_of_data_built_in_python_is_saved_and_private_models_are_not(tmp_path):
    scaling = Scaling(np.arange(1.0, 7.0), -2.0)
    data = replace(support.federation(), scaling=scaling, label_names=("a", "b", "c"))
    fs.train(data=data, personal="bias", rounds=0, out=tmp_path)
    fitted, x = saved_preprocessing(tmp_path), data.splits["test"].fields["x"]
    support.assert_close(fitted.apply(x), x * np.arange(1, 7) - 2)
    assert fitted.label_names == ("a", "b", "c")
    assert not (tmp_path / "client_params").exists()


def test_a_run_folder_is_enough_to_score_the_raw_rows_of_a_table(tmp_path):
    rng = np.random.default_rng(0)
    ages = [str(age) if age % 7 else "" for age in rng.integers(20, 90, 60)]
    wards, outcomes = rng.choice(["A", "B", "Süd"], 60), rng.choice(["home", "stay"], 60)
    rows = zip(rng.choice(["h1", "h2"], 60), ages, wards, outcomes, strict=True)
    table, out = tmp_path / "visits.csv", tmp_path / "run"
    table.write_text("client,age,ward,y\n" + "\n".join(map(",".join, rows)), encoding="utf-8")
    summary = fs.train(
        dataset="custom", data=table, impute="mean", standardize=True, split="1", rounds=0, out=out
    )
    fitted = saved_preprocessing(out)
    labels = np.array([fitted.label_names.index(name) for name in outcomes])
    w = support.matrix(np.load(out / "params.npz"))
    loss, _ = support.softmax_loss_and_gradient(w, fitted.apply(table), labels)
    assert summary["eval_train_loss"] == pytest.approx(loss, rel=1e-5)
