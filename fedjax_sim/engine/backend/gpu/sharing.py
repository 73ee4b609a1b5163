"""Divides the GPUs among the processes of a run, before JAX takes hold of any.

Left alone, JAX gives a Slurm task the GPU whose number is its rank on the node, whatever GPUs it
can see, and gives any other process all of them. Here each process tells the others which GPUs it
sees, and those that see the same ones take equal parts.
"""

import ctypes
import json
import logging
import os
from collections.abc import Sequence
from importlib.metadata import entry_points

import jax
from jax._src.distributed import global_state  # the only channel before a back end has started

from fedjax_sim.core.errors import UsageError

_PATIENCE_MILLISECONDS = 300_000
_USERS_CHOICE = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")


def claim_gpus() -> None:
    """Sets the GPUs that JAX will use. Every process must call it, after joining the others."""
    channel, process = global_state.client, global_state.process_id
    assert channel is not None
    chosen = next(filter(None, map(os.environ.get, _USERS_CHOICE)), None)
    channel.key_value_set(
        f"fedjax_sim/gpus/{process}", json.dumps([] if chosen else visible_gpus())
    )
    seen = [
        json.loads(channel.blocking_key_value_get(f"fedjax_sim/gpus/{one}", _PATIENCE_MILLISECONDS))
        for one in range(global_state.num_processes)
    ]
    if own := chosen or ",".join(map(str, divide(seen)[process])):
        jax.config.update("jax_cuda_visible_devices", own)


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that JAX could use here, in CUDA's order.

    Their numbers would not do: where Slurm binds a GPU to each task, every task calls its own 0.
    """
    platforms = set((jax.config.values["jax_platforms"] or "cuda").split(","))
    has_plugin = any("cuda" in one.name for one in entry_points(group="jax_plugins"))
    if not (has_plugin and platforms & {"cuda", "gpu"}):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), (ctypes.c_ubyte * 16)()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    found = []
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.pointer(device), number)
        driver.cuDeviceGetUuid_v2(uuid, device)  # which tells the slices of one card apart
        found.append(bytes(uuid).hex())
    return found


def divide(seen: Sequence[Sequence[str]]) -> list[list[int]]:
    """For each process, the positions of its own GPUs among those that it sees.

    All processes get the same number, as JAX's exchanges between processes require.
    """
    taken: set[str] = set()
    own: list[list[int]] = [[] for _ in seen]
    users = [process for process, gpus in enumerate(seen) if gpus]
    while users:
        claims: dict[str, int] = {}
        for process in sorted(users, key=lambda process: len(seen[process])):
            free = [gpu for gpu in seen[process] if gpu not in taken and gpu not in claims]
            if free:
                claims[free[0]] = process
        if len(claims) < len(users):
            break
        taken.update(claims)
        for gpu, process in claims.items():
            own[process].append(seen[process].index(gpu))
    total = len(set().union(*seen))
    if users and not taken:
        raise UsageError(
            f"The {len(users)} processes see {total} GPUs, and cannot each have one of their own. "
            "Start at most one process for each GPU of a machine."
        )
    if len(taken) < total:
        logging.getLogger(__name__).warning(
            f"Only {len(taken)} of {total} GPUs are used, since each process needs the same number."
        )
    return own
