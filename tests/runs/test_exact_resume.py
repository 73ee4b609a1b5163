"""Resumed runs and sweeps whose compiled shapes could depend on their history."""

import shutil

import pytest

import fedjax_sim as fs
from fedjax_sim.engine import sizing
from fedjax_sim.engine.backend.cpu import streams
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from tests.runs.resumable import Interruption, assert_same_run

pytestmark = pytest.mark.slow


def test_a_private_run_that_is_extended_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "available", lambda: 2)
    monkeypatch.setattr(sizing, "_STREAM_OVERHEAD", 0)
    settings = {"num_clients": 60, "dp_clip": 0.5, "dp_noise": 1}
    fs.train(**settings, rounds=100, out=tmp_path / "whole")
    for rounds in (50, 100):
        fs.train(**settings, rounds=rounds, out=tmp_path / "extended")
    assert_same_run(tmp_path / "extended", tmp_path / "whole")


@pytest.mark.parametrize("killed_in", [10, 30])
def test_a_sweep_killed_between_two_checkpoints_equals_an_unbroken_one(
    tmp_path, monkeypatch, killed_in
):
    settings = {"num_clients": 30, "rounds": 30, "checkpoint_every": 10, "report": False}
    settings["grid"] = {"client_lr": [0.3, 1.0, 3.0]}
    whole, save = fs.sweep(out=tmp_path / "whole", **settings), Checkpoints.save

    def dying(self, simulation, state, progress):
        save(self, simulation, state, progress)
        if state.round == killed_in:
            shutil.copytree(tmp_path / "dying", tmp_path / "resumed")
            raise Interruption

    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setattr(Checkpoints, "save", dying)
        fs.sweep(out=tmp_path / "dying", **settings)
    last = [Checkpoints(t.folder).rounds()[-1:] for t in fs.read_sweep(tmp_path / "resumed").trials]
    assert last[0] == [killed_in] != last[1]
    resumed = fs.sweep(out=tmp_path / "resumed", **settings)
    for ours, expected in zip(resumed.trials, whole.trials, strict=True):
        assert_same_run(ours.folder, expected.folder)
