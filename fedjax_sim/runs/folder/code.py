"""Notices that a user's own code has changed, by hashes of what JAX traces it to.

A trace holds the closures, constants and helpers that matter, and no comments or names of
variables. It also depends on the libraries and the processor, so hashes are compared only where
those are the same. An upgrade, or a move to another machine, therefore never stops a resume.
Code that runs on the host has no trace, and is hashed by its bytecode.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fedjax_sim
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import hub_name
from fedjax_sim.core.selection import Selector
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records.files import CODE
from fedjax_sim.records.reader import read_json
from fedjax_sim.runs.folder.bytecode import bytecode_digest
from fedjax_sim.runs.folder.description import versions
from fedjax_sim.runs.settings.recording import holds_object

_FUNCTIONS = (
    "model",
    "loss",
    "metrics",
    "algorithm",
    "client_optimizer",
    "server_optimizer",
    "augment",
    "sampler",
    "client_lr",
    "server_lr",
    "hparams",
)


def describe_code(settings: Mapping[str, Any], simulation: Simulation) -> dict[str, Any] | None:
    """The content of code.json, or None for a run that has no code of the user's."""
    given = [
        settings[name] for name in _FUNCTIONS if name != "model" or not hub_name(settings[name])
    ]
    if not any(holds_object(value) or ":" in str(value) for value in given):
        return None
    device = simulation.engine.devices.mesh.devices.flat[0].device_kind
    processor = np.show_config(mode="dicts").get("SIMD Extensions")
    options = (jax.enable_x64.value, jax.default_matmul_precision.value)
    environment = json.dumps([versions(), _own_source(), device, processor, options])
    return {
        "environment": hashlib.sha256(environment.encode()).hexdigest()[:16],
        "digests": simulation.engine.digests | _host_digests(simulation),
    }


def check_code(folder: Path, now: Mapping[str, Any] | None, advice: str) -> None:
    """Refuses code that traces to something else than the folder's run did."""
    if now is None or not (folder / CODE).exists():
        return
    before = read_json(folder / CODE)
    if before.get("environment") != now["environment"]:
        return
    # The algorithm's hooks contain the model and the loss, and come last.
    for part, digest in now["digests"].items():
        if before.get("digests", {}).get(part, digest) != digest:
            raise UsageError(
                f"{folder} holds a run with other code: {part} has changed. {advice} If the change "
                f"cannot affect the results, delete its {CODE}."
            )


def without_state(code: Mapping[str, Any], simulation: Simulation) -> dict[str, Any]:
    """`code` without the hashes that have changed while the run went on: those are of its state."""
    now = _host_digests(simulation)
    kept = {part: one for part, one in code["digests"].items() if now.get(part, one) == one}
    return {**code, "digests": kept}


def _host_digests(simulation: Simulation) -> dict[str, str]:
    algorithm, training = simulation.algorithm, simulation.training
    rates = {"client_lr": training.client_lr, "server_lr": training.server_lr, **algorithm.hparams}
    sampler = simulation.sampler or algorithm.sampler
    hooks = vars(sampler) if isinstance(sampler, Selector) else {}
    functions = {
        "the sampler": sampler,
        **{f"the sampler's {name}": hook for name, hook in hooks.items()},
        "the algorithm's revise_plan": algorithm.revise_plan,
        **{f"the schedule of {name}": rate for name, rate in rates.items()},
        **{f"the metric {k!r}, on the host,": v.value for k, v in simulation.task.metrics.items()},
    }
    return {
        name: bytecode_digest(function, contents=contents)
        for part, function in functions.items()
        if callable(function)
        for name, contents in ((part, False), (f"the data that {part} reads", True))
    }


@cache
def _own_source() -> str:
    """Stands for this package's version, which is the same for all commits between two releases."""
    digest = hashlib.sha256()
    for path in sorted(Path(fedjax_sim.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
