import os
import resource

import jax
import numpy as np
import pytest

from fedjax_sim.core import resources
from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.backend.gpu import sharing
from fedjax_sim.engine.state import stores
from fedjax_sim.runs.settings import processes

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 512 GB with no limit. Gives a function that puts the process into cgroups."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 512, "SC_PHYS_PAGES": GB}.get)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(resources, "_cgroup_numbers", resources._cgroup_numbers.__wrapped__)

    def join(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return join


def found():
    return resources.memory(), resources.cores()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a", {"a/memory.max": "max", "a/cpu.max": "max 100000"}, (512 * GB, 64)),
        (
            "0::/job/step",
            {"job/memory.max": 3 * GB, "job/step/memory.max": 5 * GB, "job/cpu.max": "250 100"},
            (3 * GB, 3),
        ),
        ("0::/unseen/by/a/container", {"memory.high": GB, "cpu.max": "10 100"}, (GB, 1)),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job\n1:name=systemd:/\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 2 * GB,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100,
                "cpu,cpuacct/job/cpu.cfs_quota_us": 400,
                "cpu,cpuacct/job/cpu.cfs_period_us": 100,
            },
            (2 * GB, 4),
        ),
    ],
)
def test_the_tightest_cgroup_counts(machine, membership, files, expected):
    machine(membership, files)
    assert found() == expected


def test_slurm_and_prlimit_count_and_the_users_own_figures_win(machine, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # Slurm's way to ask for the whole node
    assert found() == (512 * GB, 64)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "9000")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    assert found() == (9000 * 2**20, 8)
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert found() == (2000 * 2**20, 2)
    monkeypatch.setattr(
        resource, "getrlimit", lambda k: (GB if k == resource.RLIMIT_AS else -1, -1)
    )
    assert found() == (GB, 2)
    monkeypatch.setenv("FEDJAX_SIM_MEMORY_GB", "7.5")
    monkeypatch.setenv("FEDJAX_SIM_CORES", "5")
    assert found() == (7.5 * GB, 5)
    monkeypatch.setenv("FEDJAX_SIM_MEMORY_GB", "3G")
    with pytest.raises(UsageError, match="FEDJAX_SIM_MEMORY_GB must be a number above 0, not '3G'"):
        found()


def test_stores_and_streams_are_sized_for_the_limit(monkeypatch):
    def sized(gigabytes, cores):
        monkeypatch.setenv("FEDJAX_SIM_MEMORY_GB", str(gigabytes))
        monkeypatch.setenv("FEDJAX_SIM_CORES", str(cores))
        devices = Devices(jax.devices("cpu")[:1], debug=False)
        store = stores.make_client_store(np.zeros(250, np.float32), 1000, devices, None)
        return stores.on_disk(store) is not None, devices.streams

    monkeypatch.setenv("PJRT_NPROC", "1")  # so that no later test inherits a value from this one
    assert (sized(0.011, 3), sized(0.009, 1)) == ((False, 3), (True, 1))


def test_the_coordinator_listens_on_its_own_address_only(monkeypatch):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: given.update(options))
    monkeypatch.setattr(sharing, "claim_gpus", lambda: None)  # which needs the other process
    processes.connect(processes.Hosts(coordinator="127.0.0.2:99", num_processes=2, process_id=0))
    assert given["coordinator_bind_address"] == "127.0.0.2:99"
