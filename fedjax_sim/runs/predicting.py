"""A saved model's predictions on raw rows, without the data that it was trained on."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Model, Task
from fedjax_sim.data.columns import as_numbers
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.data.prepare.scaling import scaling_of
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.columns import decode

_ROWS = 256  # that go through the model at once


class Predictor:
    """Applies a task's model to raw rows. `reference` is coded as its training data was."""

    def __init__(self, task: Task, reference: FederatedData, precision: str | None) -> None:
        self.task, self._fitted = task, reference.preprocessing
        trained = reference.splits["train"].fields["x"]
        self._shape, self._stored_type = trained.shape[1:], trained.dtype

        def outputs(model: Model, x: jax.Array, count: jax.Array) -> jax.Array:
            batch = Examples(decode({"x": x}, None), jax.random.key(0), jnp.arange(len(x)) < count)
            return task.apply(model, batch, train=False).outputs

        self._run = Devices(jax.local_devices()[:1], precision=precision).compile(outputs)

    def predict(self, model: Model, rows: Any) -> np.ndarray:
        outputs, kind, fitted = self._outputs(model, rows), self.task.kind, self._fitted
        if kind == "regression":
            return outputs
        if kind == "multilabel":
            return (outputs >= 0).astype(int)
        classes = (outputs >= 0).astype(int) if kind == "binary" else outputs.argmax(axis=-1)
        names = fitted.label_names or (fitted.vocabulary if kind == "next_token" else None)
        if names is None:
            return classes
        return np.array(names, int if fitted.numbered_labels else str)[classes]

    def probabilities(self, model: Model, rows: Any) -> np.ndarray:
        if self.task.kind == "regression":
            raise UsageError("A regression has no classes. Use predict.")
        logits = self._outputs(model, rows)
        if self.task.kind == "multilabel":
            return np.asarray(jax.nn.sigmoid(logits))
        if self.task.kind == "binary":
            logits = np.stack([np.zeros_like(logits), logits], axis=-1)
        return np.asarray(jax.nn.softmax(logits))

    def _outputs(self, model: Model, rows: Any) -> np.ndarray:
        if not (self._fitted.features or self._fitted.tokenizer):
            first = rows[0] if isinstance(rows, list | tuple) and rows else rows
            if isinstance(first, str | os.PathLike):
                from fedjax_sim.data.readers.inputs import read_inputs  # pyarrow is slow to import

                rows = read_inputs(rows, self._shape, self._fitted)
            self._check_scale(as_numbers(rows, "x"))
        x = self._fitted.apply(rows)
        # A picture may come flat, or without its one channel.
        plain = [tuple(size for size in shape if size > 1) for shape in (x.shape[1:], self._shape)]
        flat = min(map(len, plain)) <= 1 and np.prod(plain[0]) == np.prod(plain[1])
        if not (x.ndim and len(x) and (flat or plain[0] == plain[1])):
            raise UsageError(
                f"The model takes rows of shape {self._shape}, one or more along a first axis, and "
                f"these have the shape {np.shape(rows) or x.shape}."
            )
        if not np.isfinite(x).all():
            row = np.isfinite(x).reshape(len(x), -1).all(axis=1).argmin()
            raise UsageError(f"Row {row} (counted from 0) has a missing or infinite value.")
        x, width = x.reshape(-1, *self._shape), min(_ROWS, len(x))
        model, pieces = jax.device_put(model), []
        for first in range(0, len(x), width):
            padded = x[np.minimum(np.arange(first, first + width), len(x) - 1)]
            pieces.append(np.asarray(self._run(model, padded, len(x) - first)))
        return np.concatenate(pieces)[: len(x)]

    def _check_scale(self, x: np.ndarray) -> None:
        """Refuses pictures that are likely to be on another scale than the training data's."""
        scales_bytes = self._stored_type == np.uint8 and self._fitted.scale not in (None, (1.0,))
        if scales_bytes and (x.dtype.kind in "fb" or (x != x.astype(np.uint8)).any()):
            raise UsageError(
                "The model was trained on bytes, which it scales itself, and these rows are of "
                f"type {x.dtype}. Give whole numbers from 0 to 255, as uint8."
            )
        is_unscaled = self._stored_type.kind == "f" and self._fitted.scale is None
        if is_unscaled and x.dtype == np.uint8 and x.max(initial=0) > 127:
            raise UsageError(
                "These rows are bytes, and the model was trained on floats. Convert the bytes to "
                "floats on the training data's scale."
            )


def stand_in(examples: Mapping[str, Any], fitted: Preprocessing) -> FederatedData:
    """Data of one example, with the shapes and the coding that config.json gives as `examples`."""
    fields = {
        name: np.zeros((1, *shape), examples["dtypes"][name])
        for name, shape in examples["shapes"].items()
    }
    if examples["vocab_size"] and fitted.vocabulary is None:
        # The user's own token ids, whose number follows from the largest.
        fields["x"] = np.full(fields["x"].shape, examples["vocab_size"] - 1)
    return FederatedData(
        client_ids=np.array(["0"]),
        splits={"train": Split(fields, np.array([0, 1]))},
        num_classes=examples["num_classes"],
        label_names=fitted.label_names,
        scaling=scaling_of(fitted),
        preprocessing=fitted,
    )
