"""The CPU as a device, in a process that was told to use only an accelerator."""

from jax.extend.backend import backends
from jaxlib.xla_client import make_cpu_client


def add_cpu_client() -> None:
    """Gives JAX a CPU back end, which stays out of `jax.devices()`.

    Adding "cpu" to JAX_PLATFORMS would come too late wherever a user's code has computed already.
    """
    backends()["cpu"] = make_cpu_client()
