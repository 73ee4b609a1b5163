"""The structures and the timed cohorts in run folders, sweeps and reports."""

import chex
import numpy as np
import pytest

import fedjax_sim as fs
from tests.algos.loops import sgd
from tests.algos.test_conformance import layered
from tests.support import assert_close, batches, federation, matrix, run, simulate, slow

FLEET = {"fleet": "lognormal", "flops_per_second": 1e3}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "fedbuff", "concurrency": 4, "client_dropout": 0.2},
        slow({"sampler": "oort", "availability": "day_night:0.7:50", "over_selection": 1.5}),
        slow({"algorithm": "gradient_tracking", "topology": "random:3", "client_dropout": 0.2}),
        slow(
            {"algorithm": "hierfavg", "hparams": "edges=2,k2=4", "availability": "day_night:0.7:50"}
        ),
        slow({"algorithm": "fedrolex", "capacities": "1,0.5", "sampler": "power_of_choice:4"}),
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_a_killed_run_resumes_bit_for_bit(settings, tmp_path, monkeypatch):
    task, data = layered()
    given = {"data": data, "model": task, "rounds": 12, "clients_per_round": 2, **FLEET, **settings}
    given |= {"checkpoint_every": 5, "eval_every": 0}
    whole = fs.train(out=tmp_path / "whole", **given)

    def kill(row):
        if row["round"] == 7:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("fedjax_sim.runs.run.Run.finish", lambda *args: None)  # it saves nothing more
        fs.train(out=tmp_path / "broken", callback=kill, **given)
    rounds = []
    resumed = fs.train(
        out=tmp_path / "broken", callback=lambda row: rounds.append(row["round"]), **given
    )
    assert rounds == list(range(6, 13))
    assert resumed["simulated_seconds"] == whole["simulated_seconds"]
    a, b = (fs.load_run(tmp_path / name, data=data, model=task) for name in ("whole", "broken"))
    assert a.rounds().equals(b.rounds()) and a.clients().equals(b.clients())
    chex.assert_trees_all_equal(*((one.state.server, one.state.selection) for one in (a, b)))


@pytest.mark.slow
def test_a_sweep_of_structures_equals_its_runs_and_reports_staleness(tmp_path):
    shared = {"data": federation(), "model": "logreg", "rounds": 6, "clients_per_round": 3, **FLEET}
    arms = {
        "buffer": {"algorithm": "fedbuff", "concurrency": [3, 6], "e": [0.5, 1.0]},
        "ring": {"algorithm": "gossip_sgd", "client_lr": [0.05, 0.1]},
        "oort": {"sampler": "oort", "client_lr": [0.05, 0.1]},
    }
    sweep = fs.sweep(out=tmp_path / "sweep", arms=arms, report=False, **shared)
    assert {trial.status for trial in sweep.trials} == {"finished"}
    for arm in arms:
        trial = [one for one in sweep.trials if one.arm == arm][-1]
        own = dict(trial.settings)
        hparams = {"e": own.pop("e")} if "e" in own else None
        alone = fs.train(out=tmp_path / arm, hparams=hparams, **shared | own)
        summary = fs.load_run(trial.folder).summary
        for name in ("test_loss", "simulated_seconds", "bytes_up"):
            assert summary[name] == pytest.approx(alone[name], rel=1e-5)
    staleness, shares = fs.Report(tmp_path / "buffer").figure("staleness").axes
    table = fs.load_run(tmp_path / "buffer").clients(["client"], phase="training")
    counts = np.unique(table["client"].to_numpy(), return_counts=True)[1]
    assert shares.lines[0].get_ydata().tolist() == pytest.approx(100 * np.sort(counts)[::-1] / 18)
    assert staleness.lines[0].get_ydata().sum() == pytest.approx(100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": 3}, "concurrency is a setting of fedbuff, fedasync"),
        ({"algorithm": "fedbuff", "topology": "ring"}, "topology is a setting of gossip_sgd"),
        ({"algorithm": fs.heterofl(), "capacities": "1"}, "from its own call"),
        ({"algorithm": "fedbuff", "concurrency": 3, "hparams": "concurrency=3"}, "given twice"),
        ({"algorithm": "fedbuff", "dp_clip": 1, "dp_noise": 1}, "privacy cannot be combined"),
    ],
)
def test_a_setting_of_another_method_is_refused(settings, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        fs.train(data=federation(), model="logreg", out=tmp_path, **settings)


def test_clients_start_from_a_rounded_download_and_the_server_keeps_its_exact_model():
    sim = simulate(fs.compression(download_bits=2), clients_per_round=1)
    first, (client,) = sim.init(), sim.plan(0).clients
    w = matrix(sim.model(first).params)
    state, (row,) = run(sim, 1)
    # 18 entries of 2 bits, their least and greatest, and the 3 of the bias as they are.
    assert (row["bytes_down"], row["bytes_up"]) == (5 + 8 + 12, 84)
    context = sim.engine.program.context(sim.stepper.scalars(0), {}).client(client, 1, 1)
    start = matrix(sim.algorithm.broadcast(first.server, context)[1].value.model.params)
    gap = np.ptp(w[:-1]) / 3
    levels = (start[:-1] - w[:-1].min()) / gap
    assert levels == pytest.approx(levels.round(), abs=1e-5) and np.abs(start - w).max() < gap
    assert_close(
        matrix(sim.model(state).params) - w, sgd(start, batches(sim, 0, client)) - start, 1e-4
    )
