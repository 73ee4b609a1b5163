"""Runs and sweeps of Python objects."""

import json
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_sim as fs
from fedjax_sim.runs.folder import saving
from fedjax_sim.runs.settings.build import make_simulation
from fedjax_sim.runs.settings.config import SETTING_NAMES, RunConfig
from fedjax_sim.runs.sweep import groups
from fedjax_sim.runs.sweep.design import Design
from tests import support
from tests.runs.resumable import assert_same_run, checkpoints
from tests.support import CLASSES, assert_close, federation


def focal(outputs, examples):
    chosen = jnp.take_along_axis(jax.nn.log_softmax(outputs), examples.y[:, None], axis=1)[:, 0]
    return -((1 - jnp.exp(chosen)) ** 2) * chosen


def counts(outputs, examples):
    predicted, true = (jax.nn.one_hot(one, CLASSES) for one in (outputs.argmax(-1), examples.y))
    return jnp.stack([predicted * true, predicted + true], axis=1)


MACRO_F1 = fs.Metric.of_means(counts, lambda m: np.nanmean(2 * m[:, 0] / m[:, 1], axis=1))
OBJECTS = {"loss": focal, "metrics": {"macro_f1": MACRO_F1}}


@cache
def simulation():
    return support.simulate(fs.scaffold(), task=fs.make_task("logreg", federation(), **OBJECTS))


def macro_f1(predicted, true):
    pairs = [(predicted == label, true == label) for label in range(CLASSES)]
    return np.mean([2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs])


def test_a_simulation_is_trained_resumed_and_loaded(tmp_path):
    sim, options = simulation(), {"eval_every": 2, "keep_best": "val_macro_f1"}
    summary = fs.train(sim, rounds=4, out=tmp_path / "whole", **options)
    for rounds in (2, 4):
        fs.train(sim, rounds=rounds, out=tmp_path / "halves", **options)
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    assert summary["best_round"] in checkpoints(tmp_path / "whole")

    run, test = fs.load_run(tmp_path / "whole", simulation=sim), sim.data.splits["test"].fields
    assert_close(run.model(), sim.model(support.run(sim, 4)[0]), 0)
    assert summary["test_macro_f1"] == pytest.approx(macro_f1(run.predict(test["x"]), test["y"]))
    assert run.evaluate()["test_loss"] == summary["test_loss"]
    with pytest.raises(fs.UsageError, match=r"made in Python.*simulation="):
        fs.load_run(tmp_path / "whole").predict(test["x"])
    with pytest.raises(fs.UsageError, match="client_lr cannot change a Simulation"):
        fs.train(sim, client_lr=1)
    other = sim.variant(sim.algorithm, replace(sim.training, client_lr=0.5), 0)
    with pytest.raises(fs.UsageError, match=r"client_lr was 0\.1 and is now 0\.5"):
        fs.train(other, rounds=6, out=tmp_path / "whole", **options)


@pytest.mark.four_devices
def test_objects_as_settings_build_the_simulation_that_they_describe():
    task, device = simulation().task, jax.devices()[3]
    settings = {
        "data": federation(),
        "task": task,
        "algorithm": fs.fedadam,
        "hparams": {"tau": 0.5},
        "training": fs.Training(client_lr=0.3, batch_size=3),
        "batch_size": 4,
        "fleet": fs.Fleet("lognormal", seed=3),
        "client_dropout": 0.25,
        "devices": [device],
    }
    sim = make_simulation(RunConfig.from_settings(settings))
    assert sim.task is task
    assert sim.algorithm.hparams["tau"] == 0.5
    assert sim.training == fs.Training(client_lr=0.3, batch_size=4, server_lr=0.01)
    expected = fs.Fleet("lognormal", dropout=0.25, seed=3).equip(sim.data)
    assert sim.hardware.fingerprint == expected.fingerprint
    assert sim.engine.devices.mesh.devices.tolist() == [device]


@pytest.mark.slow
def test_a_focal_loss_and_macro_f1_get_a_tuned_comparison_and_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjax_sim.runs.sweep.sweep.write_report", saving.write_report)
    shared = {"data": federation(), "clients_per_round": 4, "rounds": 4, **OBJECTS}
    arms = {"FedAvg": {}, "Mine": {"algorithm": fs.fedprox(), "mu": [0.01, 5.0]}}
    design = {"arms": arms, "grid": {"client_lr": [1e-5, 0.3]}, "seeds": [0, 1]}
    found = fs.sweep(out=tmp_path / "sweep", rank_by="macro_f1", **design, **shared)
    assert found.rank_by == "val_macro_f1"
    for row in found.final:
        rivals = [one for one in found.tuning if one.arm == row.arm]
        best = max(rivals, key=lambda one: one.score("val_macro_f1").mean)
        assert row.settings == best.settings
    trial = next(t for t in found.trials if t.settings == {**t.settings, "mu": 5, "client_lr": 0.3})
    alone = fs.train(out=tmp_path / "alone", algorithm=fs.fedprox(mu=5.0), client_lr=0.3, **shared)
    assert trial.summary["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-5)
    assert checkpoints(trial.folder) == [4]
    assert "macro" in (tmp_path / "sweep" / "report.html").read_text(encoding="utf-8").lower()


@pytest.mark.slow
def test_a_sweep_takes_several_objects_of_one_name(tmp_path):
    schedules = [optax.constant_schedule(rate) for rate in (0.1, 0.3)]
    grid = {"algorithm": [fs.fedprox(mu=0.1), fs.fedprox(mu=2.0)], "client_lr": schedules}
    found, again = (
        fs.sweep(simulation(), grid=grid, rounds=rounds, report=False, out=tmp_path)
        for rounds in (1, 2)
    )
    assert [one.folder for one in found.trials] == [one.folder for one in again.trials]
    last = again.trials[-1]
    assert last.settings == {
        "algorithm": "<fedprox mu=2.0>",
        "client_lr": "<client_lr 2>",
        "seed": 0,
    }
    training = replace(simulation().training, client_lr=0.3)
    alone = support.simulate(fs.fedprox(mu=2.0), task=simulation().task, training=training)
    assert_close(
        dict(np.load(last.folder / "params.npz")), alone.model(support.run(alone, 2)[0]).params
    )
    with pytest.raises(fs.UsageError, match="another schedule"):
        fs.sweep(simulation(), grid=grid | {"client_lr": schedules[::-1]}, rounds=3, out=tmp_path)


def test_a_hyperparameter_that_an_object_does_not_read_cannot_be_tuned(tmp_path):
    def pull(params, local):
        return fs.trees.scale(0.1, fs.trees.sub(params, local.params))

    deaf = fs.compose(fs.Part(name="deaf", hparams={"mu": 0.1}, correction=pull))
    with pytest.raises(fs.UsageError, match=r"never reads context\.hparams\['mu'\]"):
        fs.sweep(data=federation(), algorithm=deaf, grid={"mu": [0.1, 1]}, out=tmp_path)
    settings = {"data": federation(), "algorithm": fs.fedprox()}
    design = Design(tmp_path, settings, {"mu": [0.1, 1, 2]}, None, None, None)
    assert len(groups.group_trials(design.trials, groups.Simulations())) == 1


@pytest.mark.parametrize("name", SETTING_NAMES)
def test_an_object_of_the_wrong_kind_gets_a_message(name, tmp_path):
    sim = simulation()
    given = {"data": sim.data, "model": sim.task, "rounds": 0, "out": tmp_path / "run"}
    for wrong in (object(), [object()], {"a": object()}, sim):
        with pytest.raises(fs.UsageError):
            fs.train(**given | {name: wrong})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"simulation": "synthetic"}, "simulation must be a Simulation"),
        ({"algorithm": fs.Part(name="mine")}, "compose makes one from a Part"),
        ({"algorithm": lambda: 3}, "must return an Algorithm"),
        ({"loss": MACRO_F1}, "loss must be text or a function"),
        ({"loss": "focal"}, "should read module:name"),
        ({"loss": optax.softmax_cross_entropy_with_integer_labels}, r"examples\.y holds"),
        ({"metrics": {"f1": counts}}, r"Metric\.of_means"),
        ({"metrics": {"client": MACRO_F1}}, "cannot be named 'client'"),
        ({"training": fs.Training}, "not the class Training"),
        ({"client_optimizer": optax.adam(0.1)}, "client_optimizer must be text or a function"),
        ({"task": fs.fedavg()}, "task must be a kind"),
        ({"callback": 3}, "callback must be a function"),
    ],
)
def test_likely_mix_ups_are_named(settings, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        fs.train(data=federation(), out=tmp_path, **settings)


def test_only_settings_that_were_objects_count_as_such(tmp_path):
    fs.train(simulation(), rounds=0, out=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["objects"] == ["data", "model", "algorithm"]
    config["settings"]["personal"] = "<head>"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "personal" not in fs.load_run(tmp_path).objects
