"""A run's adapter/ folder, and an adapter of PEFT as `init_from`."""

import logging
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import hub_name, import_extra
from fedjax_sim.core.task import Model, Task
from fedjax_sim.models.transformer.peft_files import (
    CONFIG,
    WEIGHTS,
    Adapter,
    adapter_of,
    read_adapter,
)
from fedjax_sim.models.transformer.pretrained import Pretrained
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder

_LORA = ("lora_rank", "lora_alpha", "lora_targets")


def has_adapter(task: Task) -> bool:
    """Whether PEFT can describe the task's models."""
    return bool(task.checkpoint and task.lora)


def write_adapter(folder: Path, task: Task, model: Model) -> None:
    """Writes the two files from which PEFT makes this model."""
    if not has_adapter(task):
        raise UsageError("Only a model hf:NAME that is trained with lora_rank has an adapter.")
    config, tensors = adapter_of(task, model)
    content = import_extra("safetensors.numpy").save(tensors, {"format": "pt"})
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(folder / WEIGHTS) as draft:
            draft.write_bytes(content)
        files.write_json(folder / CONFIG, config)


def remove_adapter(folder: Path) -> None:
    """Removes what `write_adapter` wrote, and leaves any other file."""
    with files.writing(folder):
        for name in (CONFIG, WEIGHTS):
            (folder / name).unlink(missing_ok=True)


def adapter_at(source: Any) -> Adapter | None:
    """The adapter that the setting `init_from` names, as "hf:NAME", its folder or a file in it."""
    if name := hub_name(source):
        return read_adapter(name)
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    folder = path.parent if path.name in (CONFIG, WEIGHTS) and path.exists() else path
    is_adapter = any(os.path.exists(folder / name) for name in (CONFIG, WEIGHTS))
    return read_adapter(str(folder)) if is_adapter else None


def lora_settings(source: Any, model: Any, out: Any) -> dict[str, Any]:
    """The defaults that an adapter as `init_from` gives to the settings of LoRA.

    Args:
        source, model: The settings `init_from` and `model`.
        out: The run's folder, which remembers them once the adapter has been deleted.
    """
    if isinstance(model, Task) or not isinstance(source, str | os.PathLike):
        return {}
    if (adapter := adapter_at(source)) is None:
        run = Path(out or "").expanduser()
        has_copy = out and (run / files.INITIAL_PARAMS).exists()
        if has_copy and hub_name(model) and not Path(source).expanduser().exists():
            return {name: RunFolder(run).settings.get(name) for name in _LORA}
        return {}
    if not (name := hub_name(model)):
        raise _needs_base(adapter)
    targets = ",".join(adapter.targets(Pretrained(name).architecture))
    return dict(zip(_LORA, (adapter.rank, adapter.alpha, targets), strict=True))


def adapter_arrays(adapter: Adapter, task: Task) -> dict[str, np.ndarray]:
    """An adapter's values for the task's arrays, of which some may be frozen."""
    if not has_adapter(task):
        raise _needs_base(adapter)
    return adapter.arrays(task, task.frozen | jax.eval_shape(task.init, jax.random.key(0)).params)


def warn_of_other_base(adapter: Adapter, task: Task) -> None:
    """Shapes cannot tell two checkpoints of one size apart, and a folder may have any name."""
    assert task.checkpoint
    own = task.checkpoint.name
    if adapter.base and Path(adapter.base).name != Path(own).name.partition("@")[0]:
        logging.getLogger(__name__).warning(
            f"The adapter {adapter.name} was trained on {adapter.base}, and the model is {own}."
        )


def _needs_base(adapter: Adapter) -> UsageError:
    return UsageError(
        f"init_from: {adapter.name} is an adapter of PEFT. It needs its base as the model, which "
        f"is hf:{adapter.base or 'NAME'}, with lora_rank={adapter.rank}."
    )
