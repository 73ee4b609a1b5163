"""The memory and the cores that this job may use, which may be far less than its machine has."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fedjax_sim.core.errors import UsageError

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Each names a limit in cgroups of version 2, and then of version 1.
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def memory() -> int:
    """Bytes: FEDJAX_SIM_MEMORY_GB, or the least that the machine, cgroups, Slurm and prlimit allow.

    It is never the free memory, which differs from run to run.
    """
    if chosen := from_environment("FEDJAX_SIM_MEMORY_GB"):
        return math.ceil(chosen * 1e9)
    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_RSS)
    slurm_cores = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")
    limits = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        *(limit for name in _MEMORY_FILES for (limit,) in _cgroup_numbers("memory", (name,))),
        *(resource.getrlimit(kind)[0] for kind in kinds),
        _slurm("MEM_PER_NODE") * 2**20,
        _slurm("MEM_PER_CPU") * slurm_cores * 2**20,
    )
    return min(limit for limit in limits if limit > 0)


def cores() -> int:
    """FEDJAX_SIM_CORES, or the fewest that the affinity mask, cgroups and Slurm allow."""
    if chosen := from_environment("FEDJAX_SIM_CORES"):
        return math.ceil(chosen)
    quotas = (pair for names in _QUOTA_FILES for pair in _cgroup_numbers("cpu", names))
    limits = (
        len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        *(math.ceil(quota / period) for quota, period in quotas),
        _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"),
    )
    return min(limit for limit in limits if limit > 0)


def from_environment(name: str) -> float | None:
    """The positive number in an environment variable, or None if the variable is not set."""
    if not (text := os.environ.get(name)):
        return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"The environment variable {name} must be a number above 0, not {text!r}.")


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


@cache
def _cgroup_numbers(controller: str, names: tuple[str, ...]) -> list[list[int]]:
    """The numbers in these files, for each cgroup over this process that sets a limit in them."""
    found = []
    for folder in _cgroups(controller):
        with suppress(OSError, ValueError):  # a file is absent, or reads "max"
            found.append([int(n) for name in names for n in (folder / name).read_text().split()])
    return found


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all those above it. A container may see only the topmost."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (_HIERARCHY / controllers / one for one in (own, *own.parents))
