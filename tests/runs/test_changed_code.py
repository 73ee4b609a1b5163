"""A folder refuses a user's code once it has changed, and nothing else about that code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.records.resolved import INITIAL_WEIGHTS
from fedjax_sim.runs.folder import code
from tests.support import federation, simulate

SOURCE = """
import jax, jax.numpy as jnp, numpy as np, optax
import fedjax_sim as fs

FROZEN, PULL = np.full((6, 6), 0.5, np.float32), 0.1

def net(spec, rngs):
    return fs.Function(lambda key: jnp.zeros((6, 3)), lambda w, x: jnp.tanh(x @ FROZEN) @ w)

def loss(outputs, examples):
    return 2 * optax.softmax_cross_entropy_with_integer_labels(outputs, examples.y)

metrics = {"top": fs.Metric.of_means(lambda outputs, examples: outputs.max(axis=1), lambda m: 7*m)}

FIRST, calls = 1, []

def sampler(generator, sizes, count):
    calls.append(count)
    return np.arange(FIRST, 4)

LATE = {"rates": [np.array([0.125])]}

def rate(round):
    return 0.25 if round < 9 else 0.75 * LATE["rates"][0][0]

def algo():
    return fs.compose(fs.Part(name="mine", correction=lambda p, local: fs.trees.scale(PULL, p)))
"""
NAMES = {"model": "net", "loss": "loss", "metrics": "metrics", "algorithm": "algo"}
NAMES |= {"sampler": "sampler", "client_lr": "rate"}


def train(source, out, rounds=0, **settings):
    exec(source, names := {})
    given = {setting: names[name] for setting, name in NAMES.items()}
    summary = fs.train(data=federation(), rounds=rounds, out=out, **given, **settings)
    assert len(names["calls"]) <= rounds  # a sampler may keep state, so hashing must not call it
    return summary


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(train(SOURCE, tmp_path_factory.mktemp("run"))["out"])


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("jnp.tanh", "jnp.sin", "the model"),
        ("0.5", "0.6", "the model"),
        ("return 2 *", "return 3 *", "the loss"),
        ("outputs.max", "outputs.min", "the metric 'top'"),
        ("0.1", "0.2", "the algorithm"),
        ("jnp.zeros", "jnp.ones", "the model's initialization"),
        ("7*m", "7+m", "the metric 'top'"),
        ("calls = 1", "calls = 2", "the sampler"),
        ("0.75", "0.85", "the schedule of client_lr"),
        ("0.125", "0.126", "the data that the schedule of client_lr reads"),
    ],
)
def test_an_edit_is_refused_and_named(folder, old, new, part):
    for rounds in (0, 1):
        with pytest.raises(fs.UsageError, match=f"other code: {part}"):
            train(SOURCE.replace(old, new), folder, rounds)


def test_a_moved_boundary_is_refused_and_a_samplers_own_log_is_not(tmp_path):
    log = []

    def sampler(generator, sizes, count):
        log.append(count)
        return np.arange(3)

    def run(boundary, rounds):
        rate = optax.piecewise_constant_schedule(0.1, {boundary: 0.1})
        given = {"client_lr": rate, "sampler": sampler, "eval_every": 0, "report": False}
        return fs.train(data=federation(), rounds=rounds, out=tmp_path, **given)

    run(2, rounds=3)
    with pytest.raises(fs.UsageError, match="the data that the schedule of client_lr reads"):
        run(1, rounds=3)
    assert run(2, rounds=4)["rounds"] == len(log) == 4


def test_comments_names_and_an_upgrade_are_no_change(folder, monkeypatch):
    assert train("# new\n" + SOURCE.replace("PULL", "STRENGTH"), folder)["status"] == "finished"
    renamed = SOURCE.replace("FIRST", "START").replace("[]", "[3][:0]")
    assert train(renamed, folder)["status"] == "finished"
    monkeypatch.setattr(code, "versions", lambda: {"jax": "later"})
    monkeypatch.setattr("fedjax_sim.engine.shapes._digest", lambda *calls: "as that traces it")
    assert train(SOURCE, folder)["status"] == "finished"


def test_a_report_joins_other_initial_weights_as_seeds_and_keeps_other_code_apart(folder, tmp_path):
    train(SOURCE.replace("jnp.zeros", "jnp.ones"), tmp_path / "weights", seed=1)
    train(SOURCE.replace("0.1", "0.2"), tmp_path / "edited", seed=2)
    report = fs.Report(folder, tmp_path / "weights", tmp_path / "edited")
    assert report.results["seeds"].to_pylist() == [2, 1]


def test_nnx_instances_of_two_seeds_differ_only_in_their_initialization():
    def digests(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Dropout(0.1, rngs=rngs), nnx.Linear(6, 3, rngs=rngs))
        return simulate(fs.fedavg(), task=fs.make_task(model, federation())).engine.digests

    assert dict(digests(0).items() - digests(1).items()).keys() == {INITIAL_WEIGHTS}


DIGESTS = """
import json
import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from tests.algos.test_conformance import CASES

found = {}
stages = fs.faults("labels") + fs.compression(top_k=0.5) + fs.robust("krum")
for name, factory in {**ALGORITHMS, "fedavg": lambda: stages + fs.fedper(personal="bias")}.items():
    task, data = CASES[name].problem()
    found[name] = fs.Simulation(task, data, factory(**CASES[name].hparams)).engine.digests
print(json.dumps(found))
"""


@pytest.mark.slow
def test_the_hashes_of_every_method_are_the_same_in_another_process():
    def digests(seed):
        options = {"env": os.environ | {"PYTHONHASHSEED": seed}, "cwd": Path(__file__).parents[2]}
        return json.loads(subprocess.check_output([sys.executable, "-c", DIGESTS], **options))

    assert digests("1") == digests("2")
