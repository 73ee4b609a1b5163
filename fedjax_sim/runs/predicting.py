"""A saved model's predictions on raw rows, without the data that it was trained on."""

import math
import os
from collections.abc import Iterator, Mapping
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
from fedjax_sim.data.tokens import NO_TOKEN, PADDING
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.columns import decode

_ROWS = 256  # that go through the model at once
_VALUES = 2**23  # the most inputs and outputs that those may have


class Predictor:
    """Applies a task's model to raw rows. `reference` is coded as its training data was."""

    def __init__(self, task: Task, reference: FederatedData, precision: str | None) -> None:
        self.task, self._fitted = task, reference.preprocessing
        trained = reference.splits["train"].fields["x"]
        self._shape, self._stored_type = trained.shape[1:], trained.dtype
        self._rows = int(np.clip(_VALUES // _values_of_a_row(task, reference), 1, _ROWS))

        def outputs(task: Task, model: Model, x: jax.Array, count: jax.Array) -> jax.Array:
            batch = Examples(decode({"x": x}, None), jax.random.key(0), jnp.arange(len(x)) < count)
            result = task.apply(model, batch, train=False).outputs
            if not self._fitted.next_token:
                return result
            padding = NO_TOKEN if self._fitted.tokenizer == "subword" else PADDING
            return result[jnp.arange(len(x)), (x != padding).sum(axis=1) - 1]

        self._run = Devices(jax.local_devices()[:1], precision=precision).compile(outputs)

    def predict(self, model: Model, rows: Any) -> np.ndarray:
        return np.concatenate([self._named(outputs) for outputs in self._outputs(model, rows)])

    def _named(self, outputs: np.ndarray) -> np.ndarray:
        kind, fitted = self.task.kind, self._fitted
        if kind == "regression":
            return outputs
        if kind == "multilabel":
            return (outputs >= 0).astype(int)
        classes = (outputs >= 0).astype(int) if kind == "binary" else outputs.argmax(axis=-1)
        names = fitted.label_names or (fitted.vocabulary if kind == "next_token" else None)
        if names is None:
            return classes
        chosen = [names[number] for number in classes.ravel().tolist()]
        return np.array(chosen, int if fitted.numbered_labels else str).reshape(classes.shape)

    def probabilities(self, model: Model, rows: Any) -> np.ndarray:
        if self.task.kind == "regression":
            raise UsageError("A regression has no classes. Use predict.")
        logits = np.concatenate(list(self._outputs(model, rows)))
        if self.task.kind == "multilabel":
            return np.asarray(jax.nn.sigmoid(logits))
        if self.task.kind == "binary":
            logits = np.stack([np.zeros_like(logits), logits], axis=-1)
        return np.asarray(jax.nn.softmax(logits))

    def _outputs(self, model: Model, rows: Any) -> Iterator[np.ndarray]:
        model, width = jax.device_put(model), 0
        for x in self._inputs(rows):
            width = width or min(self._rows, len(x))
            for first in range(0, len(x), width):
                padded = x[np.minimum(np.arange(first, first + width), len(x) - 1)]
                left = len(x) - first
                yield np.asarray(self._run(self.task, model, padded, left))[:left]

    def _inputs(self, rows: Any) -> Iterator[np.ndarray]:
        """The model's inputs. Pictures that are resized come a batch at a time."""
        fitted = self._fitted
        if not (fitted.features or fitted.tokenizer or fitted.log_mel):
            first = rows[0] if isinstance(rows, list | tuple) and rows else rows
            if isinstance(first, str | os.PathLike):
                from fedjax_sim.data.readers import inputs  # pyarrow is slow to import

                if fitted.resizing:
                    yield from inputs.processed_pictures(rows, fitted, self._rows)
                    return
                rows = inputs.read_inputs(rows, self._shape, fitted)
            self._check_scale(rows := as_numbers(rows, "x"))
        if fitted.resizing and len(rows):
            yield from (
                fitted.apply(rows[i : i + self._rows]) for i in range(0, len(rows), self._rows)
            )
        else:
            yield self._checked(fitted.apply(rows), rows)

    def _checked(self, x: np.ndarray, rows: Any) -> np.ndarray:
        """`x` in the shape of the training inputs. It was made from `rows`."""
        # A picture may come flat, or without its one channel.
        plain = [tuple(size for size in shape if size > 1) for shape in (x.shape[1:], self._shape)]
        flat = min(map(len, plain)) <= 1 and np.prod(plain[0]) == np.prod(plain[1])
        if isinstance(rows, str | os.PathLike) and not x.size:
            raise UsageError(f"{rows} holds no examples.")
        if not (x.ndim and len(x) and (flat or plain[0] == plain[1])):
            raise UsageError(
                f"The model takes rows of shape {self._shape}, one or more along a first axis, and "
                f"these have the shape {np.shape(rows) or x.shape}."
            )
        if not np.isfinite(x).all():
            row = np.isfinite(x).reshape(len(x), -1).all(axis=1).argmin()
            where = f" of {rows}" if isinstance(rows, str | os.PathLike) else ""
            raise UsageError(f"Row {row} (counted from 0){where} has a missing or infinite value.")
        x = x.reshape(-1, *self._shape)
        if self._fitted.next_token and self._fitted.tokenizer == "subword" and x[:, 0].min() < 0:
            raise UsageError(f"Text {x[:, 0].argmin()} (counted from 0) has no token to follow.")
        return x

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


def _values_of_a_row(task: Task, reference: FederatedData) -> int:
    """The number of one example's inputs, or of its logits for next-token prediction."""
    shape, resizing = (
        reference.splits["train"].fields["x"].shape[1:],
        reference.preprocessing.resizing,
    )
    if task.batch_statistics == "always":  # then the batch's size affects the predictions
        return 1
    if resizing:
        return 3 * math.prod(resizing.crop)
    return math.prod(shape) * ((reference.num_classes or 1) if task.kind == "next_token" else 1)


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
