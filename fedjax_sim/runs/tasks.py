"""Makes a Task that fits a data set."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.task import Examples, Metric, Task
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.backend import compile_cache
from fedjax_sim.engine.columns import decode
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.objectives import OBJECTIVES
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.tasks import build_task
from fedjax_sim.runs.names import resolve


def make_task(
    model: Any,
    data: FederatedData,
    kind: str | None = None,
    *,
    loss: Callable[[jax.Array, Examples], jax.Array] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    summed_loss: bool | None = None,
) -> Task:
    """Gives a model its purpose on some data.

    Args:
        model: A reference model's name, an NNX module, a Linen module, a `Function`, or a builder
            (spec, rngs) of one of those, which may be named as "module:function". An NNX module
            starts from the weights it has; all the others are drawn from the simulation's seed.
        data: Tells the shapes of inputs and outputs.
        kind: "multiclass", "binary", "regression" or "next_token". By default regression if the
            data has no classes, next_token if each label is a sequence of them, else multiclass.
        loss: (outputs, examples) -> [rows], in place of that kind's loss.
        metrics: More metrics by name.
        summed_loss: Train on a batch's summed loss. By default the model's own attribute of that
            name, or False.
    """
    compile_cache.enable()  # building a model compiles its initializers
    fields = data.splits["train"].fields
    label_shape = fields["y"].shape[1:]
    if kind is None:
        of_classes = "next_token" if math.prod(label_shape) > 1 else "multiclass"
        kind = "regression" if data.num_classes is None else of_classes
    check_choice("task", kind, OBJECTIVES)
    objective = OBJECTIVES[kind](data.num_classes, label_shape)
    # A kind's own way to report its loss does not hold for the user's loss.
    kept = {name: one for name, one in objective.metrics.items() if not loss or name != "loss"}
    objective = objective._replace(loss=loss or objective.loss, metrics={**kept, **(metrics or {})})
    spec = ModelSpec(
        input_shape=fields["x"].shape[1:],
        num_outputs=math.prod(objective.output_shape) // objective.positions,
        vocab_size=vocab_size(data),
    )
    if isinstance(model, str):
        model = resolve("model", model, MODELS)
    blank = {name: np.zeros((2, *one.shape[1:]), one.dtype) for name, one in fields.items()}
    sample = Examples(decode(blank, data.scaling), jax.random.key(0))
    return build_task(model, kind, objective, spec, sample, summed_loss)


def vocab_size(data: FederatedData) -> int | None:
    """The size of the vocabulary, also for a user's own token ids. None if `x` holds no ids."""
    if data.vocab_size:
        return data.vocab_size
    tables = [split.fields for split in data.splits.values()] + [data.server_test or {}]
    stored: list[Any] = [getattr(table["x"], "tokens", table["x"]) for table in tables if table]
    if data.scaling or any(x.dtype.kind not in "iu" or x.min(initial=0) < 0 for x in stored):
        return None
    return max(data.num_classes or 0, *(int(x.max(initial=0)) + 1 for x in stored))
