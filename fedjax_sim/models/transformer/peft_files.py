"""Writes and reads the LoRA adapters of a pretrained Transformer in PEFT's format."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_file, checkpoint_json
from fedjax_sim.core.task import LORA_A, LORA_B, Model, Task
from fedjax_sim.models.transformer.architecture import Architecture
from fedjax_sim.models.transformer.tensors import (
    in_other_layout,
    latest_spelling,
    read_safetensors,
    tensor_name,
    usual_spelling,
)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_ROOT = "base_model.model."
_FACTORS = {LORA_A: "lora_A.weight", LORA_B: "lora_B.weight"}
# With any of these an adapted layer is not x W + s (x A) B, or its s or rank is its own.
_VARIANTS = (
    *("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "use_qalora", "use_bdlora"),
    *("layer_replication", "trainable_token_indices", "target_parameters"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base


class Adapter(NamedTuple):
    """What an adapter's two files hold. `base` is the checkpoint that it was trained on."""

    name: str
    base: str | None
    rank: int
    alpha: float
    tensors: Mapping[str, np.ndarray]

    def targets(self, architecture: Architecture) -> list[str]:
        """The endings of the adapted layers' names. The config's may be a regular expression."""
        tensors, ending = self._renamed(architecture), f".{_FACTORS[LORA_A]}"
        adapted = [name.removesuffix(ending) for name in tensors if name.endswith(ending)]
        layers = architecture.dense_layers()
        if not adapted:
            raise UsageError(f"The adapter {self.name} has no lora_A of a dense layer.")
        if strange := sorted(set(adapted) - set(layers)):
            raise self._misfit(f"it adapts {strange[0]}, and this model has no such dense layer")
        return _endings(adapted, layers)

    def arrays(self, task: Task, shapes: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Its values for a task's arrays, which have these shapes. B is put on the task's scale."""
        assert task.checkpoint and task.lora
        architecture, found = task.checkpoint.architecture, {}
        own = {_peft_name(array): array for array in shapes}
        for name, tensor in self._renamed(architecture).items():
            if (array := own.get(name)) is None:
                raise self._misfit(f"it has the tensor {name}, for which this model has no place")
            values = _in_other_layout(array, tensor, architecture)
            if values.shape != shapes[array].shape:
                needed = _in_other_layout(array, np.empty(shapes[array].shape), architecture).shape
                raise self._misfit(f"its {name} has the shape {tensor.shape}, and not {needed}")
            if not np.isfinite(values := values.astype(np.float32)).all():
                raise UsageError(f"The tensor {name} of {self.name} must hold finite numbers.")
            scale = self.alpha / self.rank / task.lora.scale if array.endswith(LORA_B) else 1
            found[array] = scale * values
        for layer in task.lora.kernels:
            if len(lacking := [k for k in _FACTORS if f"{layer}/{k}" not in found]) == 1:
                name = _peft_name(f"{layer}/{lacking[0]}")
                raise UsageError(f"The adapter {self.name} lacks the tensor {name}.")
        return found

    def _renamed(self, architecture: Architecture) -> dict[str, np.ndarray]:
        names, renamed = architecture.names, {}
        heads = tuple(f"{one}." for one in (names.pooler, names.classifier, names.next_token))
        for name, tensor in self.tensors.items():
            name = usual_spelling(name.removeprefix(_ROOT), architecture)
            # The adapter of a model without a head has no prefix.
            prefix = "" if name.startswith((names.prefix, *heads)) else names.prefix
            renamed[prefix + name.replace(".base_layer.", ".")] = tensor
        return renamed

    def _misfit(self, how: str) -> UsageError:
        return UsageError(
            f"The adapter {self.name} does not fit: {how}. Check the model, the task, lora_rank "
            f"and lora_targets. Its base was {self.base or 'not recorded'}."
        )


def read_adapter(name: str) -> Adapter:
    """The adapter in a folder or on the Hub."""
    if (config := checkpoint_json(name, CONFIG)) is None:
        raise UsageError(f"{name} has no {CONFIG}, so it is no adapter of PEFT.")
    unsupported = [key for key in _VARIANTS if config.get(key)]
    unsupported += ["init_lora_weights"] * (config.get("init_lora_weights") not in _STARTS)
    unsupported += ["peft_type"] * (config.get("peft_type") != "LORA")
    if unsupported:
        raise UsageError(
            f"The adapter {name} has {unsupported[-1]}={config.get(unsupported[-1])!r}, and only "
            "plain LoRA is supported. Merge it into its base with PEFT, and give that as the model."
        )
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if not (type(rank) is int and rank > 0 and type(alpha) in (int, float) and 0 < alpha < 1e30):
        raise UsageError(
            f"In the {CONFIG} of {name}, r must be a positive whole number and lora_alpha a "
            f"positive number. They are {rank!r} and {alpha!r}."
        )
    if (path := checkpoint_file(name, WEIGHTS)) is None:
        raise UsageError(
            f"{name} has no {WEIGHTS}. Pickled weights, such as adapter_model.bin, are never "
            "loaded, since that can run code."
        )
    alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
    base = config.get("base_model_name_or_path")
    return Adapter(name, base and str(base), rank, float(alpha), read_safetensors(path))


def adapter_of(task: Task, model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors with which PEFT makes `model` of the task's checkpoint.

    Beside the adapters they have every array that may differ from the checkpoint's: the head, and
    weights of the base that were trained or replaced. PEFT loads those over the base's own.
    """
    assert task.checkpoint and task.lora
    architecture, lora = task.checkpoint.architecture, task.lora
    names, layers = architecture.names, architecture.dense_layers()
    whole = task.frozen | model.params | model.buffers
    changed = {*task.checkpoint.changed, *model.params, *model.buffers}
    heads = {}  # which PEFT replaces whole
    for layer in filter(None, (names.pooler, names.classifier)):
        own = {f"{layer.replace('.', '/')}/{one}" for one in ("kernel", "bias")} & whole.keys()
        if own & changed:
            heads[layer] = layer if layer.startswith(names.prefix) else layer.partition(".")[0]
            changed |= own
    arrays, adapted = {name: np.asarray(whole[name], np.float32) for name in changed}, []
    for path, matrix in lora.kernels.items():
        if (layer := path.replace("/", ".")) in layers and layer not in heads:
            adapted.append(layer)
        else:  # PEFT has no such adapter, so the matrix takes it in
            a, b = (arrays.pop(f"{path}/{factor}") for factor in _FACTORS)
            arrays[matrix] = np.asarray(whole[matrix], np.float32) + lora.scale * a @ b
    if not adapted:  # PEFT insists on one, and a B of zero changes nothing
        adapted, path = layers[:1], layers[0].replace(".", "/")
        inputs, outputs = whole[f"{path}/kernel"].shape
        arrays[f"{path}/{LORA_A}"] = np.zeros((inputs, lora.rank), np.float32)
        arrays[f"{path}/{LORA_B}"] = np.zeros((lora.rank, outputs), np.float32)
    tensors = {}
    for array, values in arrays.items():
        layer, _, kind = (name := _peft_name(array)).rpartition(".")
        name = f"{layer}.base_layer.{kind}" if layer in adapted else name
        values = np.ascontiguousarray(_in_other_layout(array, values, architecture))
        tensors[_ROOT + latest_spelling(name, architecture)] = values
    spelled = ([latest_spelling(one, architecture) for one in some] for some in (adapted, layers))
    config = {
        "peft_type": "LORA",
        **_origin(task.checkpoint.name),
        "task_type": None if names.patches else "SEQ_CLS" if heads else "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "target_modules": _endings(*spelled),
        "modules_to_save": sorted(set(heads.values())) or None,
        "fan_in_fan_out": architecture.family == "gpt2",
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    return config, tensors


def _origin(checkpoint: str) -> dict[str, str | None]:
    if Path(checkpoint).is_absolute():
        return {"base_model_name_or_path": checkpoint, "revision": None}
    repository, _, revision = checkpoint.partition("@")
    return {"base_model_name_or_path": repository, "revision": revision or None}


def _peft_name(array: str) -> str:
    layer, _, last = tensor_name(array).rpartition(".")
    return f"{layer}.{_FACTORS.get(last, last)}"


def _in_other_layout(array: str, values: np.ndarray, architecture: Architecture) -> np.ndarray:
    """PEFT's A is (rank, in) and its B (out, rank), even in GPT-2."""
    is_factor = array.endswith(tuple(_FACTORS))
    return values.T if is_factor else in_other_layout(array, values, architecture)


def _endings(chosen: Collection[str], layers: Collection[str]) -> list[str]:
    """The shortest endings of the chosen layers' names that match no other layer.

    >>> _endings(["0.attn.out", "1.attn.out", "1.up"], ["0.mlp.out", "0.up"])
    ['1.up', 'attn.out']
    """

    def all_of(layer: str) -> list[str]:
        parts = layer.split(".")
        return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    taken = {ending for layer in {*layers} - {*chosen} for ending in all_of(layer)}
    return sorted({next((e for e in all_of(one) if e not in taken), one) for one in chosen})
