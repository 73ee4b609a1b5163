"""Reads safetensors files, and maps a model's arrays to the names and layouts of PyTorch's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_file, checkpoint_json, import_extra
from fedjax_sim.models.transformer.architecture import Architecture

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_HEADER_LENGTH = 8  # bytes
_IN_FIRST_BERTS = {
    ".LayerNorm.gamma.": ".LayerNorm.weight.",
    ".LayerNorm.beta.": ".LayerNorm.bias.",
}
# ViT's layers as its checkpoints name them, and as transformers 5 renames them on loading.
_IN_VIT = {
    ".encoder.layer.": ".layers.",
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.o_proj.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
}


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The floating-point tensors of a file, as views of it that are read when they are used."""
    safetensors = import_extra("safetensors")
    try:
        # The library checks the header against the file. Its own arrays would be copies.
        with safetensors.safe_open(path, "numpy"):
            content = np.asarray(np.memmap(path, mode="r"))
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"Cannot read {path} as a safetensors file: {error}. It may be cut short, or a Git LFS "
            "pointer. Download it again."
        ) from error
    start = _HEADER_LENGTH + int.from_bytes(content[:_HEADER_LENGTH].tobytes(), "little")
    header, data = json.loads(content[_HEADER_LENGTH:start].tobytes()), content[start:]
    header.pop("__metadata__", None)
    return {
        name: data[slice(*one["data_offsets"])].view(_FLOATS[one["dtype"]]).reshape(one["shape"])
        for name, one in header.items()
        if one["dtype"] in _FLOATS
    }


def checkpoint_tensors(name: str) -> dict[str, np.ndarray]:
    """The tensors of a checkpoint's one file, or of all its shards."""
    if single := checkpoint_file(name, "model.safetensors"):
        return read_safetensors(single)
    index = checkpoint_json(name, "model.safetensors.index.json")
    if index is None:
        raise UsageError(
            f"{name} has no model.safetensors. Pickled weights, such as pytorch_model.bin, are "
            "never loaded, since that can run code. If you trust them, convert them with "
            "from_pretrained and save_pretrained of transformers."
        )
    if not isinstance(shards := index.get("weight_map"), dict):
        raise UsageError(f"The model.safetensors.index.json of {name} has no weight_map.")
    tensors: dict[str, np.ndarray] = {}
    for shard in sorted(set(map(str, shards.values()))):
        if Path(shard).name != shard or not (path := checkpoint_file(name, shard)):
            raise UsageError(f"{name} lacks the file {shard}, which its index names.")
        tensors |= read_safetensors(path)
    return tensors


def usual_spelling(tensor: str, architecture: Architecture) -> str:
    """A tensor's name with the layers' paths as this package has them."""
    in_vit = {latest: usual for usual, latest in _IN_VIT.items()}
    return _replaced(tensor, in_vit if architecture.family == "vit" else _IN_FIRST_BERTS)


def latest_spelling(path: str, architecture: Architecture) -> str:
    """The name of a tensor or a layer in a model that transformers has loaded."""
    return _replaced(path, _IN_VIT) if architecture.family == "vit" else path


def _replaced(path: str, parts: Mapping[str, str]) -> str:
    path = f".{path}."
    for old, new in parts.items():
        path = path.replace(old, new)
    return path[1:-1]


def tensor_name(array: str) -> str:
    """The name in PyTorch of a model's array.

    >>> tensor_name("model/layers/0/mlp/up_proj/kernel"), tensor_name("classifier/bias")
    ('model.layers.0.mlp.up_proj.weight', 'classifier.bias')
    """
    return re.sub(r"/(kernel|scale|embedding)$", "/weight", array).replace("/", ".")


def in_other_layout(array: str, values: Any, architecture: Architecture) -> Any:
    """Turns an array from Flax's layout to PyTorch's, or back.

    A dense layer's matrix is (in, out) in Flax and in GPT-2's blocks, and elsewhere (out, in).
    """
    as_in_flax = architecture.family == "gpt2" and array.startswith("transformer/")
    return values.T if array.endswith("/kernel") and not as_in_flax else values
