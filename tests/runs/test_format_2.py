"""A stored sweep of format 2, whose trials are run folders of format 2.

`make(2)` wrote it, in the folder format_2.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedjax_sim as fs
from tests.support import assert_close

STORED = Path(__file__).parent / "format_2"


def make(rounds, out="sweep"):
    data = {"num_clients": 5, "num_features": 4, "num_classes": 3}
    training = {"algorithm": "scaffold", "clients_per_round": 2, "lr_schedule": "step:1:0.5"}
    options = {"init_from": "start.npz", "metrics": "macro_f1", "report": False, "rounds": rounds}
    return fs.sweep(grid={"client_lr": [0.01, 0.1]}, out=out, **data, **training, **options)


def test_it_opens_and_scores_as_it_did():
    found = fs.read_sweep(STORED / "sweep")
    run = fs.load_run(found.rows[0].trials[0].folder)
    manifest = json.loads((STORED / "sweep" / "sweep.json").read_text())
    assert manifest["format_version"] == run.config["format_version"] == 2
    scores = run.evaluate()
    assert scores == pytest.approx({key: run.summary[key] for key in scores}, rel=1e-5)


@pytest.mark.slow
def test_it_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    rounds = []
    monkeypatch.setattr(
        "fedjax_sim.runs.folder.progress.Progress.count", lambda _, row: rounds.append(row["round"])
    )
    resumed = make(4)
    assert rounds == [3, 3, 4, 4]
    for ours, unbroken in zip(resumed.trials, make(4, "unbroken").trials, strict=True):
        assert_close(*(dict(np.load(one.folder / "params.npz")) for one in (ours, unbroken)))
