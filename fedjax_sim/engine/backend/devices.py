"""The devices that a simulation runs on, and how its functions are compiled for them."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace, take_current_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from fedjax_sim.core import resources
from fedjax_sim.engine.backend.jax_settings import configure_jax
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.precision import AS_PYTORCH, in_precision, resolve_precision

AXIS = "clients"  # the mesh's one axis
_ASSUMED_MEMORY = 6 * 2**30  # what JAX takes of a small card
_SAVED_SHARE = 0.25  # of the host's memory, which holds the state three times for a checkpoint


class Devices:
    """A mesh with one axis, over which clients are divided. It may span several processes.

    Every process keeps a whole copy of each array on its own devices, so only the functions from
    `compile_across` know of the others.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None,
        *,
        debug: bool = False,
        precision: str | None = None,
        deterministic: bool = True,
    ) -> None:
        configure_jax()
        self.asked_precision, self.precision = precision, resolve_precision(precision)
        self.deterministic = deterministic
        chosen = list(jax.devices() if devices is None else devices)
        self._own = [device for device in chosen if device.process_index == jax.process_index()]
        if debug:
            chosen = self._own = self._own[:1]
        self.debug = debug
        self.mesh = Mesh(np.array(chosen), (AXIS,))
        self.count = len(chosen)
        self.backend = backend_for(chosen[0].platform)
        alone = self.count == 1 and not debug
        self.streams = self.backend.count_streams() if alone else 1  # calls that run at one time
        self.spans_processes = len(self._own) < self.count
        self.compile_seconds = 0.0
        self.whole: Any = NamedSharding(Mesh(np.array(self._own), (AXIS,)), PartitionSpec())
        if len(self._own) == 1:
            self.whole = make_single_device_sharding(self._own[0])

    @property
    def memory(self) -> int:
        """The total bytes of one device. Never the free bytes, which differ from run to run."""
        if self.backend.uses_host_memory:
            return resources.memory() // len(self._own)
        statistics = self._own[0].memory_stats() or {}  # not every allocator keeps them
        return statistics.get("bytes_limit") or _ASSUMED_MEMORY

    @property
    def state_bytes(self) -> float:
        """The most bytes of the population's client state that stay on a device."""
        return min(self.backend.state_share * self.memory, _SAVED_SHARE * resources.memory())

    def accelerate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with the platform's kernel rewrites. In debugging mode, as it is written."""
        return function if self.debug else self.backend.accelerate(function)

    def launch_aside(self, compiled: Callable[..., Any], *args: Any) -> Any:
        """Dispatches a call for which other calls need not wait, if there are streams."""
        return self.backend.launch(self.streams if self.streams > 1 else 0, compiled, *args)

    def compile(
        self,
        function: Callable[..., Any],
        *,
        tiny: bool = False,
        brief: bool = False,
        nestable: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`jax.jit` that keeps count of its compile time. In debugging mode, no jit at all.

        Args:
            function: What to compile.
            tiny: Its loops have steps that are too small for threads or libraries.
            brief: It runs so seldom or so briefly that its compile time matters more.
            nestable: Users may call it inside their own `jit` or `scan`. JAX allows compiler
                options only on the outermost function, so there it gets none.
            options: More arguments of `jax.jit`.
        """
        traces, prepared = 0, self._prepared(function)

        def traced(*args: Any) -> Any:
            nonlocal traces
            traces += 1
            return prepared(*args)

        if self.debug:
            return traced
        traced.__name__ = getattr(function, "__name__", type(function).__name__)
        outermost = self.jit(
            traced, compiler_options=self._compiler_options(tiny, brief), **options
        )
        nested = self.jit(traced, **options) if nestable else outermost

        def call(*args: Any) -> Any:
            before, started = traces, time.perf_counter()
            jitted = nested if nestable and _is_tracing() else outermost
            result = jitted(*args)  # returns once dispatched, so running time is not in it
            if traces > before:
                _return_freed_memory()
                self.compile_seconds += time.perf_counter() - started
            return result

        return call

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """The call of `jax.jit` in `compile`, which a subclass can direct at absent hardware."""
        return jax.jit(function, **options)

    def compile_across(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`compile` for a function that uses the mesh. Every process must call its result alike."""
        if not self.spans_processes:
            return self.compile(function, **options)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        compiled = self.compile(function, out_shardings=everywhere, **options)

        def call(*args: Any) -> Any:
            results = compiled(*_relabelled(jax.device_put(args, self.whole), everywhere))
            return _relabelled(results, self.whole)

        return call

    def _prepared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` in the precision that is set, and in the form that suits the platform."""
        precision = self.precision
        if precision == AS_PYTORCH and (self.debug or not self.backend.has_reduced_precision):
            precision = "float32"  # which needs no edit of a trace
        precise = in_precision(function, precision)
        return precise if self.debug else self.backend.prepare_program(precise)

    def _compiler_options(self, tiny: bool, brief: bool) -> dict[str, Any]:
        """The platform's options, less those in XLA_FLAGS, which they would override."""
        options = self.backend.compiler_options(tiny=tiny)
        if brief:
            options |= self.backend.brief_options
        if self.deterministic:
            options |= self.backend.deterministic_options
        users = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
        return {name: value for name, value in options.items() if name not in users}


def _return_freed_memory() -> None:
    """glibc keeps what the compiler's threads have freed, which can be hundreds of megabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_tracing() -> bool:
    """Whether the caller is under a JAX transformation."""
    with take_current_trace() as current:
        return find_top_trace(()) is not current


def _relabelled(tree: Any, sharding: Any) -> Any:
    """Arrays that are whole on each device, as arrays of another such sharding, with no copy."""

    def relabel(array: jax.Array) -> jax.Array:
        copies = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)

    return jax.tree.map(relabel, tree)
