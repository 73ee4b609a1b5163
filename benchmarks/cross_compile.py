"""Compiles a simulation's programs for an accelerator that this machine does not have.

XLA's CUDA compiler needs no card, only the `jax[cuda13]` wheels and a description of one. Inside
`targeting`, a Simulation makes the target's choices, and each program that it would run is compiled
for the target and then answers with zeros. So the programs are the real ones, and no result is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_sim.engine.backend.devices import AXIS, Devices
from fedjax_sim.engine.backend.platforms import backend_for

_H100_BYTES = 84_929_347_584
_H100 = f"""
gpu_device_info {{
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_core_limit: 2048
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  device_memory_size: {_H100_BYTES}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  cuda_compute_capability {{ major: 9 }}
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 7 }}
runtime_version {{ major: 13 }}
device_description_str: "NVIDIA H100"
"""


class Target(NamedTuple):
    """Some accelerators of one kind."""

    platform: str
    count: int
    memory: int  # the bytes of one device that JAX may use
    compiles: bool = True  # or else its programs are only lowered


H100 = Target("gpu", 1, _H100_BYTES * 3 // 4)
FOUR_H100 = H100._replace(count=4)
TPU = Target("tpu", 1, 16 * 2**30, compiles=False)  # its compiler is not among JAX's wheels


class Built(NamedTuple):
    """One program of a simulation."""

    name: str
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled | None  # None if it is only lowered


@contextmanager
def targeting(target: Target) -> Iterator[list[Built]]:
    """Makes new Simulations compile for `target`, and collects their programs."""
    programs: list[Built] = []
    absent = partial(_AbsentDevices, target, programs)
    with (
        patch("fedjax_sim.engine.simulation.Devices", absent),
        patch("jax.pure_callback", _unknown),
    ):
        yield programs


def _unknown(callback: Callable[..., Any], like: Any, *args: Any, **options: Any) -> Any:
    """Stands for a host callback, which only a live device can be given."""
    results = jax.tree.map(lambda one: jnp.zeros(one.shape, one.dtype), like)
    return jax.lax.optimization_barrier((results, args))[0]


class _AbsentDevices(Devices):
    """The target's mesh, choices and memory. Arrays stay on the CPU."""

    def __init__(
        self,
        target: Target,
        programs: list[Built],
        devices: Sequence[Any] | None,
        **settings: Any,
    ) -> None:
        super().__init__(jax.devices("cpu")[:1], **settings)
        self._target, self._programs = target, programs
        self.backend, self.count, self.streams = backend_for(target.platform), target.count, 1
        if target.platform == "gpu":
            shape = f"1x1x{target.count}"
            cards = topologies.get_topology_desc(
                "h100", "cuda", target_config=_H100, topology=shape
            )
            self.mesh = Mesh(np.array(cards.devices), (AXIS,))

    @property
    def memory(self) -> int:
        return self._target.memory

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        whole = NamedSharding(self.mesh, PartitionSpec())
        if "out_shardings" in options:
            options["out_shardings"] = whole
        jitted, results = jax.jit(function, **options), {}

        def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
            kind = jax.typeof(leaf)
            return jax.ShapeDtypeStruct(
                kind.shape, kind.dtype, sharding=whole, weak_type=kind.weak_type
            )

        def call(*args: Any) -> Any:
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
                return jitted(*args)
            leaves, structure = jax.tree.flatten(shapes := jax.tree.map(abstract, args))
            if (key := (structure, *leaves)) not in results:
                results[key] = self._build(function.__name__, jitted.trace(*shapes))
            return jax.tree.map(lambda one: jnp.zeros(one.shape, one.dtype), results[key])

        return call

    def _build(self, name: str, traced: jax.stages.Traced) -> Any:
        """Adds a program to the list, and returns the shapes of its results."""
        is_gpu = self._target.platform == "gpu"
        lowered = traced.lower(lowering_platforms=("cuda" if is_gpu else "tpu",))
        # Drawing the initial weights is no part of a round, and can take as long to compile.
        is_compiled = self._target.compiles and name != "_initialize"
        # XLA says that it uses no Triton for deterministic programs, but does when it has no card.
        options = {"xla_gpu_enable_triton_gemm": False} if self.deterministic else {}
        self._programs.append(
            Built(name, lowered, lowered.compile(options) if is_compiled else None)
        )
        return lowered.out_info
