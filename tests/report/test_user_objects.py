"""Runs with a user's metrics, further test sets, and settings that were Python objects."""

import re
import shutil

import numpy as np
import pytest
from pytest import approx

from fedjax_sim import Report
from fedjax_sim.core import statistics
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.records.sweeps import read_sweep
from fedjax_sim.records.writer import RunWriter
from fedjax_sim.report.console import show_summary
from fedjax_sim.report.sweep_console import show_sweep
from tests.report.folders import read_page, write_run, write_sweep

# Names that look like a percentile, a class's accuracy, a nested column, a formula and a tag.
METRICS = {"delay_p90": False, "recall_class_1": True, "F0.5": True, "$\\x$ <b>": True}
TEST_SETS = ["rural", "test_2024", "night"]
CLIENT_SCORES = np.array([1.0, 3.0])


def names(*given):
    rows = Report(*given).results.to_pylist()
    return [(row["method"], row["setting"], row["seeds"]) for row in rows]


def runs(folder, *settings):
    return [write_run(folder / str(n), [0.5], seed=n, **own) for n, own in enumerate(settings)]


@pytest.fixture
def run(tmp_path):
    """Metric n is n times CLIENT_SCORES on the clients, and 10 m + n on test set m, from 1."""
    config = {
        "settings": {"algorithm": None, "dataset": None, "loss": "<focal>"},
        "resolved": {"algorithm": "ours", "higher_is_better": METRICS, "test_sets": TEST_SETS},
    }
    writer = RunWriter(tmp_path / "run", config, np.array(["a", "b"]), None, METRICS)
    sizes, row = np.ones(2, int), {}
    table = {"client": np.arange(2), "num_examples": sizes}
    for n, metric in enumerate(METRICS, 1):
        table[metric] = n * CLIENT_SCORES
        row[f"test_{metric}"] = table[metric].mean()
        row |= statistics.describe(f"test_{metric}", table[metric], sizes)
        row |= {f"{name}_test_{metric}": 10.0 * m + n for m, name in enumerate(TEST_SETS, 1)}
    writer.add_clients(1, "test", table)
    writer.end_round({"round": 1, **row})
    writer.flush()
    writer.write_summary({"status": "finished", "rounds": 1, **row})
    return writer.folder


@pytest.mark.parametrize(("n", "metric"), list(enumerate(METRICS, 1)))
def test_a_metric_of_any_name_has_its_clients_and_its_test_sets(run, n, metric):
    report = Report(run, metric=metric)
    (row,) = report.results.to_pylist()
    assert (row["method"], row["metric"], row["p50"]) == ("ours", f"test_{metric}", 2 * n)
    shares = report.figure("distribution").axes[1].lines[0].get_xydata()
    assert shares[1:, 0] == approx(n * CLIENT_SCORES)
    for split in ("test_2024", "test_2024_test"):
        assert Report(run, metric=metric, split=split).results["mean"].to_pylist() == [20 + n]


def test_every_metric_on_every_test_set_has_a_curve(run):
    panels = Report(run, metric="delay_p90").figure("scores").axes
    drawn = {axes.get_ylabel(): axes.lines[0].get_ydata()[-1] for axes in panels}
    assert sorted(drawn.values()) == [
        4,
        6,
        8,
        *(10 * m + n for m in (1, 2, 3) for n in range(1, 5)),
    ]
    assert (drawn["Delay p90 on rural"], drawn["Test F0.5"]) == (11, 6)


def test_a_test_sets_loss_is_drawn_when_the_report_is_about_that_set(tmp_path):
    more = {"rural_test_accuracy": 0.4, "rural_test_loss": 2.0}
    run = write_run(tmp_path / "a", more=more, resolved={"test_sets": ["rural"]})
    panels = Report(run, split="rural").figure("scores").axes
    assert "Loss on rural" in [axes.get_ylabel() for axes in panels]


def test_the_page_lists_every_score_and_marks_the_best_of_the_chosen(run, tmp_path, few_figures):
    other = write_run(
        tmp_path / "b", [9.0], metric="delay_p90", resolved={"higher_is_better": METRICS}
    )
    report = Report({"ours": run, "theirs": other}, metrics=["delay_p90", "rural_test_F0.5"])
    html, _ = read_page(report, tmp_path)
    assert re.findall(r'class="best">([^<]*)', html) == ["2.000", "13.000"]
    table = html.partition("Every score")[2].partition("</table>")[0]
    rows = [re.findall(r"<td[^>]*>([^<]*)", row) for row in table.split("<tr>")]
    assert ["Test delay p90", "2.000", "9.000"] in rows
    assert ["$\\x$ &lt;b&gt; on test_2024", "24.000", "—"] in rows
    assert "<b>" not in html


def test_the_console_shows_the_metrics_and_the_test_sets(run, capsys):
    counts = ("num_clients", "num_examples", "flops", "local_steps", "bytes_up", "bytes_down")
    summary = dict.fromkeys([*counts, "compile_seconds", "train_seconds", "eval_seconds"], 1)
    summary |= {"best_round": 1, "best_val_F0.5": 0.25, "out": str(run)}
    show_summary(RunFolder(run).summary | summary)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["test_delay_p90", "sample", "2.0000"] in [line[:3] for line in lines]
    assert ["rural_test_delay_p90", "11.0000"] in lines
    assert ["test_2024_test_recall_class_1", "22.0000"] in lines
    assert ["Best", "checkpoint", "round", "1,", "val_F0.5", "0.2500"] in lines


def test_the_best_round_for_a_test_set_is_chosen_on_validation_data(tmp_path):
    run = write_run(tmp_path / "a", val=[0.3, 0.8, 0.6], resolved={"test_sets": ["rural"]})
    header, *rows = (run / "rounds.csv").read_text().splitlines()
    lines = [f"{header},rural_test_accuracy", *(f"{row},0.{row[0]}" for row in rows), ""]
    (run / "rounds.csv").write_text("\n".join(lines))
    assert Report(run, split="rural", at="best").results["mean"].to_pylist() == [0.4]


def test_a_sweep_shows_its_test_sets_and_warns_when_one_ranks(tmp_path, capsys):
    def sweep(name, **ranking):
        trials = [(arm, "final", {}, [0.5] * 3, [0.5] * 3) for arm in "AB"]
        folder = write_sweep(tmp_path / name, trials, **ranking)
        for trial, regret in zip(read_sweep(folder).trials, (2.0, 1.0), strict=True):
            shutil.rmtree(trial.folder)
            more = {"rural_test_accuracy": regret / 10, "rural_test_regret": regret}
            write_run(trial.folder, val=[0.5] * 3, more=more, resolved={"test_sets": ["rural"]})
        show_sweep(read_sweep(folder))
        return capsys.readouterr().out

    printed = sweep("a")
    assert re.search(r"rural_test_accuracy.*\n.*\n.* A .* 0\.2000", printed)
    assert "test scores" not in printed
    printed = sweep("b", rank_by="rural_test_regret", higher_is_better=False)
    assert re.search(r"1 +B +1\.0000", printed) and "These are test scores" in printed


def test_objects_label_series_without_their_brackets(tmp_path):
    given = runs(
        tmp_path,
        {"client_lr": "<schedule 1>", "loss": "<main.<locals>.focal>"},
        {"client_lr": "<schedule 2>", "loss": "<main.<locals>.focal>"},
        {"client_lr": "<schedule 2>", "loss": "<<lambda>>", "hparams": {"mu": "<schedule 3>"}},
    )
    assert names(*given) == [
        ("fedavg", "client_lr=schedule 1, loss=focal", 1),
        ("fedavg", "client_lr=schedule 2, loss=focal", 1),
        ("fedavg", "client_lr=schedule 2, loss=lambda", 1),
    ]
    other = write_run(tmp_path / "other", hparams={"mu": "<schedule 4>"}, loss="<<lambda>>")
    assert [name for name, *_ in names(given[2], other)] == [
        "fedavg mu=schedule 3",
        "fedavg mu=schedule 4",
    ]


def test_an_algorithm_object_joins_the_seeds_that_flags_made(tmp_path):
    def prox(algorithm, mu, **more):
        return {"algorithm": algorithm, "resolved": {"hparams": {"mu": mu}}, **more}

    given = runs(
        tmp_path,
        prox("<fedprox mu=0.1>", 0.1),
        prox("fedprox", 0.1, hparams="mu=0.1"),
        prox("<fedprox mu=1.0>", 1.0),
        prox("<fedprox mu=<schedule 2>>", None),
        prox("<fedprox 2 mu=0.1>", 0.1),
    )
    assert names(*given) == [
        ("fedprox mu=0.1", "", 2),
        ("fedprox mu=1", "", 1),
        ("fedprox mu=schedule 2", "", 1),
        ("fedprox 2", "", 1),
    ]


def test_settings_that_only_newer_folders_record_are_no_difference(tmp_path, few_figures):
    newer = {"init_from": None, "test_sets": [], "new_switch": False, "compute_dtype": "float32"}
    newer |= {"column_names": [], "server_lr": None, "resolved": {"server_lr": 0.01}}
    old, new, changed = runs(
        tmp_path, {"server_lr": 0.01}, newer, newer | {"init_from": "runs/a", "padding_id": 0}
    )
    assert names(old, new) == [("fedavg", "", 2)]
    assert names(old, new, changed) == [
        ("fedavg", "init_from=default, padding_id=default", 2),
        ("fedavg", "init_from=runs/a, padding_id=0", 1),
    ]
    html, _ = read_page(Report({"old": old, "new": new}), tmp_path)
    assert "in which the series differ" not in html
