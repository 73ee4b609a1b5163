import csv
import json
import math
import statistics
import subprocess
import sys

import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records.sweeps import Sweep, Trial, read_sweep, write_sweep
from fedjax_sim.report.sweep_console import show_sweep

DIVERGED = {"status": "diverged", "rounds": 2}


def finished(**scores):
    return {"status": "finished", "rounds": 5, **scores}


def written(folder, summaries, *, rank_by="val_loss", higher=False, arm=None, name="client_lr"):
    """A sweep with a trial for each summary in {value: [each seed's summary]}, read back."""
    trials = []
    for value, seeds in summaries.items():
        for seed, summary in enumerate(seeds):
            own = folder / "trials" / str(len(trials))
            trials.append(Trial(own, arm, "tune", {}, {name: value, "seed": seed}, 5))
            if summary is not None:
                own.mkdir(parents=True)
                (own / "summary.json").write_text(json.dumps(summary))
    write_sweep(Sweep(folder, rank_by, higher, {"rounds": 5}, tuple(trials)))
    return read_sweep(folder)


def results(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("higher", "order"), [(False, [0.2, 0.1]), (True, [0.1, 0.2])])
def test_rows_are_ranked_by_their_mean_over_seeds(tmp_path, higher, order):
    losses = {0.1: [0.0, 5.0, 7.0], 0.2: [3.0, 3.0, 4.5]}
    summaries = {lr: [finished(val_loss=x) for x in own] for lr, own in losses.items()}
    rows = written(tmp_path, summaries, higher=higher).rows
    assert [(row.rank, row.settings) for row in rows] == [
        (place, {"client_lr": lr}) for place, lr in enumerate(order, 1)
    ]
    for line, lr in zip(results(tmp_path), order, strict=True):
        assert float(line["score_mean"]) == pytest.approx(statistics.mean(losses[lr]))
        assert float(line["val_loss_std"]) == pytest.approx(statistics.stdev(losses[lr]))
        assert (line["seeds"], line["diverged"]) == ("3", "0")


def test_no_setting_wins_by_the_seeds_that_are_left(tmp_path):
    best = finished(val_loss=0.0)
    summaries = {
        1: [best, DIVERGED],
        2: [best, None],
        3: [best, finished(val_loss=None)],
        4: [best, best | {"rounds": 3}],  # finished before the sweep was given more rounds
        5: [best, best | {"rounds": 9}],
        6: [finished(val_loss=9.0)] * 2,
    }
    rows = written(tmp_path, summaries).rows
    assert rows[0].settings == {"client_lr": 6}
    assert {r.settings["client_lr"]: (r.rank, r.diverged, r.unfinished) for r in rows} == {
        1: (None, 1, 0),
        2: (None, 0, 1),
        3: (None, 0, 0),
        4: (None, 0, 1),
        5: (None, 0, 1),
        6: (1, 0, 0),
    }


def test_a_trial_that_fine_tunes_is_scored_after_it(tmp_path):
    summaries = {0: [finished(val_loss=2.0)], 5: [finished(val_loss=3.0, finetuned_val_loss=1.0)]}
    first = written(tmp_path, summaries, name="finetune_steps").rows[0]
    assert (first.settings, first.score("val_loss").mean) == ({"finetune_steps": 5}, 1.0)
    assert math.isnan(first.score("val_loss").std)


def test_users_text_stays_text(tmp_path, capsys):
    summaries = {"@SUM(A1),é": [finished(val_loss=1.0)], -0.5: [finished(val_loss=2.0)]}
    show_sweep(written(tmp_path, summaries, arm="=[bold]1+1", name="rank"))
    assert [(line["arm"], line["rank"], line["hparams.rank"]) for line in results(tmp_path)] == [
        ("'=[bold]1+1", "1", "'@SUM(A1),é"),
        ("'=[bold]1+1", "2", "-0.5"),
    ]
    assert "=[bold]1+1" in capsys.readouterr().out


def test_the_printed_table_says_when_it_is_ranked_on_test_data(tmp_path, capsys):
    summaries = {0.1: [finished(test_loss=1.0), finished(test_loss=3.0)], 0.2: [DIVERGED] * 2}
    show_sweep(written(tmp_path, summaries, rank_by="test_loss"))
    printed = capsys.readouterr().out
    lines = [line.split() for line in printed.splitlines()]
    assert ["1", "0.1", "2.0000", "±", "1.4142", "2", "0"] in [line[:7] for line in lines]
    assert ["-", "0.2", "-", "2", "2"] in lines
    assert "There is no validation data" in printed


def test_a_manifest_of_format_1_is_read(tmp_path):
    """It is spelled out, so that renaming a field in the writer and the reader alike fails here."""
    (tmp_path / "sweep.json").write_text(
        """{"format_version": 1, "rank_by": "val_loss", "higher_is_better": false,
        "settings": {"rounds": 5},
        "trials": [{"folder": "trials/a", "arm": "A", "stage": "final", "rounds": 5,
                    "condition": {"partition": "iid"}, "settings": {"mu": 0.1, "seed": 2}}]}"""
    )
    only = Trial(
        tmp_path / "trials/a", "A", "final", {"partition": "iid"}, {"mu": 0.1, "seed": 2}, 5
    )
    assert read_sweep(tmp_path) == Sweep(tmp_path, "val_loss", False, {"rounds": 5}, (only,))


def test_a_manifest_of_format_2_is_read(tmp_path):
    (tmp_path / "sweep.json").write_text(
        """{"format_version": 2, "rank_by": "val_loss", "higher_is_better": false,
        "settings": {"rounds": 5},
        "trials": [{"folder": "trials/a", "arm": null, "stage": "tune", "rounds": 5,
                    "condition": {}, "settings": {"mu": 0.1, "seed": 2}, "unread": ["mu"]}]}"""
    )
    only = Trial(tmp_path / "trials/a", None, "tune", {}, {"mu": 0.1, "seed": 2}, 5, ("mu",))
    assert read_sweep(tmp_path) == Sweep(tmp_path, "val_loss", False, {"rounds": 5}, (only,))


@pytest.mark.parametrize(
    ("name", "losses", "at_edge"),
    [
        ("client_lr", {0.1: 3.0, 1.0: 1.0, 0.3: 2.0}, True),
        ("client_lr", {0.1: 1.0, 0.3: 2.0}, True),
        ("client_lr", {0.1: 3.0, 0.3: 2.0, 1.0: 4.0}, False),
        ("client_lr", {0.1: 3.0, 0.3: 2.0, 1.0: DIVERGED}, False),
        ("client_lr", {0.1: 2.0, 0.3: 2.0, 1.0: 4.0}, False),  # an inner value does as well
        ("client_lr", {0.1: 1.0, 0.3: 2.0, 1.0: None}, False),  # there is no winner yet
        ("mu", {0: 1.0, 0.1: 2.0}, False),
        ("mu", {1: 1.0, 10: 2.0}, True),
        ("local_epochs", {1: 1.0, 5: 2.0}, False),
        ("partition", {"iid": 1.0, "shards:2": 2.0}, False),
    ],
)
def test_a_winner_at_the_edge_of_its_grid_is_marked(tmp_path, capsys, name, losses, at_edge):
    summaries = {k: [finished(val_loss=v) if type(v) is float else v] for k, v in losses.items()}
    show_sweep(sweep := written(tmp_path, summaries, name=name))
    assert [row.at_edge for row in sweep.rows] == [(name,) * at_edge] + [()] * (len(losses) - 1)
    assert (f"edge in {name}" in results(tmp_path)[0]["note"]) == at_edge
    assert ("at the edge of its grid" in capsys.readouterr().out) == at_edge


def test_equal_scores_share_a_rank_and_have_a_reason(tmp_path, capsys):
    scores = {1: (0.9, 1.0), 2: (0.9, 1.0), 3: (0.7, 2.0), 4: (0.7, 3.0), 5: (0.6, 4.0)}
    summaries = {k: [finished(val_accuracy=a, val_loss=b)] for k, (a, b) in scores.items()}
    show_sweep(written(tmp_path, summaries, rank_by="val_accuracy", higher=True, name="clip_norm"))
    assert [(line["rank"], line["note"]) for line in results(tmp_path)] == [
        *[("1", "tie: clip_norm changed neither score nor loss")] * 2,
        *[("3", "tie: equal scores")] * 2,
        ("5", ""),
    ]
    assert capsys.readouterr().out.count("tie: ") == 4


def test_a_newer_or_damaged_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a sweep folder"):
        read_sweep(tmp_path)
    for content, cause in (
        ('{"format_version": 3}', "version 3"),
        ('{"format_version": 1}', "dam"),
    ):
        (tmp_path / "sweep.json").write_text(content)
        with pytest.raises(UsageError, match=cause):
            read_sweep(tmp_path)


@pytest.mark.slow
def test_reading_and_a_wrong_grid_need_no_jax(tmp_path):
    written(tmp_path, {0.1: [finished(val_loss=1.0)]})
    script = (
        "import sys, fedjax_sim as fs; from fedjax_sim.cli.main import execute\n"
        "assert fs.read_sweep(sys.argv[1]).rows[0].rank == 1\n"
        "assert execute(['sweep', '--out=x', '--grid=client_lr=1,-1']) == 2\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
