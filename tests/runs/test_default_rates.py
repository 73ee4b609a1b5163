"""A rate that is not given is the same from the flags, `train` and a Simulation."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import optax
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.compose.composite import Composite
from fedjax_sim.cli.main import execute
from fedjax_sim.core.optimizer_rates import RATES
from fedjax_sim.runs.settings.build import with_training_defaults
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.sweep.design import Design
from tests.release.expected import HERE
from tests.support import assert_close, federation, logreg, run, slow


def simulation(data, task, algorithm="fedavg", **training):
    return fs.Simulation(task, data, ALGORITHMS[algorithm](), fs.Training(**training))


@pytest.mark.parametrize(
    "settings",
    [
        {"client_optimizer": "lion", "server_optimizer": "adam"},
        slow({"algorithm": "fedyogi"}),
        slow({}),
    ],
)
def test_the_three_entry_points_train_the_same_model(settings, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 4)).astype("float32")
    np.savez(file := tmp_path / "data.npz", x=x, y=x.argmax(axis=1), client=np.arange(120) % 4)
    flags = {"dataset": "custom", "data": file, "rounds": 2, "report": False, **settings}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    assert not execute(["train", *arguments, f"--out={tmp_path / 'flags'}"])
    data = fs.load_data("custom", file)
    fs.train(**flags | {"data": data}, out=tmp_path / "train")
    sim = simulation(data, logreg(data), **settings)
    expected = sim.model(run(sim, 2)[0])
    for name in ("flags", "train"):
        assert_close(fs.load_run(tmp_path / name).model(), expected)


def test_every_method_and_optimizer_has_the_same_rates_in_the_flags_and_in_a_simulation():
    plain = {name: make for name, make in ALGORITHMS.items() if name != "tramark"}
    cases = [{"algorithm": name} for name, make in plain.items() if isinstance(make(), Composite)]
    cases += [{f"{side}_optimizer": name} for side in ("client", "server") for name in RATES]
    base = simulation(federation(), logreg(federation()))
    for case in cases:
        config = with_training_defaults(RunConfig.from_settings({"dataset": "mnist", **case}))
        algorithm = ALGORITHMS[case.pop("algorithm", "fedavg")]()
        # Only the settings are compared, so FedAvg's hooks serve for every method.
        method = fs.compose(fs.Part(name="defaults", defaults=algorithm.defaults))
        method = replace(method, rate_factor=algorithm.rate_factor)
        assert base.variant(method, fs.Training(**case), 0).training_in_force == config.training


@pytest.mark.parametrize(
    ("optimizer", "like"),
    [
        (optax.rmsprop, "rmsprop"),
        (partial(optax.lion, b1=0.8), "lion"),
        (lambda rate: optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate)), "adam"),
        (lambda rate: optax.chain(optax.clip(1.0), optax.sgd(rate, momentum=0.9)), "sgd"),
    ],
)
def test_an_optimizer_given_as_a_function_has_the_rates_of_its_kind(optimizer, like):
    given = fs.Training(client_optimizer=optimizer, server_optimizer=optimizer).with_defaults({})
    assert (given.client_lr, given.server_lr) == RATES[like]


def test_the_user_comes_before_the_algorithm_and_that_before_the_optimizer_and_the_data_set():
    def rate(**settings):
        return with_training_defaults(RunConfig.from_settings(settings)).training.client_lr

    own = fs.compose(fs.Part(name="own", defaults={"client_lr": 0.7}))
    assert rate(dataset="reddit") == 5.65
    assert rate(dataset="reddit", client_optimizer="adam") == RATES["adam"].client_lr
    assert rate(algorithm=own, client_optimizer="adam") == 0.7
    assert rate(algorithm=own, client_lr=0.2) == 0.2


def test_a_folder_of_format_1_keeps_the_rates_that_its_optimizers_had(tmp_path):
    optimizers = {"client_optimizer": "adam", "server_optimizer": "adam"}
    config = json.loads((HERE / "stored/plain/config.json").read_text())
    config["settings"] |= {**optimizers, "client_lr": 0.1}
    (trial := tmp_path / "trials/first").mkdir(parents=True)
    (trial / "config.json").write_text(json.dumps(config))
    shutil.copytree(trial, out := tmp_path / "run")
    with pytest.raises(fs.UsageError, match="other settings") as refusal:
        fs.train(**optimizers, out=out)
    assert "_lr" not in str(refusal.value)

    arms = {"FedAdam": {}, "adaptive": optimizers}
    trials = Design(tmp_path, {}, None, arms, None, None).trials
    rates = [(one.config.training.client_lr, one.config.training.server_lr) for one in trials]
    assert rates == [(0.1, 0.01), (0.1, 1)]
    # As release 0.1.0 names them.
    assert [one.trial.folder.name for one in trials] == [
        "FedAdam_a3bb0d005a_seed-0",
        "adaptive_07d971168b_seed-0",
    ]
