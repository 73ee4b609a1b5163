"""A report sets no target by a collapsed run, says what its scores are, and reads odd files."""

import csv
import json

import pytest

from fedjax_sim import Report, UsageError
from tests.report.folders import LEAF_STAT, LEAF_SYS, read_page, write_leaf, write_run

pytestmark = pytest.mark.usefixtures("few_figures")


def rows(*given, **options):
    return Report(*given, **options).results.to_pylist()


def amend(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def runs(folder, curves, guess=None, metric="accuracy"):
    """A series for each curve. Without `guess`, the folders are as format 1 left them."""
    folders = []
    for number, curve in enumerate(curves):
        folders.append(write_run(folder / f"run{number}", curve, metric=metric, client_lr=number))
        if guess is not None:
            amend(folders[-1] / "summary.json", constant_guess={f"test_{metric}": guess})
    return folders


GOOD = [(0.5, 0.8, 0.915), (0.4, 0.7, 0.885)]


@pytest.mark.parametrize(
    ("curves", "guess", "metric", "target"),
    [
        ([*GOOD, (0.135, 0.1, 0.1)], None, "accuracy", 0.88),
        ([*GOOD, (0.3, 0.605, 0.1)], 0.11, "accuracy", 0.88),  # it learned, and then collapsed
        ([*GOOD, (0.765, 0.765, 0.765)], 0.765, "accuracy", 0.88),  # the larger of two classes
        ([*GOOD, (0.2, 0.3, 0.455)], 0.11, "accuracy", 0.45),  # slow, and sound
        ([(3, 2, 1.05), (3, 2, 1.25), (9, 50, 400)], None, "rmse", 1.3),
        ([(3, 2, 1.05), (3, 2, 1.25), (1.5, 1.5, 1.5)], 1.5, "rmse", 1.3),
    ],
)
def test_a_collapsed_run_sets_no_target(tmp_path, curves, guess, metric, target):
    found = rows(*runs(tmp_path, curves, guess, metric))
    assert [row["target"] for row in found] == [target] * 3
    assert [row["reached_target"] for row in found] == [1, 1, int(target == 0.45)]


def test_the_page_names_a_collapsed_run_whatever_the_metric(tmp_path):
    folders = runs(tmp_path, [*GOOD, (0.1, 0.1, 0.05)], 0.11)
    amend(folders[2] / "summary.json", worse_than_constant=["test_accuracy"])
    report = Report(*folders, metric="loss")
    assert report.results["target"].to_pylist() == [1.2] * 3  # the loss is 2 - accuracy
    assert report.results["worse_than_constant"].to_pylist() == [0, 0, 1]
    page, _ = read_page(report, tmp_path)
    assert "sets no target: run2." in page
    assert "run2 ends clearly worse than a constant guess: test_accuracy is 0.05 against" in page
    assert (
        "constant guess, for: fedavg, client_lr=2" in report.write(tmp_path / "t.tex").read_text()
    )
    assert rows(folders[2])[0]["target"] is None


@pytest.mark.parametrize(
    "personal",
    [
        {"algorithm": "mine", "resolved": {"personal_models": True}},
        {"algorithm": "fedprox+ditto"},
        {"algorithm": "<local>", "resolved": {"algorithm": "local"}},
        {"algorithm": "fedprox", "personal": "head"},
    ],
)
def test_personal_and_global_scores_are_marked(tmp_path, personal):
    more = {"more": {"global_test_accuracy": 0.5}}
    folders = write_run(tmp_path / "a", **more), write_run(tmp_path / "b", **more, **personal)
    assert [row["model"] for row in rows(*folders)] == ["global", "personal"]
    assert [row["model"] for row in rows(*folders, split="global_test")] == ["global"] * 2
    for metrics in (None, "accuracy,loss"):
        table = Report(*folders, metrics=metrics).write(tmp_path / "t.tex").read_text()
        first, second = [line for line in table.splitlines() if "70.0" in line]
        assert first.startswith("fedavg (global)") and " (personal)" in second
    assert "personal model." in Report(folders[1]).write(tmp_path / "t.tex").read_text()


def test_prepared_data_is_named_by_its_partition_and_joined_over_its_seeds(tmp_path):
    folders = [
        write_run(
            tmp_path / f"{place}{seed}",
            data="<FederatedData>",
            fingerprint=f"{place}{seed}",
            resolved={"client_settings": {"partition": partition, "data_seed": seed}},
        )
        for place, partition in enumerate(("iid", "dirichlet:0.1"))
        for seed in (0, 1)
    ]
    covers = "the partition and split, with one initial model"
    assert [(row["setting"], row["seeds"], row["spread_covers"]) for row in rows(*folders)] == [
        ("partition=iid", 2, covers),
        ("partition=dirichlet:0.1", 2, covers),
    ]


def test_a_metric_that_is_in_percent_already_is_not_scaled(tmp_path):
    report = Report(write_run(tmp_path / "a", (60, 70, 80), metric="my_accuracy"), target=75)
    assert "$80.000$" in report.write(tmp_path / "t.tex").read_text()


@pytest.mark.parametrize("value", ["80", "-0.5", "1.5"])
def test_leafs_accuracy_outside_0_to_1_is_refused(tmp_path, value):
    stat = write_leaf(tmp_path, LEAF_STAT.replace("0.9", value))
    with pytest.raises(UsageError, match=f"row 6 .* accuracy is {value}.* in percent"):
        Report(stat)


@pytest.mark.slow
@pytest.mark.parametrize("costs", ["", "007,0,,10,train,40,50,1000\n", LEAF_SYS])
def test_leafs_files_with_only_round_0_give_every_figure(tmp_path, costs):
    report = Report(write_leaf(tmp_path, "".join(LEAF_STAT.splitlines(True)[:3]), costs))
    assert report.results["mean"].to_pylist() == [pytest.approx(0.15)]
    for name in report.figure_names:
        report.write_figure(name, tmp_path / f"{name}.svg")


@pytest.mark.slow
def test_a_column_for_each_of_very_many_classes_is_read(tmp_path):
    classes = {f"test_accuracy_class_{label}": 0.5 for label in range(10_000)}
    folder = write_run(tmp_path / "a", (0.7,), more=classes)
    report = Report(folder)
    assert report.results["mean"].to_pylist() == [pytest.approx(0.7)]
    assert "classes" in report.figure_names
    read_page(report, tmp_path)
    with (folder / "rounds.csv").open() as file:
        assert len(",".join(next(csv.reader(file)))) > csv.field_size_limit()
