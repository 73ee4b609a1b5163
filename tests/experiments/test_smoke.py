"""Every script at smoke scale, on files whose patterns say what its table must show."""

import csv
import importlib

import numpy as np
import pytest
from PIL import Image

import fedjax_sim as fs
from experiments.lab import Lab, conduct

pytestmark = pytest.mark.slow


def call(script, out):
    conduct(importlib.import_module(f"experiments.{script}").run, Lab("smoke", out))
    assert np.asarray(Image.open(out / "figure.png").convert("L")).std() > 5
    with (out / "table.csv").open(newline="") as file:
        return [{name: number(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def number(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


@pytest.fixture
def table(request, tmp_path):
    """The rows of the script that the test is named after."""
    return call(request.node.name.removeprefix("test_"), tmp_path)


def column(table, name, by="Method"):
    return {row[by]: row[name] for row in table}


def assert_retrains_nothing(script, out, table):
    def written():
        return {file: file.stat().st_mtime_ns for file in out.rglob("rounds.csv")}

    before = written()
    assert call(script, out) == table
    assert written() == before != {}


def test_leaf_statistics(table):
    assert column(table, "Examples", by="Data set") == {
        "synthetic": 107_553,
        "femnist": 1000,
        "shakespeare": pytest.approx(4 * (4 * 16 * 4.7 - 80), rel=0.05),
        "sent140": 4 * (3 + 10 + 30 + 100),
        "celeba": 160,
        "reddit": 60,
    }
    assert table[0]["Deviation"] == pytest.approx(213.2155, abs=1e-4)  # as LEAF's site has it


def test_leaf_synthetic(table):
    accuracy = column(table, "Accuracy %")
    assert accuracy["Local"] > accuracy["FedAvg"] > 20
    assert accuracy["Local"] == pytest.approx(accuracy["Commonest label"], abs=5)
    assert column(table, "Seeds")["FedAvg"] == 2


def test_leaf_celeba(table):
    accuracy = column(table, "Accuracy %")
    assert accuracy["FedAvg"] == 100
    assert accuracy["Local"] > 60  # it has had five steps, and chance is 50


def test_leaf_reddit(table):
    assert [row["Accuracy %"] > 100 / 18 for row in table] == [True, True]  # 18 tokens


def test_leaf_reptile(table):
    fedavg, fedavg_tuned, reptile, reptile_tuned = (row["Accuracy %"] for row in table)
    assert fedavg_tuned > fedavg > 20
    assert reptile_tuned > reptile > 20


def test_leaf_femnist_cost(table, tmp_path):
    fedavg, minibatch = (row for row in table if row["Target %"] == 75)
    for row, folder in ((fedavg, "fedavg-c3-e1-b10"), (minibatch, "minibatch-c3-f0.1")):
        run = fs.load_run(tmp_path / "runs" / folder)
        *before, last = run.rounds()["test_accuracy"].to_pylist()
        assert max(before) < 0.75 <= last
        assert (run.status, run.summary["flops"]) == ("finished", pytest.approx(row["FLOPs"]))
        assert row["Bytes up"] == row["Rounds"] * 3 * (784 + 1) * 62 * 4
    assert_retrains_nothing("leaf_femnist_cost", tmp_path, table)


def test_leaf_shakespeare(table):
    one, _, twenty = table
    assert [row["Round"] for row in table] == [2, 4, 2]
    steps = 2 * 4  # two roles of 40 training windows, in batches of 10
    assert [row["Local steps"] / row["Round"] for row in table] == [steps, steps, 20 * steps]
    assert twenty["Training loss"] < one["Training loss"] < np.log(80)


def test_leaf_sent140(table):
    assert column(table, "Users", by="k") == {3: 16, 10: 12, 30: 8, 100: 4}
    assert min(row["p50"] for row in table) > 90


def test_mnist_dirichlet(table):
    assert list(column(table, "Rate").values()) == [0.3] * 6  # and not 0.0001
    accuracy = column(table, "Accuracy %")
    assert accuracy["Centralized"] == max(accuracy.values())
    assert min(accuracy.values()) > 50


def test_mnist_fedsgd(table):
    distance = column(table, "Relative distance to centralized")
    assert distance["FedSGD"] < 1e-6 < 1e-2 < distance["FedAvg"]


def test_mnist_digits(table, tmp_path):
    iid, skewed = table
    assert iid["Last round %"] > iid["Round 3 %"] > 10
    assert skewed["Last round %"] > skewed["Round 3 %"] > 10
    assert_retrains_nothing("mnist_digits", tmp_path, table)


def test_mnist_sam(table):
    plain, aware = table
    assert (plain["Radius"], aware["Radius"]) == (0, 0.3)
    assert 0 < aware["Sharpness"] != plain["Sharpness"] > 0
    assert min(plain["Accuracy %"], aware["Accuracy %"]) > 20


def test_fedntd_forgetting(table):
    fedavg, fedntd = table
    assert min(fedavg["Accuracy %"], fedntd["Accuracy %"]) > 20
    assert abs(fedavg["Forgetting"]) < 1
    assert fedntd["Forgetting"] != fedavg["Forgetting"]


def test_fedinit_divergence(table):
    plain, relaxed = (row["Divergence in the second half"] for row in table)
    assert 0 < relaxed != plain > 0
    assert min(row["Accuracy %"] for row in table) > 20


def test_fcfl_adult(table):
    for free, bound in zip(table[:2], table[2:], strict=True):
        assert free["Client"] == bound["Client"]
        assert bound["Parity gap"] < 0.2 < free["Parity gap"]
        assert free["Accuracy %"] > bound["Accuracy %"] > 60


def test_tramark_watermarks(table):
    (row,) = table
    assert row["Traced %"] >= 90
    assert min(row["Accuracy %"], row["FedAvg's %"]) > 50


def test_mocha_multitask(table):
    error = column(table, "Error %")
    assert max(error["MOCHA"], error["Local"]) < 20 < 35 < error["Global"]


def test_template(table, tmp_path):
    chosen = column(table, "Chosen")
    assert len(chosen) == 6
    assert "bound=" in chosen["Mine"]
    assert min(row["Accuracy %"] for row in table) > 20
    assert "SCAFFOLD" in (tmp_path / "table.tex").read_text()


def test_hypergradient(table):
    loss = column(table, "Validation loss")
    assert max(loss["Hypergradient"], loss["Grid"]) < 0.8 * loss["Start"]


def test_spoken_digits(table):
    accuracies = column(table, "Accuracy %", by="Run")
    assert list(accuracies) == ["seed 0", "a", "b"] and min(accuracies.values()) > 80


def test_lora_methods(table):
    fedsa, head, guess = table
    assert (fedsa["Bytes up"], head["Bytes down"]) == (4 * 8 * (784 + 200), 4 * 201 * 10)
    assert fedsa["Accuracy %"] > head["Accuracy %"] > guess["Accuracy %"] > 10


def test_femnist_time(table):
    seconds = column(table, "Seconds to it")
    assert seconds["FedBuff"] < seconds["FedAvg"] and seconds["Over-selection"] < seconds["FedAvg"]


def test_mnist_topologies(table):
    model, sent = 4 * 7850, column(table, "Bytes", by="Network")
    assert sent["Star"] == sent["Ring"] == 10 * 8 * 2 * model
    assert sent["Hierarchy"] == sent["Star"] + 2 * 4 * 2 * model
    assert min(row["Accuracy %"] for row in table) > 50


def test_mnist_rounds(table):
    rounds = column(table, "Rounds", by="Start")
    assert list(rounds) == ["Glorot", "Glorot, in NumPy", "normal 0.1"]
    assert 0 < rounds["Glorot"] == pytest.approx(rounds["Glorot, in NumPy"], abs=1)


def test_flamby_heart(table):
    assert len(table) == 7 and column(table, "Accuracy %")["Pooled"] > 80


def test_pfedme_mnist(table):
    seed, mean, _ = table
    assert mean["Best %"] == seed["Best %"] >= seed["Last round %"] > 50


def test_ifca_rotated(table):
    assert table[0]["Least recovered %"] >= 50  # one cluster for all would have a quarter
    assert min(row["Accuracy %"] for row in table) > 50


def test_attacks_and_rules(table):
    flip, _, success = table
    assert flip["mean"] < 50 < flip["median"]
    assert success["mean"] > success["median"]


def test_femnist_personalized(table):
    sent = column(table, "Bytes up")
    assert sent["FedAvg, fine-tuned"] - sent["FedRep"] == 8 * 4 * 4 * 201 * 62
    assert min(row["Accuracy %"] for row in table) > 50
