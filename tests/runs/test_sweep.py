import csv
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.runs.sweep import groups
from fedjax_sim.runs.sweep.design import Design
from tests import support

SMALL = {"clients_per_round": 4, "batch_size": 4, "rounds": 3, "report": False}


def sweep(out, **settings):
    return fs.sweep(out=out, **SMALL | {"data": support.federation()} | settings)


def params(folder):
    with np.load(folder / "params.npz") as arrays:
        return dict(arrays)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_equals_solo(trial, out, hparams=(), **settings):
    own = {name: value for name, value in trial.settings.items() if name not in hparams}
    own["hparams"] = {name: trial.settings[name] for name in hparams}
    solo = fs.train(out=out, **SMALL | {"data": support.federation()} | settings | own)
    support.assert_close(params(trial.folder), params(out))
    for name in ("rounds", "val_loss", "test_loss", "flops", "bytes_up"):
        assert trial.summary[name] == pytest.approx(solo[name], rel=1e-5)


@pytest.mark.usefixtures("one_and_four_devices")
@pytest.mark.slow
def test_trials_equal_their_solo_runs_and_a_diverged_one_harms_none(tmp_path, monkeypatch):
    """With a stateful algorithm, in three batches, the last with idle lanes."""
    monkeypatch.setattr(groups, "most_trials", lambda simulation: 7)
    algorithm = {"algorithm": "scaffold+fedprox", "eval_clients": 5}
    grid = {"client_lr": [1e30, 0.05, 0.2, 0.1], "mu": [0.1, 2.0], "seed": [0, 1]}
    found = sweep(tmp_path / "sweep", grid=grid, rank_by="loss", **algorithm)  # accuracies tie
    assert [row.rank for row in found.rows] == [1, 2, 3, 4, 5, 6, None, None]
    assert [row.diverged for row in found.rows] == [0] * 6 + [2, 2]
    assert len({trial.summary.get("val_loss") for trial in found.trials}) == 12 + 1
    assert not list(tmp_path.rglob("report.html"))
    for trial in found.trials[4:]:
        assert_equals_solo(trial, tmp_path / trial.folder.name, ["mu"], **algorithm)


def pulled(*, given=0.1, enclosed=0.1):
    """FedProx, by an author who has read one of its two numbers from the wrong place."""

    def pull(params, local):
        away = fs.trees.sub(params, local.params)
        return fs.trees.scale(local.hparams["given"] + enclosed, away)

    hparams = {"given": given, "enclosed": enclosed}
    return fs.compose(fs.Part(name="pulled", hparams=hparams, correction=pull))


def groups_of(grid):
    design = Design(Path("nowhere"), {"data": support.federation()}, grid, None, None, None)
    return groups.group_trials(design.trials, groups.Simulations())


@pytest.mark.parametrize(
    ("grid", "sizes"),
    [
        ("client_lr=1,2;server_lr=1,2;lr_decay=none,0.9;seed=0,1", [16]),
        ("weight_decay=none,0,0.1;batch_size=2,4", [1, 1, 2, 2]),
        ("algorithm=fedsam;fedsam.rho=0.1,0.2;eta=none,0.1,0.2", [2, 4]),
        ("algorithm=scaffold;option=1,2;client_lr=1,2", [2, 2]),
        ("dp_clip=1,2;dp_noise=1,2", [4]),
        ("algorithm=local;rates=0.1;lr_decay=1,0.5;seed=0,1", [4]),
        ("lr_schedule=none,cosine,step:2;warmup_rounds=none,2", [6]),
        # These build a number in, or branch on it, although they also take it as an argument.
        ("algorithm=fednova;client_momentum=0,0.5,0.9", [1, 2]),
        (f"algorithm={__name__}:pulled;enclosed=1,2;given=1,2", [2, 2]),
    ],
)
def test_trials_share_a_program_if_they_differ_only_in_its_arguments(grid, sizes):
    assert [len(group.members) for group in groups_of(grid)] == sizes


def test_a_value_that_train_refuses_is_refused_after_one_that_it_takes():
    with pytest.raises(fs.UsageError, match=r"client_momentum=1.*fednova's normalization"):
        groups_of("algorithm=fednova;client_momentum=0.5,1")


def test_programs_share_their_data_and_keep_the_data_sets_task(monkeypatch):
    loads = []

    def load(config):
        loads.append(config.data.partition)
        return support.federation(classes=2)

    monkeypatch.setattr(groups, "load_data_of", load)
    grid = "batch_size=2,4;partition=iid,dirichlet:0.1"
    design = Design(Path("nowhere"), {"dataset": "adult"}, grid, None, None, None)
    simulations = groups.Simulations()
    found = groups.group_trials(design.trials, simulations)
    assert (len(found), loads) == (4, ["iid", "dirichlet:0.1"])
    assert simulations.of(found[-1]).task.kind == "binary"


@pytest.mark.slow
def test_a_program_is_freed_before_the_next_is_built(tmp_path, monkeypatch):
    built, alive, make = [], [], groups.make_simulation

    def watched(*args):
        alive.append(sum(ref() is not None for ref in built))
        simulation = make(*args)
        built.append(weakref.ref(simulation.engine.devices))  # which all its variants share
        return simulation

    monkeypatch.setattr(groups, "make_simulation", watched)
    sweep(tmp_path, grid="batch_size=4,5", rounds=1)
    assert alive == [0, 1, 0]  # both are built to be checked, and the second again to be run


@pytest.mark.slow
def test_a_grid_arranges_data_that_is_given_as_an_object(tmp_path):
    x = support.federation().splits["train"].fields["x"]
    data = fs.FederatedData.from_arrays(x, x[:, 0] > 0)
    found = sweep(tmp_path, data=data, across="num_clients=4,5", partition="iid", rounds=0)
    assert [trial.summary["num_clients"] for trial in found.trials] == [4, 5]


@pytest.mark.slow
def test_a_stopped_sweep_resumes_and_grows_and_refuses_another(tmp_path):
    out, trained = tmp_path / "sweep", []

    def terminate(trial, row):
        if row["round"] == 1:  # a larger sweep must not take the folder from under this one
            before = contents(out)
            with pytest.raises(fs.UsageError, match="Another sweep is writing"):
                sweep(out, grid="client_lr=0.1,0.2,0.4")
            assert contents(out) == before
        if row["round"] == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        sweep(out, grid="client_lr=0.1,0.2", callback=terminate)
    assert [(t.status, t.summary["rounds"]) for t in fs.read_sweep(out).trials] == [
        ("unfinished", 2)
    ] * 2

    def note(trial, row):
        trained.append((trial.settings["client_lr"], row["round"]))

    larger = {"grid": "client_lr=0.3,0.1,0.2;weight_decay=none", "rounds": 4, "callback": note}
    found = sweep(out, **larger)
    assert sorted(trained) == [(0.1, 3), (0.1, 4), (0.2, 3), (0.2, 4)] + [
        (0.3, round) for round in (1, 2, 3, 4)
    ]
    resumed = found.trials[2]
    assert [row["round"] for row in table(resumed.folder / "rounds.csv")] == ["1", "2", "3", "4"]
    assert_equals_solo(resumed, tmp_path / "solo", rounds=4)

    before = contents(out)
    assert sweep(out, **larger).rows[0].settings == found.rows[0].settings
    assert len(trained) == 8
    other_data = support.federation(sizes=(5, 6, 7, 8))
    for change, cause in (
        ({"batch_size": 2}, "There batch_size is 4, and here 2"),
        ({"grid": "client_lr=0.1,0.2"}, "client_lr=0.3.* is not among these"),
        ({"rounds": 3}, "rounds"),
        ({"data": other_data}, "data"),
    ):
        with pytest.raises(fs.UsageError, match=cause):
            sweep(out, **larger | change)
    with pytest.raises(fs.UsageError, match="holds no sweep"):
        sweep(resumed.folder, **larger)
    assert contents(out) == before


def test_a_comparison_chooses_on_validation_data_and_reruns_the_winner(tmp_path, monkeypatch):
    """The test labels are wrong, so the rate that learns most has the worst test score."""
    monkeypatch.setattr(groups, "most_trials", lambda simulation: 1)
    data, started, built, make = support.federation(), [], [], groups.make_simulation
    monkeypatch.setattr(groups, "make_simulation", lambda *a: built.append(a) or make(*a))
    test = data.splits["test"]
    wrong = type(test)({"x": test.fields["x"], "y": (test.fields["y"] + 1) % 3}, test.offsets)
    data = fs.FederatedData(data.client_ids, data.splits | {"test": wrong}, num_classes=3)
    found = sweep(
        tmp_path,
        data=data,
        arms={
            "tuned": {"client_lr": [1e-6, 0.3, 1e38]},
            "fixed": {"client_lr": 1e-5},
            "hopeless": {"client_lr": [1e38, 2e38]},
        },
        across={"server_lr": [0.5, 1]},
        seeds=[4, 5],
        rank_by="loss",
        callback=lambda trial, row: row["round"] == 3 and started.append(trial.folder),
    )
    assert [
        (r.condition["server_lr"], r.rank, r.arm, r.settings["client_lr"]) for r in found.final
    ] == [
        (0.5, 1, "tuned", 0.3),
        (0.5, 2, "fixed", 1e-5),
        (1, 1, "tuned", 0.3),
        (1, 2, "fixed", 1e-5),
    ]
    winner, loser = found.tuning[:2]
    assert winner.score("test_loss").mean > loser.score("test_loss").mean
    first = found.final[0].trials
    assert [trial.settings["seed"] for trial in first] == [4, 5]
    assert first[0].folder == winner.trials[0].folder
    assert len(started) == len(set(started)) == 2 * (2 + 1 + 2)
    assert len(built) == 1  # though they ran one at a time


FLAGS = ["--num_clients=6", "--num_features=4", "--clients_per_round=4", "--rounds=2"]
COMPARISON = ["--grid=client_lr=0.01,0.1", "--arm=fedavg", "--arm=Prox:algorithm=fedprox;mu=0,1"]


@pytest.mark.slow
def test_jobs_at_once_share_a_comparison_and_train_resumes_a_trial(tmp_path, capsys):
    out = tmp_path / "sweep"
    command = ["sweep", *FLAGS, *COMPARISON, "--seeds=0,1,2", f"--out={out}"]
    array = [[*command, f"--job_index={index}", "--job_count=2"] for index in range(2)]
    jobs = [subprocess.Popen([sys.executable, "-m", "fedjax_sim", *job]) for job in array]
    assert [job.wait() for job in jobs] == [0, 0]
    assert {trial.status for row in fs.read_sweep(out).tuning for trial in row.trials} == {
        "finished"
    }
    assert [execute(job) for job in array] == [0, 0]
    lines = table(out / "results.csv")
    assert [(line["stage"], line["seeds"], line["unfinished"]) for line in lines] == [
        *[("final", "3", "0")] * 2,
        *[("tune", "1", "0")] * 6,
    ]
    assert len(list((out / "trials").iterdir())) == 6 + 2 * 2
    assert list(out.rglob("report.html")) == [out / "report.html"]
    assert f"{float(lines[0]['test_accuracy_mean']):.4f} ±" in capsys.readouterr().out

    trial = next(row for row in fs.read_sweep(out).final if row.arm == "Prox").trials[2]
    own = [f"--client_lr={trial.settings['client_lr']}", f"--hparams=mu={trial.settings['mu']}"]
    solo = ["train", *FLAGS, *own, "--algorithm=fedprox", "--seed=2", "--rounds=3", "--noreport"]
    assert execute([*solo, f"--out={trial.folder}"]) == 0
    assert execute([*solo, f"--out={tmp_path / 'solo'}"]) == 0
    assert [row["round"] for row in table(trial.folder / "rounds.csv")] == ["1", "2", "3"]
    support.assert_close(params(trial.folder), params(tmp_path / "solo"))
