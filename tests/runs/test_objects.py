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
    defaults = {"server_lr": 0.01, "client_optimizer": "sgd"}
    assert sim.training_in_force == fs.Training(client_lr=0.3, batch_size=4, **defaults)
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


def test_arms_of_a_simulation_get_their_own_defaults_and_keep_its_stages(tmp_path, monkeypatch):
    def trials(algorithm, *arms):
        with pytest.raises(Planned) as caught:
            fs.sweep(support.simulate(algorithm), arms=dict.fromkeys(arms, ""), out=tmp_path)
        return [planned.config for planned in caught.value.args[0].trials]

    class Planned(Exception):
        def __init__(self, design, *others):
            super().__init__(design)
            raise self

    monkeypatch.setattr("fedjax_sim.runs.sweep.sweep.Sweeper", Planned)
    own = fs.fedadam(tau=0.5)
    plain, adam = trials(own, "FedAvg", "FedAdam")
    assert (plain.training.server_lr, adam.training.server_lr) == (1, 0.01)
    assert adam.algorithm is own
    with pytest.raises(fs.UsageError, match="would run fedavg without the stages"):
        trials(own + fs.compression(bits=4), "FedAvg", "Ours")


def test_a_simulation_gives_a_loaded_run_its_objects_and_not_its_numbers(tmp_path):
    sim = simulation()
    trial = sim.variant(sim.algorithm, replace(sim.training, client_lr=0.3), 5)
    fs.train(trial, rounds=1, out=tmp_path)
    loaded = fs.load_run(tmp_path, simulation=sim).simulation
    assert (loaded.seed, loaded.training.client_lr) == (5, 0.3)
    for other, message in [
        (support.simulate(fs.fedprox(), task=sim.task), 'algorithm was "scaffold"'),
        (support.simulate(fs.scaffold()), "the loss has changed"),
    ]:
        with pytest.raises(fs.UsageError, match=message):
            fs.load_run(tmp_path, simulation=other).evaluate()


def test_wrong_objects_outside_train_get_a_message():
    sim, pair = simulation(), (np.zeros((4, 2)), np.arange(4) % 2)
    state, flat = sim.init(), fs.Metric.of_means(counts, lambda means: means[0] / means[1])
    scored = support.simulate(
        fs.fedavg(), task=fs.make_task(sim.task, sim.data, metrics={"f": flat})
    )
    private = support.simulate(fs.privacy(clip=1, noise=1, rate=4 / 7))
    for call, message in [
        (lambda: fs.rearrange(pair), "must be a FederatedData"),
        (lambda: fs.set_aside(sim.task), "must be a FederatedData"),
        (lambda: fs.FederatedData.from_clients([pair]), "must be a dict"),
        (lambda: fs.FederatedData.from_clients({"a": pair}), "dict of fields"),
        (lambda: fs.load_data(test_sets={"a": pair}), "with_test_set takes arrays"),
        (lambda: support.simulate(fs.fedavg(), fs.FederatedData.from_arrays(*pair)), "no clients"),
        (lambda: fs.compose(fs.fedprox()), "must be a Part"),
        (lambda: fs.fedavg() + fs.Part(name="mine"), "must be an Algorithm"),
        (lambda: fs.local() + "fedprox", "must be an Algorithm"),
        (lambda: fs.Training(client_optimizer=optax.adam(0.1)), "optax.adam itself"),
        (lambda: fs.diagnostics.sharpness(state, sim), "must be a Simulation"),
        (lambda: fs.load_run(sim), "must be a path"),
        (lambda: fs.read_sweep(None), "must be a path"),
        (lambda: sim.plan(state), "must be a whole number"),
        (lambda: sim.model(state, 99), "at most 6"),
        (lambda: scored.step(state), "of another algorithm"),
        (lambda: sim.evaluate(jax.vmap(lambda _: state)(np.zeros(2))), "several states"),
        (lambda: jax.jit(sim.step)(state), "use round"),
        (lambda: private.inputs([0], dp_noise=0), "could void the guarantee"),
        (lambda: scored.evaluate(scored.init()), r"here \(1, 2, 3\), and returns \[groups\]"),
    ]:
        with pytest.raises(fs.UsageError, match=message):
            call()
