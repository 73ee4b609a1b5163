"""A Task: a model with its loss and metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.trees import Tree

Params = dict[str, jax.Array]


class Model(NamedTuple):
    """A model's arrays, by names such as "conv1/kernel"."""

    params: Params  # trained by gradients
    buffers: Params  # set by the forward pass: BatchNorm's running statistics

    def updated(self, arrays: Params) -> "Model":
        """This model, with the values in `arrays` for those of their names that it has."""
        return Model(*({k: arrays.get(k, v) for k, v in own.items()} for own in self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Examples:
    """A few examples, as a model takes them.

    Some rows may be padding. They repeat a real example, so any function of them stays finite,
    and `sum` and `mean` leave them out.
    """

    fields: dict[str, jax.Array]  # "x", "y" and the data's other fields, [rows, ...]
    key: jax.Array  # fresh for each step; for dropout and the like
    mask: jax.Array | None = None  # [rows], true for real examples; None if all are real
    state: Tree = None  # the algorithm's state for each example, in a `per_example` pass

    @property
    def x(self) -> jax.Array:
        return self.fields["x"]

    @property
    def y(self) -> jax.Array:
        return self.fields["y"]

    def __getitem__(self, name: str) -> jax.Array:
        return self.fields[name]

    def replace(self, **fields: jax.Array) -> "Examples":
        """The same examples with some fields changed."""
        return replace(self, fields={**self.fields, **fields})

    @property
    def count(self) -> jax.Array | int:
        """The number of real examples."""
        return len(self.x) if self.mask is None else self.mask.sum()

    def sum(self, values: jax.Array) -> jax.Array:
        """The sum of `values`, [rows, ...], over the real examples."""
        if self.mask is not None:
            values = jnp.where(self.mask.reshape(-1, *[1] * (values.ndim - 1)), values, 0)
        return values.sum(axis=0)

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values`, [rows, ...], over the real examples."""
        return self.sum(values) / self.count


class Forward(NamedTuple):
    """The result of a forward pass."""

    outputs: jax.Array  # [rows, ...]: logits, or predictions for regression
    buffers: Params  # as this pass leaves them
    extras: dict[str, Tree]  # one entry for each of the task's capabilities


class Apply(Protocol):
    def __call__(self, model: Model, examples: Examples, *, train: bool) -> Forward: ...


@dataclass(frozen=True)
class Metric:
    """A score that can be computed exactly for any union of batches or clients.

    Attributes:
        statistic: (outputs, examples) -> [rows, ...], on the device. Statistics merge by
            concatenation, which also serves scores that are no average, such as AUROC.
        value: (statistics [examples, ...], offsets [groups + 1]) -> [groups], in NumPy. NaN
            stands for a group on which the score is undefined.
        higher_is_better: The direction in which results are ranked.
        inputs: examples -> those on which the model is scored, if they are changed for that.
    """

    statistic: Callable[[jax.Array, Examples], jax.Array]
    value: Callable[[np.ndarray, np.ndarray], np.ndarray]
    higher_is_better: bool = True
    inputs: Callable[[Examples], Examples] | None = None

    @classmethod
    def of_means(
        cls,
        statistic: Callable[[jax.Array, Examples], jax.Array],
        finish: Callable[[np.ndarray], np.ndarray] = lambda means: means,
        *,
        higher_is_better: bool = True,
    ) -> "Metric":
        """The metric `finish(mean of statistic)`; `finish` maps [groups, ...] to [groups]."""

        def value(statistics: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            sizes = offsets[1:] - offsets[:-1]
            means = np.full((len(sizes), *statistics.shape[1:]), np.nan)
            held = sizes > 0
            sums = np.add.reduceat(np.asarray(statistics, np.float64), offsets[:-1][held])
            means[held] = (sums.T / sizes[held]).T
            with np.errstate(divide="ignore", invalid="ignore"):
                return finish(means)

        return cls(statistic, value, higher_is_better)


class Lora(NamedTuple):
    """Low-rank adapters: a layer computes x W + scale * (x A) B, with W frozen.

    The parameter "LAYER/lora_a" is A, [inputs, rank], and "LAYER/lora_b" is B, [rank, outputs].
    """

    rank: int
    alpha: float
    targets: tuple[str, ...]  # the endings of layers' names by which they were chosen
    kernels: Mapping[str, str]  # for each adapted layer, the name of its W

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Checkpoint(NamedTuple):
    """The published model that a task's weights were loaded from."""

    name: str  # on the Hugging Face Hub, or a folder's absolute path
    architecture: Any
    changed: frozenset[str]  # the arrays whose values may not be its own, even if they are frozen


LORA_A, LORA_B = "lora_a", "lora_b"  # as in Flax's own LoRA layers


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A model with its loss and metrics. `make_task` builds one from a Flax model or a function.

    It is a pytree of its frozen weights. Give it to a jitted function as an argument, and they are
    not compiled into that function.

    Attributes:
        kind: "multiclass", "binary", "multilabel", "regression" or "next_token".
        init: key -> the initial Model.
        apply: (model, examples, train=...) -> Forward.
        loss: (outputs, examples) -> each example's loss, [rows].
        metrics: What evaluation reports, "loss" among them.
        capabilities: The names in `Forward.extras`, such as "features".
        summed_loss: Gradients are of a batch's summed loss, not its mean, as in some of LEAF's
            models. Reported losses are means either way.
        batch_statistics: "train" if an example's output depends on the rest of its batch in
            training, "always" if in evaluation too, else "never".
        reads_padding: Padding would change the results of real examples in training, so a short
            batch must be run at its own size.
        frozen: The weights that do not train, by name. No Model from `init` has them. `apply` uses
            them, unless its Model has an array of the same name.
        pretrained: The arrays that `init` gives as they were loaded, whatever the key.
        lora: The adapters that `lora_rank` added.
        checkpoint: Where an "hf:" model is from.
        defaults: Values for fields of `Training`, which apply where neither the user nor the
            algorithm gives one.
    """

    kind: str
    init: Callable[[jax.Array], Model]
    apply: Apply
    loss: Callable[[jax.Array, Examples], jax.Array]
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    capabilities: frozenset[str] = frozenset()
    summed_loss: bool = False
    batch_statistics: str = "never"
    reads_padding: bool = False
    frozen: Params = field(default_factory=dict, repr=False)
    pretrained: Params = field(default_factory=dict, repr=False)
    lora: Lora | None = None
    checkpoint: Checkpoint | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # What `with_frozen` made this task from. JAX then sees one structure, whatever the values.
    _origin: "Task | None" = field(default=None, init=False, repr=False)

    def with_frozen(self, arrays: Params) -> "Task":
        """This task with other values for frozen weights, or with more of its parameters frozen."""
        if not arrays:
            return self
        origin, frozen = self._origin or self, self.frozen | arrays

        def init(key: jax.Array) -> Model:
            params, buffers = origin.init(key)
            return Model({k: v for k, v in params.items() if k not in frozen}, buffers)

        def apply(model: Model, examples: Examples, *, train: bool) -> Forward:
            return origin.apply(Model(frozen | model.params, model.buffers), examples, train=train)

        task = replace(self, init=init, apply=apply, frozen=frozen)
        object.__setattr__(task, "_origin", origin)
        return task

    def tree_flatten(self) -> tuple[tuple[Params], "Task"]:
        return (self.frozen,), self._origin or self

    @classmethod
    def tree_unflatten(cls, origin: "Task", children: tuple[Params]) -> "Task":
        return origin.with_frozen(*children)


def flatten(tree: Any) -> Params:
    """The leaves of a pytree by their paths, as "layers/0/kernel"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") or "params": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
