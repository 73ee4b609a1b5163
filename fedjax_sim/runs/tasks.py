"""Makes a Task that fits a data set."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.hub import hub_name
from fedjax_sim.core.settings import check_tuning
from fedjax_sim.core.task import Examples, Metric, Model, Task
from fedjax_sim.data import tokens
from fedjax_sim.data.columns import are_indicators
from fedjax_sim.data.config import parse_names
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.labels import NO_ID, positive_class, special_ids
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.backend.jax_settings import configure_jax
from fedjax_sim.engine.checks import check_kinds
from fedjax_sim.engine.columns import decode
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.freezing import Tuning, with_base
from fedjax_sim.models.objectives import OBJECTIVES, Labels, Objective
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.tasks import build_task, check_scores, with_loss_probed
from fedjax_sim.runs import pretrained
from fedjax_sim.runs.names import resolve

# The settings of a run that `make_task` takes, and that change a model's arrays.
MODEL_SETTINGS = (
    *("evaluate_by_batch", "master_weights", "track_variables"),
    *("trainable", "lora_rank", "lora_alpha", "lora_targets", "frozen_dtype"),
)


def make_task(
    model: Any,
    data: FederatedData,
    kind: str | None = None,
    *,
    loss: Callable[[jax.Array, Examples], jax.Array] | str | None = None,
    metrics: Mapping[str, Metric] | Sequence[str] | str | None = None,
    summed_loss: bool | None = None,
    evaluate_by_batch: bool | None = None,
    master_weights: bool | None = None,
    track_variables: bool | None = None,
    trainable: Any = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = None,
    frozen_dtype: str | None = None,
    base: Model | None = None,
) -> Task:
    """Gives a model its purpose on some data.

    Args:
        model: A reference model's name, an NNX module, a Linen module, a `Function`, or a builder
            (spec, rngs) of one of those, which may be named as "module:function". An NNX module
            starts from the weights it has; all the others are drawn from the simulation's seed.
            A Task gives that Task, with the loss and metrics given here.
        data: Tells the shapes of inputs and outputs.
        kind: "multiclass", "binary", "multilabel", "regression" or "next_token". By default
            multilabel if each label is a row of zeros and ones, regression if the data has no
            classes, next_token if each label is a sequence of them, and else multiclass.
        loss: (outputs, examples) -> [rows], or its "module:name", in place of that kind's loss.
            A regression's targets are then not standardized.
        metrics: More metrics: a dict of Metrics, or names in a list or with commas. A name is that
            of a standard metric, such as "macro_f1" or "top_5_accuracy", or a dict's "module:name".
        summed_loss: Train on a batch's summed loss. By default the model's own attribute of that
            name, or False.
        evaluate_by_batch: Let a model use the other rows of a batch in evaluation. The reference
            models then keep no running statistics. By default each row's prediction is its own.
        master_weights: Keep and send the arrays as float32, or float64 with 64-bit JAX, whatever
            type the model computes in. On by default.
        track_variables: Keep, send and average every Flax variable that training changes, as
            BatchNorm's statistics are. On by default.
        trainable: A regular expression for the names of the parameters that train, or an NNX
            filter. The others are frozen. By default all train, or in a model with adapters only
            those and the head.
        lora_rank: Adds adapters of this rank to dense layers. They always train.
        lora_alpha: Scales an adapter by this over its rank. By default twice the rank.
        lora_targets: Endings of the adapted layers' names, in a list or with commas, or "all". By
            default the model's own attribute of that name, or all dense layers but the head.
        frozen_dtype: "bfloat16" stores the frozen weights in half the memory of "float32".
        base: A model, such as an earlier run's, whose arrays take the place of this one's: the
            frozen ones for good, and the others at the start.
    """
    check_kinds(data=data)
    check_kind("base", base, Model | None, "a Model, as from sim.model(state)")
    tuning = _tuning(trainable, lora_rank, lora_alpha, lora_targets, frozen_dtype)
    loss = _imported_loss(loss)
    configure_jax()  # building a model compiles its initializers
    if isinstance(model, Task):
        if kind not in (None, model.kind):
            raise UsageError(f"The Task is {model.kind}, and cannot be made {kind}.")
        more = _metrics(metrics, lambda: _objective(model.kind, data))
        if trainable is not None or lora_rank or frozen_dtype:
            raise UsageError(
                "trainable, lora_rank and frozen_dtype cannot change a Task that is built already. "
                "Give them to make_task with the model."
            )
        return _revised(with_base(model, base), _sample(data), loss, more, summed_loss)
    kind = kind or _default_kind(data, has_own_loss=loss is not None)
    if name := hub_name(model):
        model = pretrained.builder(name, data)
        data = pretrained.with_all_tokens(data, model) if kind == "next_token" else data
    standard = objective = _objective(kind, data, standardize_targets=loss is None)
    more = _metrics(metrics, lambda: standard)
    # A kind's own way to report its loss does not hold for the user's loss.
    kept = {name: one for name, one in objective.metrics.items() if not loss or name != "loss"}
    objective = objective._replace(loss=loss or objective.loss, metrics={**kept, **more})
    sample = _sample(data)
    spec = ModelSpec(
        input_shape=sample.x.shape[1:],
        num_outputs=math.prod(objective.output_shape) // objective.positions,
        vocab_size=vocab_size(data),
        running_statistics=not evaluate_by_batch,
        task=kind,
        padding_id=_input_padding(data),
    )
    if isinstance(model, str):
        model = resolve("model", model, MODELS)
    widens, tracks = master_weights is not False, track_variables is not False
    task = build_task(model, kind, objective, spec, sample, summed_loss, widens, tracks, tuning)
    task = with_base(task, base)
    return with_loss_probed(task, sample) if loss else task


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


def _input_padding(data: FederatedData) -> int | None:
    """The id that fills up the sequences in `x`, or None where only the model can know it."""
    fitted = data.preprocessing
    if fitted.tokenizer is None:
        return fitted.padding_id
    return NO_ID if fitted.tokenizer in ("characters", "subword") else tokens.PADDING


def _tuning(trainable: Any, rank: Any, alpha: Any, targets: Any, dtype: Any) -> Tuning:
    check_tuning(rank, alpha, targets, dtype)
    names = parse_names(targets) if isinstance(targets, str) else targets or ()
    return Tuning(lambda: Devices(jax.local_devices()).memory, trainable, rank, alpha, names, dtype)


def _sample(data: FederatedData) -> Examples:
    fields = data.splits["train"].fields
    blank = {name: np.zeros((2, *one.shape[1:]), one.dtype) for name, one in fields.items()}
    return Examples(decode(blank, data.scaling), jax.random.key(0))


def _default_kind(data: FederatedData, *, has_own_loss: bool) -> str:
    y = data.splits["train"].fields["y"]
    if (data.num_classes or 2) <= 2 and data.vocabulary is None and are_indicators(y):
        if not has_own_loss and (y[:].sum(axis=1) == 1).all():
            raise UsageError(
                "Each label is one-hot. If it stands for one class, give the class's number, as "
                "from y.argmax(axis=1). If each column is a label, choose the task multilabel."
            )
        return "multilabel"
    if data.num_classes is None:
        return "regression"
    return "next_token" if math.prod(y.shape[1:]) > 1 else "multiclass"


def _objective(kind: str, data: FederatedData, *, standardize_targets: bool = True) -> Objective:
    check_choice("task", kind, OBJECTIVES)
    y, fitted = data.splits["train"].fields["y"], data.preprocessing
    labels = Labels(data.num_classes, y.shape[1:])
    if kind == "multilabel" and not are_indicators(y):
        raise UsageError(
            "A multilabel task needs a row of zeros and ones as each example's label, in an array "
            f"of shape [examples, classes]. These labels have the shape {y.shape}, or other values."
        )
    if kind == "binary" and data.num_classes == 2:
        labels = labels._replace(positive=positive_class(data))
    elif kind == "next_token" and len(y.shape) == 2:
        padding, unknown = special_ids(data)
        labels = labels._replace(padding=padding, unknown=unknown)
    elif standardize_targets:
        labels = labels._replace(mean=fitted.target_mean, std=fitted.target_std)
    return OBJECTIVES[kind](labels)


def _imported_loss(loss: Any) -> Any:
    if isinstance(loss, str):
        if ":" not in loss:
            raise UsageError(f"loss is {loss!r}, and should read module:name, as in mine:loss.")
        loss = resolve("loss", loss, {})
    check_kind("loss", loss, Callable | None, "a function of (outputs, examples)")
    return loss


def _metrics(given: Any, objective: Callable[[], Objective]) -> dict[str, Metric]:
    """The Metrics that the argument `metrics` of `make_task` stands for."""
    names = parse_names(given) if isinstance(given, str) else given
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        found: dict[str, Metric] = {}
        for name in names:
            if ":" in name:
                found |= _checked(resolve("metrics", name, {}))
            else:
                found[name] = objective().metric(name)
        return found
    return {} if given is None else _checked(given)


def _checked(metrics: Any) -> dict[str, Metric]:
    check_kind("metrics", metrics, Mapping, "a dict from names to Metrics")
    for name, metric in metrics.items():
        wanted = "a Metric, as from Metric.of_means(statistic)"
        check_kind(f"The metric {name!r}", metric, Metric, wanted)
    return dict(metrics)


def _revised(
    task: Task, sample: Examples, loss: Any, metrics: Mapping[str, Metric], summed_loss: bool | None
) -> Task:
    """A Task with another loss or more metrics."""
    if loss is None and not metrics and summed_loss is None:
        return task
    outputs = jax.eval_shape(lambda: task.apply(task.init(sample.key), sample, train=False).outputs)
    check_scores(loss or task.loss, metrics, outputs, sample)
    own = {"loss": Metric.of_means(loss, higher_is_better=False)} if loss else {}
    task = replace(
        task,
        loss=loss or task.loss,
        metrics={**task.metrics, **own, **metrics},
        summed_loss=task.summed_loss if summed_loss is None else summed_loss,
    )
    return with_loss_probed(task, sample) if loss else task
