"""The global settings of JAX that this package changes. No other module of the engine does."""

import os
import warnings
from functools import cache

import jax
from jax.extend.backend import backends

from fedjax_sim.core import resources
from fedjax_sim.data.cache import COMPILED
from fedjax_sim.data.disk import cache_folder
from fedjax_sim.engine.backend import compile_cache


def configure_jax() -> None:
    """Sets JAX up for what is about to be compiled. Calling it again changes nothing."""
    enable_compile_cache()
    if "cpu" not in backends():  # as under JAX_PLATFORMS=cuda; costs and callbacks need it
        from fedjax_sim.engine.backend.cpu.client import add_cpu_client

        add_cpu_client()
    if resources.cores() < (os.cpu_count() or 1):  # XLA's thread pools know of no quota
        os.environ.setdefault("PJRT_NPROC", str(resources.cores()))
    if jax.process_count() > 1:
        # A program records the Python stack that traced it, which may differ from process to
        # process. On a CPU, JAX 0.12 then takes it for another program, and both wait for ever.
        jax.config.update("jax_traceback_in_locations_limit", 0)


@cache
def enable_compile_cache() -> None:
    """Keeps compiled programs in a folder that only the user can write to.

    It does nothing if the user has set up JAX's persistent cache, or turned it off.
    """
    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] or not chosen["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / COMPILED
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        warnings.warn(f"Compiled programs are not kept: {error}.", stacklevel=2)
        return
    if status.st_uid != os.getuid() or status.st_mode & 0o022:  # what is in it gets executed
        warnings.warn(
            f"Compiled programs are not kept: others can write to {folder}.", stacklevel=2
        )
        return
    compile_cache.serve(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
