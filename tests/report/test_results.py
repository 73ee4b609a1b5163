"""A report's series and numbers, on runs whose figures can be worked out by hand."""

import csv
from statistics import stdev

import pytest
from pytest import approx

from fedjax_sim import Report, UsageError
from tests.report.folders import LEAF_STAT, write_leaf, write_run, write_sweep


def rows(*given, **options):
    return Report(*given, **options).results.to_pylist()


def names(*given):
    return [(row["method"], row["setting"], row["seeds"]) for row in rows(*given)]


def runs(folder, *settings):
    return [write_run(folder / str(number), **own) for number, own in enumerate(settings)]


def test_seeds_form_a_series_whose_mean_leaves_out_runs_that_did_not_finish(tmp_path):
    given = runs(
        tmp_path,
        {"test": [0.3, 0.6], "data": "x.csv"},
        {"test": [0.3, 0.7], "data": "./x.csv", "seed": 1, "chunk_size": 8},
        {"test": [0.3, 0.9], "data": "x.csv", "seed": 2, "data_seed": 2, "fingerprint": "g"},
        {"test": [0.25], "data": "x.csv", "seed": 3, "status": "diverged"},
        {"test": [0.25], "data": "x.csv", "seed": 4, "status": None},
    )
    (row,) = rows(*given, given[0])
    assert (row["seeds"], row["diverged"], row["unfinished"]) == (3, 1, 1)
    assert (row["mean"], row["std"]) == approx((2.2 / 3, stdev([0.6, 0.7, 0.9])))
    assert row["client_mean"] == approx(2.2 / 3 - 0.015 - 0.0625)
    assert [rows(run)[0]["mean"] for run in given[3:]] == [None, approx(0.25)]
    assert rows(given[0])[0]["std"] is None


def test_a_rate_tuned_for_each_method_does_not_split_the_columns(tmp_path):
    given = runs(
        tmp_path,
        {"partition": "iid", "client_lr": 0.1},
        {"partition": "shards:2", "client_lr": 0.2},
        {"partition": "iid", "client_lr": 0.3, "algorithm": "fedprox", "hparams": "mu=0.1"},
        {"partition": "shards:2", "client_lr": 0.4, "algorithm": "fedprox", "hparams": "mu=1"},
    )
    settings = ("partition=iid", "partition=shards:2")
    assert names(*given) == [(m, s, 1) for m in ("fedavg", "fedprox") for s in settings]
    # Though the method alone would tell these two apart, they solve different problems.
    assert names(given[0], given[3]) == [("fedavg", settings[0], 1), ("fedprox", settings[1], 1)]
    longer = write_run(tmp_path / "longer", partition="iid", client_lr=0.5, batch_size=8)
    assert names(given[0], longer)[1] == ("fedavg", "client_lr=0.5, batch_size=8", 1)


def test_runs_from_python_objects_are_told_apart(tmp_path):
    prox = {"algorithm": "<fedprox>"}
    given = runs(
        tmp_path,
        prox | {"resolved": {"hparams": {"mu": 0.1}}},
        prox | {"resolved": {"hparams": {"mu": 1.0}}, "seed": 1},
        {},
        {"seed": 1, "fingerprint": "other data"},
        {},
    )
    assert names(*given[:2]) == [("fedprox mu=0.1", "", 1), ("fedprox mu=1", "", 1)]
    assert [name for name, *_ in names(*given[2:])] == [f"fedavg ({n})" for n in "234"]
    assert names({"A": given[:2], ("B", "iid"): given[2]}) == [("A", "", 2), ("B", "iid", 1)]


def test_the_best_round_is_chosen_on_validation_data(tmp_path):
    run = write_run(tmp_path / "a", test=[0.9, 0.5, 0.7], val=[0.3, 0.8, 0.6])
    found = [rows(run, at=at)[0]["mean"] for at in ("final", "last:2", "last:9", "best")]
    assert found == approx([0.7, 0.6, 0.7, 0.5])
    assert rows(run, at="best", metric="loss")[0]["mean"] == approx(1.5)
    assert rows(run, split="val")[0]["mean"] == approx(0.6)
    with pytest.raises(UsageError, match="validation data"):
        Report(write_run(tmp_path / "b"), at="best")


def test_costs_add_up_to_the_first_evaluation_that_reaches_the_target(tmp_path):
    run = write_run(tmp_path / "a", test=[0.3, 0.6, 0.4], more={"simulated_seconds": 1.5})
    (row,) = rows(run, target=0.5)
    # Rounds 1 to 6 train clients of sizes (2, 3), (3, 14), (14, 1), (1, 2), (2, 3) and (3, 14).
    costs = ("rounds", "bytes", "flops", "simulated_seconds", "longest_path_flops")
    assert [row[f"{cost}_to_target"] for cost in costs] == [4, 320, 4000, 6, 3300]
    assert [row[cost] for cost in costs] == [6, 480, 6200, 9, 5000]
    (row,) = rows(run, target=0.9)
    assert (row["reached_target"], row["bytes_to_target"]) == (0, None)


def test_unknown_flops_stay_unknown(tmp_path):
    (row,) = rows(write_run(tmp_path / "a", flops=None), target=0.4)
    assert row["bytes_to_target"] == 320
    assert row["flops"] is row["flops_to_target"] is row["longest_path_flops"] is None


def test_a_metric_for_which_lower_is_better_sets_the_target_and_the_worst_clients(tmp_path):
    declared = {"higher_is_better": {"regret": False}}
    given = [
        write_run(tmp_path / str(n), [9, best, 5], metric="regret", resolved=declared, seed=n)
        for n, best in enumerate((1.23, 3.41))
    ]
    (row,) = rows(*given)
    assert (row["metric"], row["target"], row["reached_target"]) == ("test_regret", 3.5, 2)
    assert row["rounds_to_target"] == 4


def test_a_run_that_fine_tunes_is_scored_after_it(tmp_path):
    tuned = write_run(tmp_path / "a", val=[0.5, 0.6, 0.9], prefix="finetuned_", finetune_steps=5)
    plain = write_run(tmp_path / "b", finetune_steps=0)
    found = [(row["method"], row["mean"]) for row in rows(tuned, plain)]
    assert found == [("fedavg (fine-tuned)", approx(0.9)), ("fedavg", approx(0.7))]
    assert rows(tuned, split="test")[0]["mean"] == approx(0.7)


def test_a_sweep_is_shown_by_its_winners(tmp_path):
    low, high = [0.3] * 3, [0.9] * 3
    trials = [
        ("A", "tune", {"client_lr": 0.1}, high, low),
        ("A", "tune", {"client_lr": 1.0}, low, high),
        ("B", "tune", {"client_lr": 9.0}, low[:1], low[:1]),
        ("A", "final", {"client_lr": 0.1, "seed": 1}, high, low),
        ("A", "final", {"client_lr": 0.1, "seed": 2}, None, None),
        ("C", "final", {"seed": 1}, None, None),
    ]
    found = rows(write_sweep(tmp_path / "sweep", trials))
    assert [(row["method"], row["mean"], row["unfinished"]) for row in found] == [
        ("A", approx(0.3), 1),
        ("B", None, 0),
        ("C", None, 1),
    ]
    assert [row["diverged"] for row in found] == [0, 1, 0]


def test_leafs_files_give_costs_and_the_longest_path_with_its_last_round(tmp_path):
    (row,) = rows(write_leaf(tmp_path), tmp_path / "metrics_sys.csv", target=0.75)
    assert (row["mean"], row["rounds_to_target"]) == (approx(0.8), 2)
    assert (row["bytes"], row["flops"], row["longest_path_flops"]) == (270, 5500, 4500)


def test_the_tables_keep_names_as_text(tmp_path):
    a, b, c = runs(tmp_path, {}, {"test": [0.8], "seed": 1}, {"seed": 2, "status": "diverged"})
    report = Report({("=SUM(A1)", "50% & $x_1$"): [a, b, c], ("[b]\\c", "007"): a})
    lines = report.write(tmp_path / "t.tex").read_text().splitlines()
    assert lines[5:9] == [
        r"Method & 50\% \& \$x\_1\$ & 007 \\",
        r"\midrule",
        r"=SUM(A1) & $75.0 \pm 7.1$ (2, 1 diverged) & -- \\",
        r"{[}b{]}\textbackslash{}c & -- & $70.0$ (1) \\",
    ]
    with report.write(tmp_path / "t.csv").open() as file:
        first, second = csv.DictReader(file)
    assert (first["method"], first["seeds"], first["diverged"]) == ("'=SUM(A1)", "2", "1")
    assert (second["setting"], second["std"], float(second["mean"])) == ("007", "", approx(0.7))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"split": "val"}, "Unknown split 'val'"),
        ({"at": "last:0"}, "final, best or last:K"),
        ({"target": 75}, "75% is 0.75"),
        ({"target": float("nan")}, "finite number"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        Report(write_run(tmp_path / "a"), **options)


def test_only_a_reports_own_file_is_replaced(tmp_path):
    run = write_run(tmp_path / "a")
    before, report = (run / "rounds.csv").read_bytes(), Report(run)
    with pytest.raises(UsageError, match="is not a report's"):
        report.write(run / "rounds.csv")
    assert (run / "rounds.csv").read_bytes() == before
    for name in ("t.csv", "t.tex"):
        first = report.write(tmp_path / name).read_text()
        assert Report(run, metric="loss").write(tmp_path / name).read_text() != first


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("paper.tex", "\\section{Results}\n{table}"),
        ("paper.tex", "{table}Our method wins.\n"),
        ("notes.html", "<!DOCTYPE html><p>Run fedjax-sim report again."),
        ("results.csv", "method,setting,metric,value\nours,iid,accuracy,0.9\n"),
    ],
)
def test_a_users_file_that_quotes_a_report_is_kept(tmp_path, name, content):
    report = Report(write_run(tmp_path / "a"))
    content = content.replace("{table}", report.write(tmp_path / "t.tex").read_text())
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match="is not a report's"):
        report.write(tmp_path / name)
    assert (tmp_path / name).read_text() == content


def test_stages_built_in_python_with_other_numbers_are_not_each_others_seeds(tmp_path):
    private = {"algorithm": "<fedavg+privacy>", "dp_noise": None}
    each = (private | {"seed": z, "resolved": {"hparams": {"dp_noise": z}}} for z in (1, 4))
    assert [row[1:] for row in names(*runs(tmp_path, *each))] == [
        ("dp_noise=1", 1),
        ("dp_noise=4", 1),
    ]


def test_seeds_stay_together_across_releases_diagnostics_and_spellings(tmp_path):
    given = runs(
        tmp_path,
        {"hparams": "rates=0.1, 1"},
        {"hparams": {"rates": [0.1, 1]}, "seed": 1, "diagnostics": "sharpness"},
        {"hparams": "rates=0.1,1", "seed": 2, "compress_rotate": False, "fault": None},
        {"hparams": "rates=0.1,1", "seed": 3, "compute_dtype": "float32"},
        {"hparams": "rates=0.1,10"},
    )
    assert names(*given) == [("fedavg rates=0.1,1", "", 4), ("fedavg rates=0.1,10", "", 1)]


def test_a_loss_that_ends_as_nan_is_not_replaced_by_an_earlier_one(tmp_path):
    stat = LEAF_STAT + "007,4,,10,test,0.0,nan\nf1_14,4,,30,test,0.1,nan\n"
    report = Report(write_leaf(tmp_path, stat), metric="loss")
    assert report.results["mean"].to_pylist() == [None]
    assert "& -- (1)" in report.write(tmp_path / "t.tex").read_text()


def test_latex_says_what_a_mean_is_over(tmp_path):
    given = runs(tmp_path, {"status": None}, {"status": None, "seed": 1, "test": []})
    text = Report(*given, at="last:5").write(tmp_path / "t.tex").read_text()
    assert "$50.0$ (1 unfinished, 1 not yet scored)" in text
    assert "% Fewer than 5 evaluations exist" in text
    assert "Fewer" not in Report(*given, at="last:3").write(tmp_path / "t.tex").read_text()


def test_two_sweeps_name_their_arms_by_folder_and_one_given_twice_counts_once(tmp_path):
    trials = [("A", "final", {}, None, [0.5] * 3)]
    a, b = (write_sweep(tmp_path / name, trials) for name in ("iid", "skewed"))
    assert names(a, b, a) == [("A (iid)", "", 1), ("A (skewed)", "", 1)]


def test_a_seed_that_a_sweep_has_yet_to_extend_is_unfinished(tmp_path):
    trials = [("A", "final", {"seed": seed}, None, [0.5 + seed / 5] * 3) for seed in (0, 1)]
    sweep = write_sweep(tmp_path / "sweep", trials)
    (sweep / "trials/1/summary.json").write_text('{"status": "finished", "rounds": 4}')
    (row,) = rows(sweep)
    assert (row["mean"], row["seeds"], row["unfinished"]) == (approx(0.5), 1, 1)


@pytest.mark.parametrize("given", [{"A": 5}, {"A": [None]}, {("A", "b", "c"): "a"}])
def test_a_wrong_mapping_is_refused(given):
    with pytest.raises(UsageError, match="series"):
        Report(given)
