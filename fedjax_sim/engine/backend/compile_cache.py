"""JAX's persistent compilation cache, in a folder that only its user can write to."""

import os
import warnings
from functools import cache

import jax

from fedjax_sim.data.disk import cache_folder

_MOST_BYTES = 2**31  # beyond which JAX drops the programs that were used longest ago


@cache
def enable() -> None:
    """Turns the cache on, unless the user has set up JAX's cache or turned it off."""
    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] or not chosen["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"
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
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
