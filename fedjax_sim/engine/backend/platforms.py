"""Finds a platform's Backend. Each is imported only where it is used."""

from functools import cache

from fedjax_sim.engine.backend.base import Backend


@cache
def backend_for(platform: str) -> Backend:
    """The Backend of a JAX platform, such as "cpu", "gpu" or "tpu"."""
    if platform == "cpu":
        from fedjax_sim.engine.backend.cpu.backend import CpuBackend

        return CpuBackend()
    if platform == "gpu":
        from fedjax_sim.engine.backend.gpu.backend import GpuBackend

        return GpuBackend()
    return Backend()
