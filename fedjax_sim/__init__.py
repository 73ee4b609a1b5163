"""A federated-learning simulator in JAX.

The public interface is the names below, and those that the docs give with their modules. These load
on first use, so that importing the package does not start JAX.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "core.errors": "DivergedError UsageError",
    "core.task": "Examples Forward Metric Model Task",
    "core.batch": "Batch Gradient",
    "core.training": "Batches Training",
    "core.plan": "Plan",
    "core.algorithm": "Algorithm Aside Client Context Pass Upload Uploads",
    "data.federated": "FederatedData",
    "data.loading": "load_data rearrange",
    "data.finetuning": "set_aside",
    "models.adapters": "Function",
    "models.spec": "ModelSpec",
    "algos.compose.part": "Local Part",
    "algos.compose.averaging": "compose",
    "algos.diagnostics": "conflicts divergence",
    "algos.centralized": "centralized",
    "algos.ditto": "ditto",
    "algos.fcfl": "fcfl",
    "algos.fedadagrad": "fedadagrad",
    "algos.fedadam": "fedadam",
    "algos.fedalign": "fedalign",
    "algos.fedavg": "fedavg",
    "algos.fedavgm": "fedavgm",
    "algos.fedgh": "fedgh",
    "algos.fedinit": "fedinit",
    "algos.fednova": "fednova",
    "algos.fedntd": "fedntd",
    "algos.fedper": "fedper",
    "algos.fedprox": "fedprox",
    "algos.fedsam": "fedsam",
    "algos.fedsgd": "fedsgd",
    "algos.fedyogi": "fedyogi",
    "algos.local": "local",
    "algos.minibatch_sgd": "minibatch_sgd",
    "algos.mocha": "mocha",
    "algos.moon": "moon",
    "algos.qfedavg": "qfedavg",
    "algos.reptile": "reptile",
    "algos.scaffold": "scaffold",
    "algos.tramark": "tramark",
    "algos.stages.privacy": "privacy",
    "algos.stages.compression": "compression",
    "algos.stages.robust": "robust",
    "algos.stages.faults": "faults",
    "accounting.privacy": "calibrate_noise",
    "engine.plan.fleet": "Fleet",
    "engine.simulation": "Simulation",
    "engine.state.state": "Metrics State",
    "runs.check": "check_algorithm",
    "runs.load": "LoadedRun load_run",
    "runs.sweep.sweep": "sweep",
    "records.sweeps": "read_sweep",
    "report.report": "Report",
    "runs.tasks": "make_task",
    "runs.train": "train",
}
_HOMES = {name: home for home, names in _PUBLIC.items() for name in names.split()}
_MODULES = {
    "trees": "core.trees",
    "descent": "algos.compose.descent",
    "diagnostics": "runs.diagnostics",
}

__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
