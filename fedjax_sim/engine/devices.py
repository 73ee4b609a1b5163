"""The devices that a simulation runs on, and how its functions are compiled for them."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from fedjax_sim.engine.cohort import AXIS

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # where the processor has such vectors
    "gpu": {"xla_gpu_deterministic_ops": True},  # or a rerun would differ in its last bits
}


class Devices:
    """Local devices as a mesh with one axis, over which clients are divided."""

    def __init__(self, devices: Sequence[Any] | None, *, debug: bool) -> None:
        chosen = list(jax.local_devices() if devices is None else devices)[: 1 if debug else None]
        self.debug = debug
        self.mesh = Mesh(np.array(chosen), (AXIS,))
        self.count = len(chosen)
        self.platform: str = chosen[0].platform
        self.compile_seconds = 0.0
        self.whole: Any = NamedSharding(self.mesh, PartitionSpec())
        if self.count == 1:
            self.whole = make_single_device_sharding(chosen[0])

    @property
    def memory(self) -> int:
        """The total bytes of one device. Never the free bytes, which differ from run to run."""
        if self.platform == "cpu":
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // self.count
        return self.mesh.devices.flat[0].memory_stats()["bytes_limit"]

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit` that keeps count of its compile time. In debugging mode, no jit at all."""
        traces = 0

        def traced(*args: Any) -> Any:
            nonlocal traces
            traces += 1
            # Accelerators round products to fewer bits unless asked not to.
            with jax.default_matmul_precision(jax.default_matmul_precision.value or "float32"):
                return function(*args)

        if self.debug:
            return traced
        traced.__name__ = getattr(function, "__name__", type(function).__name__)
        jitted = jax.jit(traced, compiler_options=_OPTIONS.get(self.platform), **options)

        def call(*args: Any) -> Any:
            before, started = traces, time.perf_counter()
            result = jitted(*args)  # returns once dispatched, so running time is not in it
            if traces > before:
                self.compile_seconds += time.perf_counter() - started
            return result

        return call
