"""The conditions from flags, in a run's folder, and in the documented commands."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.runs.settings.build import make_simulation, make_variant
from fedjax_sim.runs.settings.config import RunConfig
from tests.conditions.test_fleet import HEADER
from tests.conditions.test_privacy import accountant
from tests.support import assert_close, federation, run, run_together
from tests.test_docs import ROOT, python_blocks

SMALL = {"dataset": "custom", "model": "logreg", "clients_per_round": 3, "batch_size": 4}


def from_settings(**settings):
    return RunConfig.from_settings(SMALL | settings)


def last_two(generator, sizes, count):
    return [len(sizes) - 1, len(sizes) - 2]


def test_each_flag_reaches_its_stage():
    faulty = {"fault": "flip", "fault_fraction": 0.0, "fault_scale": 3.0}
    robust = {"robust": "krum", "robust_trim": 0.1, "compress_keep": 0.5, "compress_bits": 3}
    slow = {
        "fleet": "equal",
        "upload_bytes_per_second": 7.0,
        "deadline": 9.0,
        "client_dropout": 0.5,
    }
    config = from_settings(
        **faulty, **robust, **slow, stragglers="partial", sampler=f"{__name__}:last_two"
    )
    sim = make_simulation(config, federation())
    assert sim.algorithm.hparams == {"fault_fraction": 0, "fault_scale": 3, "robust_trim": 0.1}
    assert (
        sim.engine.shapes.costs.bytes_up == 4 + 8 + 12
    )  # 9 entries of 3 bits, their range, biases
    assert sim.plan(0).clients.tolist() == [5, 6]
    hardware = sim.hardware
    assert (hardware.deadline, hardware.partial, hardware.dropout[0]) == (9, True, 0.5)
    assert hardware.speeds.upload_bytes_per_second[0] == 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dp_noise=1", "dp_noise has no effect without dp_clip"),
        ("--dp_clip=1", "either dp_noise or dp_epsilon"),
        ("--dp_clip=1 --dp_noise=1 --dp_epsilon=2", "not both"),
        ("--dp_clip=1 --dp_noise=1 --sampler=uniform", "would void the guarantee"),
        ("--dp_clip=1 --dp_noise=1 --clients_per_round=13", "only 12 clients"),
        ("--fault_scale=2", "no effect without fault"),
        ("--robust_trim=0.1", "no effect without robust"),
        ("--compress_bits=0", "compress_bits must be"),
        ("--sampler=nowhere:draw", "Cannot load the sampler"),
        ("--sampler=math:pi", "a function of"),
        ("--deadline=3", "needs devices"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(flags, message, tmp_path, capsys):
    assert execute(["train", "--num_clients=12", *flags.split(), f"--out={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_folder_has_epsilon_and_time_and_does_not_resume_under_other_conditions(tmp_path):
    table, out = tmp_path / "devices.csv", tmp_path / "run"
    table.write_text(HEADER + "".join(f"\nc{i},{i + 1}e4,100,50" for i in range(7)))
    settings = SMALL | {"data": federation(), "out": out, "fleet": table, "report": False}
    summary = fs.train(**settings, dp_clip=0.5, dp_epsilon=6.0, rounds=4)
    noise = json.loads((out / "config.json").read_text())["resolved"]["hparams"]["dp_noise"]
    rows = list(csv.DictReader((out / "rounds.csv").read_text().splitlines()))
    expected = [accountant(3 / 7, noise, rounds).get_epsilon(1e-5) for rounds in range(1, 5)]
    assert [float(row["epsilon"]) for row in rows] == pytest.approx(expected, rel=1e-6)
    assert 5.98 < summary["epsilon"] == expected[-1] <= 6
    total = sum(float(row["simulated_seconds"]) for row in rows)
    assert 0 < summary["simulated_seconds"] == pytest.approx(total)
    with pytest.raises(fs.UsageError, match="dp_noise"):
        fs.train(**settings, dp_clip=0.5, dp_epsilon=6.0, rounds=8)
    table.write_text(table.read_text().replace("50", "60"))
    with pytest.raises(fs.UsageError, match="fleet"):
        fs.train(**settings, dp_clip=0.5, dp_epsilon=6.0, rounds=4)


@pytest.mark.slow
def test_variants_side_by_side_equal_runs_of_their_own():
    shared = {"fault": "flip", "compress_bits": 4, "fleet": "lognormal", "client_dropout": 0.2}
    base = make_simulation(from_settings(**shared, dp_clip=1.0, dp_noise=1.0), federation())
    other = from_settings(**shared, dp_clip=0.2, dp_noise=0.5, fault_fraction=0.5, seed=1)
    trials = [base, make_variant(other, base)]
    states, rows = run_together(trials, 3)
    metrics = [own[-1] for own in rows]
    alone = make_simulation(other, federation())
    state, history = run(alone, 3)
    assert_close(trials[1].model(states[1]), alone.model(state))
    for name in ("epsilon", "simulated_seconds", "bytes_up"):
        assert metrics[1][name] == history[-1][name]
    assert metrics[0]["epsilon"] < metrics[1]["epsilon"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["conditions", "privacy"])
def test_the_pages_python_examples_run(page, capsys):
    (block,) = python_blocks(f"docs/{page}.md")
    exec(block, {})
    assert min(map(float, capsys.readouterr().out.split())) > 0


@pytest.fixture
def documented(real_data, tmp_path):
    """Runs a page's MNIST command with more flags, and returns the summary."""

    def train(page, more=""):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        (command,) = re.findall(r"fedjax-sim (train --dataset=mnist .*)", text.replace("\\\n", ""))
        assert more in text
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        local = [f"--data={real_data / 'mnist'}", f"--out={out}", "--noreport"]
        # In a process of its own, since the tests' quick compiling makes real work far slower.
        usual = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"}
        arguments = [sys.executable, "-m", "fedjax_sim", *shlex.split(f"{command} {more}"), *local]
        subprocess.run(arguments, env=usual, check=True, cwd=ROOT)
        return json.loads((out / "summary.json").read_text())

    return train


@pytest.mark.slow
def test_compression_and_the_median_on_mnist(documented):
    attack, score = "--fault=flip --fault_scale=5", "global_test_accuracy"
    clean = documented("conditions.md")
    small = documented("conditions.md", "--compress_rotate --compress_keep=0.5 --compress_bits=4")
    assert clean[score] > 0.9
    assert clean["bytes_up"] >= 8 * small["bytes_up"] and clean[score] - small[score] < 0.01
    assert documented("conditions.md", attack)[score] < 0.2
    assert clean[score] - documented("conditions.md", f"{attack} --robust=median")[score] < 0.05


@pytest.mark.slow
def test_privacy_on_mnist(documented):
    summary = documented("privacy.md")
    assert 3.99 < summary["epsilon"] <= 4 and summary["global_test_accuracy"] > 0.75
