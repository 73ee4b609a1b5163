"""Makes a Task that fits a data set."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.task import Examples, Metric, Task
from fedjax_sim.data.federated import FederatedData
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
        kind: "multiclass", "binary" or "regression". By default multiclass if the data has
            classes, else regression.
        loss: (outputs, examples) -> [rows], in place of that kind's loss.
        metrics: More metrics by name.
        summed_loss: Train on a batch's summed loss. By default the model's own attribute of that
            name, or False.
    """
    fields = data.splits["train"].fields
    kind = kind or ("regression" if data.num_classes is None else "multiclass")
    check_choice("task", kind, OBJECTIVES)
    objective = OBJECTIVES[kind](data.num_classes, fields["y"].shape[1:])
    objective = objective._replace(
        loss=loss or objective.loss, metrics={**objective.metrics, **(metrics or {})}
    )
    spec = ModelSpec(
        input_shape=fields["x"].shape[1:],
        num_outputs=math.prod(objective.output_shape),
        vocab_size=data.vocab_size,
    )
    if isinstance(model, str):
        model = resolve("model", model, MODELS)
    x = decode({"x": np.zeros((2, *spec.input_shape), fields["x"].dtype)}, data.scaling)["x"]
    return build_task(model, kind, objective, spec, x, summed_loss)
