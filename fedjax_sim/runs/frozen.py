"""A run's frozen weights: their fingerprint, and those that `init_from` gives."""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from fedjax_sim.core.task import Model, Task
from fedjax_sim.records import files
from fedjax_sim.runs.adapter import adapter_arrays, adapter_at
from fedjax_sim.runs.model_files import fingerprint, model_of, read_arrays

_FINGERPRINTS: WeakKeyDictionary[Task, str] = WeakKeyDictionary()  # a sweep's trials share one


def frozen_fingerprint(task: Task) -> str | None:
    """A hash of the frozen weights as they are stored, or None if there are none."""
    if task.frozen and task not in _FINGERPRINTS:
        _FINGERPRINTS[task] = fingerprint(Model(task.frozen, {}))
    return _FINGERPRINTS.get(task)


def frozen_weights_in(source: Any, task: Task, out: Any = None) -> Model | None:
    """The values that `init_from` has for a task's frozen weights, as a Model's buffers, if any.

    Args:
        source: The setting `init_from`. A wrong one is refused where the initial model is read.
        task: Names the frozen weights.
        out: The run's folder. Its copy serves once the source has been deleted.
    """
    found: dict[str, Any] = {}
    if isinstance(source, Model):
        found = {k: v for k, v in (source.params | source.buffers).items() if k in task.frozen}
    elif adapter := adapter_at(source):
        found = {k: v for k, v in adapter_arrays(adapter, task).items() if k in task.frozen}
    elif task.frozen and isinstance(source, str | os.PathLike):
        for path in _archives(Path(source).expanduser(), out):
            found |= model_of(read_arrays(path, task.frozen), path, task, whole=False).buffers
    return Model({}, found) if found else None


def _archives(source: Path, out: Any) -> list[Path]:
    """The files of a source, the latest last. A run's own base is in the model it started from."""
    paths = [source]
    if source.is_dir():
        latest = sorted(source.glob(f"{files.CHECKPOINTS}/[0-9]*/{files.PARAMS}"))[-1:]
        paths = [source / files.INITIAL_PARAMS, *(latest or [source / files.PARAMS])]
    elif not source.exists() and out is not None:
        paths = [Path(out).expanduser() / files.INITIAL_PARAMS]
    return [path for path in paths if path.is_file() and path.suffix == ".npz"]
