"""Makes a Task that fits a data set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.task import Examples, Metric, Task
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.backend.jax_settings import configure_jax
from fedjax_sim.engine.checks import check_kinds
from fedjax_sim.engine.columns import decode
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.objectives import OBJECTIVES
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.tasks import build_task, check_scores
from fedjax_sim.runs.names import resolve


def make_task(
    model: Any,
    data: FederatedData,
    kind: str | None = None,
    *,
    loss: Callable[[jax.Array, Examples], jax.Array] | str | None = None,
    metrics: Mapping[str, Metric] | str | None = None,
    summed_loss: bool | None = None,
) -> Task:
    """Gives a model its purpose on some data.

    Args:
        model: A reference model's name, an NNX module, a Linen module, a `Function`, or a builder
            (spec, rngs) of one of those, which may be named as "module:function". An NNX module
            starts from the weights it has; all the others are drawn from the simulation's seed.
            A Task gives that Task, with the loss and metrics given here.
        data: Tells the shapes of inputs and outputs.
        kind: "multiclass", "binary", "regression" or "next_token". By default regression if the
            data has no classes, next_token if each label is a sequence of them, else multiclass.
        loss: (outputs, examples) -> [rows], in place of that kind's loss.
        metrics: More metrics by name. These and the loss may be named as "module:name".
        summed_loss: Train on a batch's summed loss. By default the model's own attribute of that
            name, or False.
    """
    check_kinds(data=data)
    loss, metrics = _imported("loss", loss), _imported("metrics", metrics)
    _check_objects(loss, metrics)
    configure_jax()  # building a model compiles its initializers
    fields = data.splits["train"].fields
    label_shape = fields["y"].shape[1:]
    if isinstance(model, Task):
        if kind not in (None, model.kind):
            raise UsageError(f"The Task is {model.kind}, and cannot be made {kind}.")
        return _revised(model, _sample(data), loss, metrics or {}, summed_loss)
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
    return build_task(model, kind, objective, spec, _sample(data), summed_loss)


def vocab_size(data: FederatedData) -> int | None:
    """The size of the vocabulary, also for a user's own token ids. None if `x` holds no ids."""
    if data.vocab_size:
        return data.vocab_size
    tables = [split.fields for split in data.splits.values()]
    tables += [data.server_test or {}, *data.test_sets.values()]
    stored: list[Any] = [getattr(table["x"], "tokens", table["x"]) for table in tables if table]
    if data.scaling or any(x.dtype.kind not in "iu" or x.min(initial=0) < 0 for x in stored):
        return None
    return max(data.num_classes or 0, *(int(x.max(initial=0)) + 1 for x in stored))


def _sample(data: FederatedData) -> Examples:
    fields = data.splits["train"].fields
    blank = {name: np.zeros((2, *one.shape[1:]), one.dtype) for name, one in fields.items()}
    return Examples(decode(blank, data.scaling), jax.random.key(0))


def _imported(what: str, given: Any) -> Any:
    if isinstance(given, str) and ":" not in given:
        raise UsageError(f"{what} is {given!r}, and should read module:name, as in mine:{what}.")
    return resolve(what, given, {}) if isinstance(given, str) else given


def _check_objects(loss: Any, metrics: Any) -> None:
    check_kind("loss", loss, Callable | None, "a function of (outputs, examples)")
    check_kind("metrics", metrics, Mapping | None, "a dict from names to Metrics")
    for name, metric in (metrics or {}).items():
        wanted = "a Metric, as from Metric.of_means(statistic)"
        check_kind(f"The metric {name!r}", metric, Metric, wanted)


def _revised(
    task: Task, sample: Examples, loss: Any, metrics: Mapping[str, Metric], summed_loss: bool | None
) -> Task:
    """A Task with another loss or more metrics."""
    if loss is None and not metrics and summed_loss is None:
        return task
    outputs = jax.eval_shape(lambda: task.apply(task.init(sample.key), sample, train=False).outputs)
    check_scores(loss or task.loss, metrics, outputs, sample)
    own = {"loss": Metric.of_means(loss, higher_is_better=False)} if loss else {}
    return replace(
        task,
        loss=loss or task.loss,
        metrics={**task.metrics, **own, **metrics},
        summed_loss=task.summed_loss if summed_loss is None else summed_loss,
    )
