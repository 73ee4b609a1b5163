"""Joins a model and an objective into a Task."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.task import Examples, Forward, Metric, Model, Params, Task
from fedjax_sim.models import adapters, coupling, freezing, wrappers
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.lora import LORA_DEFAULTS
from fedjax_sim.models.masking import padding
from fedjax_sim.models.objectives import Objective
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.pretrained import PretrainedTransformer

_MODELS = (nnx.Module, linen.Module, adapters.Function)
_OUTPUTS = "the model's outputs"  # as a field, under a name that no data has
_ROW_BY_ROW = (
    "In evaluation, this model's output for a row depends on the other rows of its batch, so each "
    "row is evaluated as a batch of its own. Keep running statistics for evaluation, as BatchNorm "
    "does, or pass evaluate_by_batch."
)


def build_task(
    model: Any,
    kind: str,
    objective: Objective,
    spec: ModelSpec,
    sample: Examples,
    summed_loss: bool | None,
    master_weights: bool,
    track_variables: bool,
    tuning: freezing.Tuning,
) -> Task:
    """A Task from a model or its builder.

    Args:
        model: An NNX module, a Linen module, a Function, or a builder (spec, rngs) of one.
        kind: The task's kind, such as "multiclass".
        objective: The output shape, the loss and the metrics.
        spec: The sizes that a builder is given.
        sample: A batch as the model will get it.
        summed_loss: Whether gradients are of a batch's summed loss. None leaves it to the model.
        master_weights: Whether arrays are kept in the default float type, whatever the model's.
        track_variables: Whether every Flax variable that training changes is a buffer.
        tuning: Which of the model's weights train, and its adapters.
    """
    x = sample.x
    outputs = jax.ShapeDtypeStruct((len(x), *objective.output_shape), jnp.result_type(float))
    check_scores(objective.loss, objective.metrics, outputs, sample)
    rebuild: Callable[[nnx.Rngs], Any] | None = None
    is_reference = any(model is one for one in MODELS.values())
    if callable(model) and not isinstance(model, _MODELS):
        _check_builder(model)
        rebuild = partial(_built, model, spec)
        try:
            # The seed draws the weights. Here only their shapes matter.
            model = _without_weights(rebuild) if is_reference else rebuild(nnx.Rngs(0))
        except TypeError as error:
            raise UsageError(f"A model's builder takes (spec, rngs), and fails: {error}") from error
    is_pretrained = freezing.is_pretrained(model)
    if isinstance(model, nnx.Module):
        with _model_errors_as_usage_errors(x):
            network = adapters.from_nnx(
                model, None if is_pretrained else rebuild, x, track_variables
            )
    elif isinstance(model, linen.Module):
        with _model_errors_as_usage_errors(x):
            network = adapters.from_linen(model, x, track_variables)
    elif isinstance(model, adapters.Function):
        network = adapters.from_function(model)
    else:
        raise UsageError(
            "A model is an NNX module, a Linen module, a Function, or a builder (spec, rngs) that "
            f"returns one. This is a {type(model).__name__}."
        )
    if is_reference:  # whose code cannot change, so that one trace serves every use
        network = network._replace(init=jax.jit(network.init, inline=True))
    with _model_errors_as_usage_errors(x):
        network, frozen, pretrained, lora = freezing.tuned(network, model, tuning, x)
    if master_weights:
        network = wrappers.with_master_weights(network)
    running = spec.running_statistics
    returned, in_training = _trace_shapes(network, x, train=True, running=False)
    _, in_evaluation = _trace_shapes(network, x, train=False, running=running)
    shape = returned.pop("outputs").shape
    if shape[:1] != x.shape[:1] or math.prod(shape[1:]) != math.prod(objective.output_shape):
        raise UsageError(
            f"For {len(x)} examples the model gives outputs of shape {shape}, where this {kind} "
            f"task needs {(len(x), *objective.output_shape)}."
        )
    reads_padding = False
    # The layers of these models are known, so they start without a test.
    if not (is_pretrained or type(model) in MODELS.values()):
        with _model_errors_as_usage_errors(x):
            training, evaluation = _coupling(network, frozen, spec, sample)
        in_training, reads_padding = in_training or training.rows, training.padding
        if running:
            in_evaluation = False
            if evaluation.rows or evaluation.padding:
                logging.getLogger(__name__).warning(_ROW_BY_ROW)
                network = wrappers.row_by_row(network)

    def apply(model: Model, examples: Examples, *, train: bool) -> Forward:
        # A method that changes frozen weights has their new values among its model's buffers.
        changed = {name: array for name, array in model.buffers.items() if name in frozen}
        own = {name: array for name, array in model.buffers.items() if name not in frozen}
        whole = Model(model.params | changed, own)
        with padding(examples.mask, running=running and not train):
            returned, buffers = network.apply(whole, examples.x, examples.key, train)
        extras = _by_name(returned)
        outputs = extras.pop("outputs").reshape(len(examples.x), *objective.output_shape)
        return Forward(objective.finish(outputs), buffers | changed, extras)

    return Task(
        kind=kind,
        init=network.init,
        apply=apply,
        loss=objective.loss,
        metrics={"loss": Metric.of_means(objective.loss, higher_is_better=False)}
        | objective.metrics,
        capabilities=frozenset(returned),
        summed_loss=getattr(model, "summed_loss", False) if summed_loss is None else summed_loss,
        batch_statistics="always" if in_evaluation else "train" if in_training else "never",
        reads_padding=reads_padding,
        frozen=frozen,
        pretrained=pretrained,
        lora=lora,
        checkpoint=model.checkpoint if isinstance(model, PretrainedTransformer) else None,
        defaults=LORA_DEFAULTS if lora else getattr(model, "training_defaults", {}),
    )


def with_loss_probed(task: Task, sample: Examples) -> Task:
    """Marks a task whose loss, as a contrastive one does, makes an example depend on the others."""
    outputs = jax.eval_shape(lambda: task.apply(task.init(sample.key), sample, train=False).outputs)

    def loss(_: None, examples: Examples) -> tuple[jax.Array, None]:
        return task.loss(examples[_OUTPUTS], examples), None

    found = coupling.probe(loss, None, sample.replace(**{_OUTPUTS: outputs}))
    if found.rows and task.batch_statistics == "never":
        task = replace(task, batch_statistics="train")
    return replace(task, reads_padding=task.reads_padding or found.padding)


def _coupling(
    network: adapters.Network, frozen: Params, spec: ModelSpec, sample: Examples
) -> list[coupling.Coupling]:
    """How the model couples the rows of a batch, in training and in evaluation."""

    def forward(train: bool, model: Model, examples: Examples) -> tuple[list[Any], Any]:
        with padding(examples.mask, running=spec.running_statistics and not train):
            returned, buffers = network.apply(model, examples.x, examples.key, train)
        leaves = jax.tree.leaves(returned)
        rows = [leaf for leaf in leaves if jnp.shape(leaf)[:1] == examples.x.shape[:1]]
        # A number for the whole batch, such as an auxiliary loss, is no prediction.
        whole = buffers, [leaf for leaf in leaves if not jnp.ndim(leaf)]
        return rows, whole if train else None

    params, buffers = network.init(sample.key)
    model = coupling.without_zeros(Model(frozen | params, buffers))
    probe = partial(coupling.probe, argument=model, sample=sample, vocab_size=spec.vocab_size)
    return [probe(partial(forward, train)) for train in (True, False)]


def _built(builder: Callable[..., Any], spec: ModelSpec, rngs: nnx.Rngs) -> Any:
    # Each client has the whole model, so annotations that would shard it need no mesh.
    with nnx.use_eager_sharding(False):
        return builder(spec, rngs)


def _without_weights(build: Callable[[nnx.Rngs], nnx.Module]) -> nnx.Module:
    """The module with abstract parameters. Drawing real ones would compile for each layer."""
    module, others = nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Not((nnx.Param, nnx.BatchStat))
    if nnx.state(module, others):
        nnx.update(module, jax.jit(lambda: nnx.state(build(nnx.Rngs(0)), others))())
    return module


def _check_builder(builder: Callable[..., Any]) -> None:
    needs = "A model's builder takes (spec, rngs) and returns the model"
    if isinstance(builder, type) and issubclass(builder, linen.Module):
        raise UsageError(f"{needs}. {builder.__name__} is a Linen class: give an instance of it.")
    try:
        inspect.signature(builder).bind(None, None)
    except TypeError as error:
        raise UsageError(f"{needs}. This one cannot be called so: {error}.") from None


def check_scores(
    loss: Callable[..., jax.Array], metrics: Mapping[str, Metric], outputs: Any, sample: Examples
) -> None:
    """Refuses a loss or a metric that does not give a row for each of the sample's examples."""
    rows = len(sample.x)
    if (shape := _result_shape("The loss", loss, outputs, sample)) != (rows,):
        raise UsageError(
            f"A loss must give one number for each example. For {rows} it gives the shape {shape}."
        )
    for name, metric in metrics.items():
        shape = _result_shape(f"The metric {name!r}", metric.statistic, outputs, sample)
        if shape[:1] != (rows,):
            raise UsageError(
                f"The statistic of the metric {name!r} must have a row for each example. For "
                f"{rows} it has the shape {shape}."
            )


def _result_shape(
    what: str, function: Callable[..., Any], outputs: Any, sample: Examples
) -> tuple[int, ...]:
    takes = "takes (outputs, examples), where examples.y holds the targets"
    try:
        result = jax.eval_shape(function, outputs, sample)
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{what} {takes}, and fails on them: {error}") from error
    check_kind(f"{what} {takes}. Its result", result, jax.ShapeDtypeStruct, "one array")
    return result.shape


def _by_name(returned: Any) -> dict[str, Any]:
    named = dict(returned) if isinstance(returned, Mapping) else {"outputs": returned}
    if not hasattr(named.get("outputs"), "shape"):
        raise UsageError("A model must return an array, or a dict with one under 'outputs'.")
    return named


def _trace_shapes(
    network: adapters.Network, x: jax.Array, train: bool, running: bool
) -> tuple[dict[str, Any], bool]:
    """The shapes that the model returns, and whether it takes statistics over the batch."""
    was_read = []

    def run(key: jax.Array, x: jax.Array) -> Any:
        model = network.init(key)
        with padding(jnp.ones(len(x), bool), running=running) as seen:
            returned, _ = network.apply(model, x, key, train)
        was_read.append(seen.was_read)
        return returned

    with _model_errors_as_usage_errors(x):
        returned = jax.eval_shape(run, jax.random.key(0), x)
    return _by_name(returned), was_read[0]


@contextmanager
def _model_errors_as_usage_errors(x: jax.Array) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The model fails on a batch of shape {x.shape} and type {x.dtype}: {error}"
        ) from error
