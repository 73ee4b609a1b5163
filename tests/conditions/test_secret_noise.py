"""On a user's own data, nothing that is published tells privacy's noise or cohorts."""

import shutil
import stat
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core import keys
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.runs.sweep.design import Design
from tests.runs.resumable import Interruption, assert_same_run
from tests.support import federation, matrix, run, simulate

SECRET = "dp_secret.txt"


def private(rate=0.5):
    return fs.privacy(clip=1e-6, noise=1e6, rate=rate)  # so that a step is nearly all noise


@cache
def base():
    return simulate(private(), federation().marked_public(False), clients_per_round=None)


def variant(seed=0, dp_seed=None):
    return base().variant(base().algorithm, base().training, seed, dp_seed)


def cohorts(sim):
    return [sim.plan(round).clients.tolist() for round in range(12)]


def step(sim):
    return matrix(sim.model(run(sim, 1)[0]).params) - matrix(sim.model(sim.init()).params)


def test_one_seed_gives_other_noise_and_cohorts_unless_dp_seed_is_given():
    first, second = variant(), variant()
    assert cohorts(first) == cohorts(first) != cohorts(second)
    assert np.abs(step(first) - step(second)).mean() > 0.01
    first, second = variant(0, dp_seed=2**40), variant(1, dp_seed=2**40)
    assert cohorts(first) == cohorts(second) != cohorts(variant(0, dp_seed=0))
    np.testing.assert_allclose(step(first), step(second), atol=1e-5)
    with pytest.raises(fs.UsageError, match="dp_seed has no effect on fedavg"):
        base().variant(fs.fedavg(), base().training, 0, 1)


def test_the_noise_of_a_known_seed_can_be_worked_out_and_a_secrets_cannot():
    key = keys.derive(jax.random.key(5), "round", 0, "privacy", 0)

    def explained(sim):
        before, after = (sim.model(s).params for s in (sim.init(), run(sim, 1)[0]))
        moved = jax.tree.leaves(jax.tree.map(np.subtract, after, before))[0]
        return np.allclose(moved * 3.5, jax.random.normal(key, moved.shape), atol=1e-4)

    assert (explained(variant(5, dp_seed=5)), explained(variant(5))) == (True, False)


def test_a_secret_gives_each_round_and_purpose_a_seed_of_its_own():
    seeds = [
        keys.round_seed(secret, round, purpose)
        for secret in (bytes(32), bytes(31) + b"\1")
        for round in range(50)
        for purpose in ("noise", "cohort")
    ]
    assert len(set(seeds)) == 200
    assert max(seeds) > 2**63


def test_only_named_data_sets_are_public(tmp_path):
    public = fs.load_data("synthetic", num_clients=4)
    assert public.is_public and fs.rearrange(public, partition="iid", num_clients=2).is_public
    assert not fs.FederatedData.from_arrays(np.eye(2), [0, 1], [0, 1]).is_public
    np.savez(tmp_path / "own.npz", x=np.eye(8), y=np.arange(8) % 2, client=np.arange(8) // 4)
    assert not fs.load_data("custom", tmp_path / "own.npz").is_public
    seeded = simulate(private(), federation(), clients_per_round=None)
    assert cohorts(seeded) == cohorts(variant(seeded.seed, dp_seed=seeded.seed))


def test_a_run_keeps_its_secret_in_one_private_file_and_resumes_with_it(tmp_path, caplog):
    def train(name, sim=None, rounds=4, **options):
        fs.train(sim or variant(), out=tmp_path / name, rounds=rounds, report=False, **options)
        return np.load(tmp_path / name / "params.npz")["head/kernel"]

    def stop(row):
        if row["round"] == 2:
            raise Interruption

    with pytest.raises(Interruption):
        train("broken", callback=stop)
    file = tmp_path / "broken" / SECRET
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = file.read_bytes()[:64]
    holders = [p for p in tmp_path.rglob("*") if p.is_file() and secret in p.read_bytes()]
    assert holders == [file]

    (tmp_path / "whole").mkdir()
    shutil.copy(file, tmp_path / "whole")
    train("broken")
    whole = train("whole", sim := variant())
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert not np.allclose(train("again", sim), whole, atol=0.01)

    file.write_text(file.read_text()[::-1])
    with pytest.raises(fs.UsageError, match=f"{SECRET} is damaged"):
        train("broken", rounds=5)
    file.unlink()
    train("broken", rounds=5)
    assert f"{SECRET} is gone" in caplog.text


@pytest.mark.slow
def test_trials_that_share_a_seed_and_a_cohort_share_no_noise(tmp_path):
    settings = {"dp_clip": 1e-6, "dp_noise": 1e6, "clients_per_round": 7, "report": False}
    grid = {"client_lr": [0.1, 0.2]}

    def gap(name, **more):
        found = fs.sweep(
            data=base().data, grid=grid, out=tmp_path / name, rounds=1, **settings, **more
        )
        first, second = (np.load(one.folder / "params.npz")["head/kernel"] for one in found.trials)
        return np.abs(first - second).mean()

    assert gap("seeded", dp_seed=3) < 1e-5 < 0.01 < gap("secret")
    assert not list(tmp_path.glob(f"seeded/**/{SECRET}"))


def test_a_sweep_of_format_1_gives_no_trial_the_seed_of_another(tmp_path):
    stored = Path(__file__).parents[1] / "release" / "stored" / "private"
    shutil.copytree(stored, trial := tmp_path / "trials" / "0123456789_seed-0")
    assert RunFolder(trial).defaults["dp_seed"] == 0
    settings = {"dataset": "custom", "data": "clinics.csv", "dp_clip": 0.5, "dp_noise": 1.0}
    trials = Design(tmp_path, settings, None, None, None, "0,1").trials
    # The other defaults of format 1 do pass to every trial.
    assert [(one.config.dp_seed, one.config.data.standardize) for one in trials] == [
        (None, False)
    ] * 2
