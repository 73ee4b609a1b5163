"""A Transformer with the weights of a Hugging Face checkpoint. None of its code is run."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fedjax_sim.core import keys
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hub import checkpoint_json
from fedjax_sim.core.task import Checkpoint, Params
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.families import architecture_of
from fedjax_sim.models.transformer.network import Transformer
from fedjax_sim.models.transformer.tensors import (
    checkpoint_tensors,
    in_other_layout,
    tensor_name,
    usual_spelling,
)

Shapes = Mapping[str, tuple[int, ...]]


class PretrainedTransformer(Transformer):
    """A Transformer whose arrays are given. `draw_head(key)` gives the head's, which train."""

    pretrained = True
    training_defaults: Mapping[str, Any] = MappingProxyType(
        {"client_optimizer": "adam", "client_lr": 5e-5}
    )
    draw_head: Callable[[jax.Array], Params]
    checkpoint: Checkpoint


class Pretrained:
    """The builder, (spec, rngs) -> model, of the checkpoint in a folder or on the Hub.

    A classifier is the checkpoint's own if that has one of the right size, and else new.
    """

    def __init__(self, name: str) -> None:
        if (config := checkpoint_json(name, "config.json")) is None:
            raise UsageError(
                f"{name} has no config.json, so it is no checkpoint of transformers. For a PEFT "
                "adapter, give its base as the model and the adapter as init_from."
            )
        self.name, self.architecture = name, architecture_of(config, name)

    def __call__(self, spec: ModelSpec, rngs: nnx.Rngs) -> PretrainedTransformer:
        architecture, names = self.architecture, self.architecture.names
        model = nnx.eval_shape(lambda: PretrainedTransformer(architecture, spec, nnx.Rngs(0)))
        arrays = {
            "/".join(map(str, path)): node
            for path, node in nnx.iter_graph(model)
            if isinstance(node, nnx.Param)
        }
        shapes = {name: one.get_value().shape for name, one in arrays.items()}
        given = self._read(shapes)
        # BERT's pooler belongs to the base, and so trains only where the checkpoint lacks it.
        outside = [name for name in shapes if not tensor_name(name).startswith(names.prefix)]
        kept = {k: given[k].astype(np.float32) for k in outside if k in given}
        new = {name: shape for name, shape in shapes.items() if name not in given}
        kept = {} if model.predicts_tokens else kept
        model.draw_head = partial(_draw_head, kept, new, architecture.init_std)
        folder = Path(self.name).expanduser()
        origin = str(folder.absolute()) if folder.is_dir() else self.name
        model.checkpoint = Checkpoint(origin, architecture, frozenset(kept | new))
        for name, values in (given | model.draw_head(rngs.params())).items():
            arrays[name].set_value(values)
        return model

    def _read(self, shapes: Shapes) -> dict[str, np.ndarray]:
        """The checkpoint's values for arrays of these shapes, but for new layers of the head."""
        architecture, names = self.architecture, self.architecture.names
        stored = checkpoint_tensors(self.name)
        tensors = {usual_spelling(name, architecture): one for name, one in stored.items()}
        if architecture.tied and (output := tensors.get("lm_head.weight")) is not None:
            tensors.setdefault(f"{names.tokens}.weight", output)  # a file has either of the two

        def find(name: str) -> np.ndarray | None:
            return tensors.get(name, tensors.get(name.removeprefix(names.prefix)))

        new = {one for one in (names.pooler, names.classifier) if find(f"{one}.weight") is None}
        if (weight := find(f"{names.classifier}.weight")) is not None:
            wanted = shapes.get(f"{names.classifier.replace('.', '/')}/kernel", ())[::-1]
            if weight.shape[1:] == wanted[1:] and weight.shape != wanted:
                new.add(names.classifier)  # it was made for another number of classes
        found = {}
        for array, shape in shapes.items():
            name = tensor_name(array)
            if name.rpartition(".")[0] in new:
                continue
            if (tensor := find(name)) is None:
                raise UsageError(
                    f"{self.name} lacks the tensor {name}, which its config.json calls for, as "
                    "floats and with or without the model's prefix. Download it again."
                )
            found[array] = in_other_layout(array, tensor, architecture)
            if found[array].shape != shape:
                needed = in_other_layout(array, np.broadcast_to(0, shape), architecture).shape
                raise UsageError(
                    f"The tensor {name} of {self.name} has the shape {tensor.shape}, where its "
                    f"config.json calls for {needed}."
                )
        return found


def _draw_head(kept: Mapping[str, np.ndarray], new: Shapes, std: float, key: jax.Array) -> Params:
    """The checkpoint's own layers of the head, and new ones as transformers draws them."""
    drawn = {
        name: std * jax.random.normal(keys.derive(key, name), shape, jnp.float32)
        if name.endswith("/kernel")
        else jnp.zeros(shape, jnp.float32)
        for name, shape in new.items()
    }
    return drawn | {name: jnp.asarray(values) for name, values in kept.items()}
