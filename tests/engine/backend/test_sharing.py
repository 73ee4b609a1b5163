import ctypes
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.engine.backend.gpu import sharing

CASES = {
    "a task for each node": (["abcd", "efgh"], [[0, 1, 2, 3]] * 2),
    "a GPU bound to each task": (["a", "b", "c"], [[0]] * 3),
    "a task for each GPU": (["ab", "ab", "cd", "cd"], [[0], [1], [0], [1]]),
    "two processes on one machine": (["abcd", "abcd"], [[0, 2], [1, 3]]),
    "one process sees fewer": (["ab", "a"], [[1], [0]]),
    "no GPUs": (["", ""], [[], []]),
}


@pytest.mark.parametrize("case", CASES)
def test_processes_take_all_gpus_and_none_twice(case, caplog):
    seen, expected = CASES[case]
    assert sharing.divide(seen) == expected
    assert not caplog.records


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(4, 8)), min_size=1, max_size=3))
def test_each_process_gets_as_many_as_the_fullest_machine_allows(machines):
    seen = [
        [f"{machine}.{gpu}" for gpu in range(gpus)]
        for machine, (processes, gpus) in enumerate(machines)
        for _ in range(processes)
    ]
    own = sharing.divide(seen)
    taken = [gpus[at] for gpus, positions in zip(seen, own, strict=True) for at in positions]
    assert len(set(taken)) == len(taken)
    assert set(map(len, own)) == {min(gpus // processes for processes, gpus in machines)}


def test_idle_gpus_are_announced_and_too_few_are_refused(caplog):
    sharing.divide(["abc", "abc"])
    assert "Only 2 of 3 GPUs are used" in caplog.text
    with pytest.raises(fs.UsageError, match="The 3 processes see 2 GPUs"):
        sharing.divide(["ab"] * 3)


def test_the_driver_names_the_gpus(monkeypatch):
    def write(pointer, value):
        pointer.contents.value = value

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: write(count, 2),
        cuDeviceGet=write,
        cuDeviceGetUuid_v2=lambda uuid, device: ctypes.memset(uuid, 10 + device.value, 16),
    )
    platforms = {"jax_platforms": None}
    monkeypatch.setattr(sharing, "jax", SimpleNamespace(config=SimpleNamespace(values=platforms)))
    monkeypatch.setattr(sharing, "entry_points", lambda group: [SimpleNamespace(name="xla_cuda13")])
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert sharing.visible_gpus() == ["0a" * 16, "0b" * 16]
    platforms["jax_platforms"] = "cpu"
    assert sharing.visible_gpus() == []


TASK = """
import sys, jax
from fedjax_sim.engine.backend.gpu import sharing
from fedjax_sim.runs.settings.processes import Hosts, connect

sharing.visible_gpus = lambda: list(sys.argv[1])
connect(Hosts(distributed=True))
print("claimed", jax.config.values["jax_cuda_visible_devices"])
"""


@pytest.mark.slow
def test_slurm_tasks_claim_the_gpus_that_they_see_and_not_that_of_their_rank():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = os.environ | {"JAX_PLATFORMS": "cpu", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}
    job |= {"SLURM_STEP_NODELIST": "127.0.0.1"}
    job |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", TASK, gpus],
            env=job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, gpus in (("0", "ab"), ("1", "cd"))
    ]
    try:
        assert all("claimed 0,1" in task.communicate(timeout=240)[0] for task in tasks)
    finally:
        for task in tasks:
            task.kill()
