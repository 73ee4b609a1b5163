"""Compares a model's scores with those of a constant guess, made from the training labels."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from fedjax_sim.core.task import Examples, Metric, Model
from fedjax_sim.data.federated import FederatedData, Fields, offsets_of
from fedjax_sim.engine.columns import decode
from fedjax_sim.engine.compiled import Engine
from fedjax_sim.engine.evaluation.global_model import Statistics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records.resolved import CONSTANT_GUESS, WORSE_THAN_CONSTANT
from fedjax_sim.records.scores import MAIN_METRICS

_GROUPS = 40  # random groups of examples, whose differences give the standard error
_STANDARD_ERRORS = 3
_FEWEST_EXAMPLES = 5  # with fewer, the standard error is itself too uncertain
_MOST_LABELS = 2**22  # that the guess is fitted on
_SLICE_NUMBERS = 2**21  # inputs or outputs that are scored at once
_PROBED_TOKENS = 3
_WITH_CLASS_AXIS = ("multiclass", "next_token")


class Scored(NamedTuple):
    """Some examples, and a model's statistics on them."""

    fields: Fields
    rows: np.ndarray | None  # of `fields`; None for all
    statistics: Statistics


class _Value(NamedTuple):
    overall: float
    by_group: np.ndarray


def compare(simulation: Simulation, scored: Mapping[str, Scored]) -> dict[str, Any]:
    """The summary's entries on the constant guess: its scores, and those that are clearly better.

    The main metric decides. Where that shows no clear difference, as when a collapsed model
    predicts one class, the loss decides.

    Args:
        simulation: Gives the task and the training labels.
        scored: What an evaluation has scored, by the prefix of its keys.
    """
    metrics = simulation.task.metrics
    main = next((name for name in MAIN_METRICS if name in metrics), "loss")
    deciding = [name for name in dict.fromkeys((main, "loss")) if name in metrics]
    if simulation.engine not in _GUESSES:
        _GUESSES[simulation.engine] = _Guess(simulation) if _has_plain_outputs(simulation) else None
    if (guess := _GUESSES[simulation.engine]) is None:
        return {}
    scores, worse = dict[str, float](), list[str]()
    for prefix, (fields, rows, statistics) in scored.items():
        guessed = guess.values(fields, rows)
        scores |= {f"{prefix}_{name}": value.overall for name, value in guessed.items()}
        for name in deciding:
            own = _value(metrics[name], statistics[name])
            if lead := _clear_lead(own, guessed[name], metrics[name].higher_is_better):
                worse += [f"{prefix}_{name}"] * (lead < 0)
                break
    return {CONSTANT_GUESS: scores, WORSE_THAN_CONSTANT: worse}


class _Guess:
    """The constant outputs that fit the training labels best, and their scores."""

    def __init__(self, simulation: Simulation) -> None:
        task, data = simulation.task, simulation.data
        self._metrics = task.metrics
        self._known: dict[Any, tuple[Fields, dict[str, _Value]]] = {}

        @jax.jit
        def statistics(output: jax.Array, stored: dict[str, Any]) -> dict[str, jax.Array]:
            examples = Examples(decode(stored, data.scaling), jax.random.key(0))
            outputs = jax.numpy.broadcast_to(output, (len(examples.y), *output.shape))
            return {name: one.statistic(outputs, examples) for name, one in task.metrics.items()}

        self._statistics = statistics
        self._output = _best_output(task.kind, data, statistics).astype(np.float32)

    def values(self, fields: Fields, rows: np.ndarray | None) -> dict[str, _Value]:
        """Each metric on these rows."""
        key = id(fields), None if rows is None else hash(rows.tobytes())
        if key not in self._known:
            found = self._score(fields, np.arange(len(fields["y"])) if rows is None else rows)
            values = {name: _value(one, found[name]) for name, one in self._metrics.items()}
            self._known[key] = fields, values  # holding the fields keeps their id from reuse
        return self._known[key][1]

    def _score(self, fields: Fields, rows: np.ndarray) -> Statistics:
        row_size = max(self._output.size, math.prod(fields["x"].shape[1:]))
        # A power of two, so that splits of like sizes share a compilation.
        width = min(max(_SLICE_NUMBERS // row_size, 1), 2 ** max(10, len(rows).bit_length()))
        slices = []
        for first in range(0, len(rows), width):
            taken = rows.take(np.arange(first, first + width), mode="clip")
            stored = {name: column[taken] for name, column in fields.items()}
            slices.append(jax.device_get(self._statistics(self._output, stored)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *slices)


# The trials of a sweep share an engine, and so the guess is scored once for all of them.
_GUESSES: WeakKeyDictionary[Engine, _Guess | None] = WeakKeyDictionary()


def _has_plain_outputs(simulation: Simulation) -> bool:
    """Whether outputs have the shape that the task's kind implies. A Task built by hand may not."""
    task, data = simulation.task, simulation.data
    stored = {name: one[np.zeros(1, int)] for name, one in data.splits["train"].fields.items()}

    def forward(model: Model, stored: dict[str, Any]) -> jax.Array:
        examples = Examples(decode(stored, data.scaling), jax.random.key(0))
        return task.apply(model, examples, train=False).outputs

    outputs = jax.eval_shape(lambda one: forward(task.init(jax.random.key(0)), one), stored)
    classes = (data.num_classes,) * (task.kind in _WITH_CLASS_AXIS)
    return getattr(outputs, "shape", None) == (*stored["y"].shape, *classes)


def _best_output(kind: str, data: FederatedData, statistics: Callable[..., Any]) -> np.ndarray:
    """One example's outputs: the mean target, or the logits of the classes' frequencies."""
    fields = data.splits["train"].fields
    count, *shape = fields["y"].shape
    step = -(-count * math.prod(shape) // _MOST_LABELS)
    labels = np.asarray(fields["y"][np.arange(0, count, step)])
    if kind not in ("binary", "multilabel", *_WITH_CLASS_AXIS):
        return labels.mean(axis=0, dtype=np.float64)
    # Half an example is added to each class, so that an unseen class has a finite loss.
    if kind not in _WITH_CLASS_AXIS:  # one logit for each label
        positives = np.count_nonzero(labels, axis=0)
        return np.asarray(np.log((positives + 0.5) / (len(labels) - positives + 0.5)))
    counts = np.bincount(labels[labels >= 0], minlength=data.num_classes or 0)
    if kind == "next_token":  # padding is common, and is the token that the loss does not count
        common = np.argsort(-counts)[:_PROBED_TOKENS]
        probes = {name: column[np.zeros(len(common), int)] for name, column in fields.items()}
        probes["y"] = np.broadcast_to(common[:, None], (len(common), *shape))
        losses = statistics(np.zeros((*shape, len(counts)), np.float32), probes)["loss"]
        counts[common] *= np.asarray(losses).reshape(len(common), -1).any(axis=1)
    shares = (counts + 0.5) / (counts + 0.5).sum()
    return np.broadcast_to(np.log(shares), (*shape, len(counts)))


def _value(metric: Metric, statistics: np.ndarray) -> _Value:
    """A metric on all examples, and on random groups that are the same for every model."""
    count = len(statistics)
    groups = min(count, _GROUPS)
    order = np.random.default_rng(0).permutation(count)
    offsets = offsets_of(np.bincount(np.arange(count) % groups))
    overall = metric.value(statistics, np.array([0, count]))[0]
    return _Value(float(overall), metric.value(statistics[order], offsets))


def _clear_lead(model: _Value, guess: _Value, higher_is_better: bool) -> int:
    """1 if the model is clearly better, -1 if it is clearly worse, and otherwise 0."""
    if not math.isfinite(model.overall):
        return -1 if math.isfinite(guess.overall) else 0
    differences = (model.by_group - guess.by_group) * (1 if higher_is_better else -1)
    differences = differences[np.isfinite(differences)]
    if len(differences) < _FEWEST_EXAMPLES:
        return 0
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    rounding = 1e-4 * abs(guess.overall)
    mean = differences.mean()
    return int(np.sign(mean)) if abs(mean) > _STANDARD_ERRORS * error + rounding else 0
