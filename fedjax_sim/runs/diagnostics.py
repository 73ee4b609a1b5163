"""Measurements at evaluation time that go with any algorithm. None is charged to the clients."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.task import Examples, Metric, Task
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.checks import check_kinds
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.runs.sharpness import check_global_model, sharpness

__all__ = ["class_accuracy", "disparity", "forgetting", "sharpness"]

SERVER = "global_test"
_GAPS = ("demographic_parity_gap", "equal_opportunity_gap")
_MOST_GROUPS = 100


def class_accuracy(simulation: Simulation, state: State, split: str = "test") -> np.ndarray:
    """The accuracy on each class, [classes], and NaN for a class that the split lacks.

    Args:
        simulation: Its task must be multiclass or binary.
        state: Each client's examples are scored by the model that `evaluate` gives it.
        split: "train", "val", "test", or "global_test" for the server's test set.
    """
    check_kind("simulation", simulation, Simulation, "a Simulation")
    _check_classifies(simulation.task, "Accuracy by class")
    if split == SERVER:
        return _by_class(simulation.data, split, simulation.evaluate_server(state))
    return _by_class(simulation.data, split, simulation.evaluate(state, split))


def forgetting(history: ArrayLike) -> float:
    """The mean over classes of the best earlier accuracy minus the latest. It may be negative.

    Lee et al., "Preservation of the Global Knowledge by Not-True Distillation in Federated
    Learning", NeurIPS 2022.

    Args:
        history: `class_accuracy` at each evaluation so far, [evaluations, classes]. With fewer
            than two evaluations the result is NaN.

    >>> forgetting([[1.0, 0.25], [0.75, 0.5], [0.25, 0.75]])
    0.25
    """
    table = np.asarray(history, float)
    if table.size and table.ndim != 2:
        raise UsageError(f"The history must be [evaluations, classes], not of shape {table.shape}.")
    if len(table) < 2:
        return math.nan
    return float(np.nanmean(table[:-1].max(axis=0) - table[-1]))


def disparity(data: FederatedData) -> dict[str, Metric]:
    """Group fairness, as metrics for `make_task(model, data, metrics=disparity(data))`.

    Each value of the field "sensitive" is a group. "demographic_parity_gap" is the highest rate of
    predicting class 1 in any group minus the lowest. "equal_opportunity_gap" is the same among the
    examples of class 1. A gap is undefined where fewer than two groups have such examples.
    """
    check_kinds(data=data)
    groups = _groups(data)

    def gap(only_positives: bool) -> Metric:
        def counts(outputs: jax.Array, examples: Examples) -> jax.Array:
            predicted = outputs >= 0 if outputs.ndim == 1 else outputs.argmax(axis=-1) == 1
            # A server's test set need not have the field, and then has no member of any group.
            member = examples.fields.get("sensitive", jnp.full(len(outputs), jnp.nan))
            member = member.reshape(-1, 1) == groups
            if only_positives:
                member &= examples.y[:, None] == 1
            return jnp.stack([member & predicted[:, None], member], axis=1)

        return Metric.of_means(counts, _spread, higher_is_better=False)

    return dict(zip(_GAPS, (gap(False), gap(True)), strict=True))


class Diagnostics:
    """The diagnostics that a run asked for, by the names under which it logs them."""

    def __init__(self, names: Sequence[str], simulation: Simulation) -> None:
        self._names, self._simulation = names, simulation
        self._by_class = "class_accuracy" in names or "forgetting" in names
        self._best: dict[str, np.ndarray] = {}  # by split, at any evaluation so far
        if self._by_class:
            _check_classifies(simulation.task, "Accuracy by class")
        if "sharpness" in names:
            check_global_model(simulation)
        if "disparity" in names:
            _check_classifies(simulation.task, "Disparity")
            if not simulation.task.metrics.keys() >= set(_GAPS):
                raise UsageError(
                    "Disparity needs its metrics in the Simulation's task: "
                    "make_task(model, data, metrics=diagnostics.disparity(data))."
                )

    def saved(self) -> dict[str, list[float]]:
        """What later evaluations need of the earlier ones, for a checkpoint."""
        return {name: best.tolist() for name, best in self._best.items()}

    def restore(self, saved: Mapping[str, list[float]]) -> None:
        self._best = {name: np.array(best, float) for name, best in saved.items()}

    def of_evaluation(self, split: str, found: Metrics, name: str) -> dict[str, float]:
        """What follows from one evaluation of a split, whose scores are logged as `name`."""
        logged = {}
        if self._by_class:
            now = _by_class(self._simulation.data, split, found)
            for label in np.flatnonzero(~np.isnan(now)):
                logged[f"{name}_accuracy_class_{label}"] = float(now[label])
            best = self._best.get(name)
            if "forgetting" in self._names:
                logged[f"{name}_forgetting"] = math.nan if best is None else forgetting([best, now])
            self._best[name] = now if best is None else np.maximum(best, now)
        for gap in _GAPS:
            if gap in found.by_client:  # a fairness budget binds the worst client
                logged[f"{name}_{gap}_client_max"] = float(np.fmax.reduce(found.by_client[gap]))
        return logged

    def of_model(self, state: State) -> dict[str, float]:
        if "sharpness" not in self._names:
            return {}
        return {"sharpness": sharpness(self._simulation, state)}


def _check_classifies(task: Task, what: str) -> None:
    if task.kind not in ("multiclass", "binary"):
        raise UsageError(f"{what} needs a multiclass or binary task, and this one is {task.kind}.")


def _by_class(data: FederatedData, split: str, found: Metrics) -> np.ndarray:
    fields = data.server_test if split == SERVER else data.splits[split].fields
    assert fields is not None
    rows = slice(None) if split == SERVER else data.splits[split].rows(found.by_client["client"])
    labels, classes = fields["y"][rows], data.num_classes or 0
    with np.errstate(invalid="ignore"):
        correct = np.bincount(labels, found.by_example["accuracy"], classes)
        return correct / np.bincount(labels, minlength=classes)


def _groups(data: FederatedData) -> np.ndarray:
    if "sensitive" not in data.splits["train"].fields:
        raise UsageError(
            "Disparity needs each example's sensitive attribute: name its column with "
            "--sensitive_column, or give the data a field 'sensitive'."
        )
    if data.num_classes != 2:
        found = data.num_classes or "no"
        raise UsageError(f"Disparity needs two classes, and the data has {found} classes.")
    tables = [*(split.fields for split in data.splits.values()), data.server_test or {}]
    values = np.concatenate([table["sensitive"][:] for table in tables if "sensitive" in table])
    if values.size != len(values):
        raise UsageError("The field 'sensitive' must hold one value for each example.")
    if data.preprocessing.sensitive_names is not None:
        values = values[values >= 0]  # -1 stands for an empty cell
    groups = np.unique(values)
    if not 2 <= len(groups) <= _MOST_GROUPS:
        raise UsageError(
            f"Disparity compares 2 to {_MOST_GROUPS} groups, and the number of different "
            f"sensitive values is {len(groups):,}."
        )
    return groups


def _spread(means: np.ndarray) -> np.ndarray:
    """From [clients, (predicted positive, all), groups] to the range of each client's rates."""
    rates = means[:, 0] / means[:, 1]
    spread = np.fmax.reduce(rates, axis=1) - np.fmin.reduce(rates, axis=1)
    return np.where((means[:, 1] > 0).sum(axis=1) >= 2, spread, np.nan)
