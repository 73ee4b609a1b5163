"""The settings that make several processes one run, and joining them. Importing needs no JAX."""

from dataclasses import dataclass
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, setting

_HEARTBEAT_SECONDS = 30  # of silence, after which the other processes give a process up


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """Where a run executes. These change its results by rounding only."""

    distributed: bool = setting(
        False, "Join the other processes of a Slurm job or a TPU pod, which JAX detects."
    )
    coordinator: str | None = setting(None, "Join without detection: HOST:PORT of process 0.")
    num_processes: int | None = setting(None, "With coordinator, the number of processes.")
    process_id: int | None = setting(None, "With coordinator, this one's number, from 0.")

    def __post_init__(self) -> None:
        given = [one is not None for one in (self.coordinator, self.num_processes, self.process_id)]
        if any(given) and not all(given):
            raise UsageError("Give coordinator, num_processes and process_id together.")
        if self.coordinator is None or self.num_processes is None:
            return
        check_count("num_processes", self.num_processes, least=1)
        check_count("process_id", self.process_id, most=self.num_processes - 1)
        host, _, port = self.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"coordinator should read HOST:PORT, and is {self.coordinator!r}.")


def connect(hosts: Hosts) -> None:
    """Joins the other processes, if there are any. It must come before JAX's first computation."""
    import jax

    from fedjax_sim.engine.backend.jax_settings import configure_jax

    if (hosts.distributed or hosts.coordinator) and not jax.distributed.is_initialized():
        _join(hosts)
    configure_jax()


def _join(hosts: Hosts) -> None:
    import jax

    from fedjax_sim.engine.backend.gpu.sharing import claim_gpus

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    named: dict[str, Any] = {}
    if hosts.coordinator:
        named = {
            "coordinator_address": hosts.coordinator,
            "coordinator_bind_address": hosts.coordinator,  # JAX's default is every interface
            "num_processes": hosts.num_processes,
            "process_id": hosts.process_id,
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **named)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot join the other processes: {error}") from None
    claim_gpus()
