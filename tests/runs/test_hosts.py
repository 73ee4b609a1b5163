import csv
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.runs.settings.processes import Hosts
from tests.support import assert_close

SETTINGS = {
    "dataset": "synthetic",
    "num_clients": 12,
    "model": "logreg",
    "algorithm": "scaffold",
    "clients_per_round": 5,
    "client_lr": 0.001,
    "chunk_size": 1,
    "eval_every": 2,
    "checkpoint_every": 3,
    "report": False,
}
PATIENCE = 240


@contextmanager
def launched(count, devices, last=(), **settings):
    """The processes of one run, on loopback alone. The last one has the flags `last` too."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        settings |= {"coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "num_processes": count}
    command = [sys.executable, "-m", "fedjax_sim", "train"]
    command += [f"--{name}={value}" for name, value in (SETTINGS | settings).items()]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with ExitStack() as stack:
        processes = []
        for number in range(count):
            process = subprocess.Popen(
                [*command, f"--process_id={number}", *(last if number == count - 1 else ())],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ends(processes):
    outputs = [process.communicate(timeout=PATIENCE)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def rows(folder):
    with (folder / "rounds.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def wait_for_round(folder, round, processes):
    deadline = time.monotonic() + PATIENCE
    while not ((folder / "rounds.csv").exists() and len(rows(folder)) >= round):
        assert all(process.poll() is None for process in processes), ends(processes)
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_as_one_process(folder, rounds, tmp_path):
    alone = tmp_path / "alone"
    fs.train(**SETTINGS | {"rounds": rounds, "out": alone})
    assert_close(*(dict(np.load(one / "params.npz")) for one in (folder, alone)))
    for found, expected in zip(rows(folder), rows(alone), strict=True):
        numbers = ({k: float(v) for k, v in row.items() if v} for row in (found, expected))
        found, expected = (
            {k: v for k, v in row.items() if "loss" in k or k == "flops"} for row in numbers
        )
        assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares with a run on the CPU")
def test_two_processes_of_two_devices_give_the_result_of_one_and_are_refused_together(tmp_path):
    out = tmp_path / "run"
    with launched(2, 2, rounds=6, out=out) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [0, 0], outputs
    assert ["accuracy" in output for output in outputs] == [True, False]
    assert_as_one_process(out, 6, tmp_path)
    with launched(2, 1, rounds=6, out=out, seed=1) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [2, 2], outputs
    assert all("seed" in output for output in outputs)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares with a run on the CPU")
def test_the_loss_of_a_process_ends_the_others_and_the_run_resumes_with_any_number(tmp_path):
    out = tmp_path / "run"

    def interrupt(count, victim, by):
        reached = len(rows(out)) if out.exists() else 0
        with launched(count, 1, rounds=10**6, out=out) as processes:
            wait_for_round(out, reached + 7, processes)
            processes[victim].send_signal(by)
            return ends(processes)

    statuses, outputs = interrupt(2, 1, signal.SIGKILL)
    assert statuses[0] not in (0, -signal.SIGKILL), outputs
    statuses, outputs = interrupt(2, 0, signal.SIGKILL)
    assert statuses[1] not in (0, -signal.SIGKILL), outputs
    statuses, outputs = interrupt(3, 2, signal.SIGTERM)
    assert statuses == [143] * 3, outputs
    rounds = len(rows(out)) + 2
    fs.train(**SETTINGS | {"rounds": rounds, "out": out})
    assert_as_one_process(out, rounds, tmp_path)


@pytest.mark.slow
def test_processes_with_other_data_are_refused_before_anything_is_written(tmp_path):
    out = tmp_path / "run"
    with launched(2, 1, last=["--num_clients=11"], rounds=1, out=out) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [2, 2], outputs
    assert "num_clients is 12 in process 0 and 11 here; the data's fingerprint" in outputs[1]
    assert not out.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"coordinator": "localhost:1234"}, "together"),
        ({"coordinator": "localhost", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "localhost:1234", "num_processes": 2, "process_id": 2}, "at most 1"),
    ],
)
def test_wrong_settings_are_refused_before_anything_connects(settings, message):
    with pytest.raises(fs.UsageError, match=message):
        Hosts(**settings)
