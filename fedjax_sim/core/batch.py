"""A batch as an algorithm sees it, with sums, means and gradients that leave out padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import jax

from fedjax_sim.core import trees
from fedjax_sim.core.task import Examples, Forward, Model, Params, Task
from fedjax_sim.core.trees import Tree

Objective = Callable[[Forward, Examples], jax.Array]


class Gradient(NamedTuple):
    """What one forward and backward pass over a batch gives."""

    grads: Params  # of the objective, with respect to `model.params`
    objective: jax.Array  # the objective's mean over the batch
    loss: jax.Array  # the task's own mean loss
    buffers: Params  # the model's buffers after this batch


@dataclass(frozen=True)
class Batch:
    """The examples of one step.

    They are reached only through these methods, which leave out padding and work through a large
    batch in microbatches, so that a batch of any size fits in memory.
    """

    task: Task
    size: jax.Array | int  # the number of real examples
    total: Callable[[Callable[[Examples], Tree]], Tree]  # sums a function over the microbatches
    others: Callable[[int], "Batch"] | None = None  # gives `following`, if there are other batches

    @classmethod
    def of(cls, task: Task, microbatches: Sequence[Examples]) -> "Batch":
        """The batch that consists of these microbatches."""
        size = sum(examples.count for examples in microbatches)
        return cls(task, size, lambda function: reduce(trees.add, map(function, microbatches)))

    def map(self, transform: Callable[[Examples], Examples]) -> "Batch":
        """This batch with `transform` applied to its examples."""
        return self.around(lambda function, examples: function(transform(examples)))

    def around(self, call: Callable[[Callable[[Examples], Tree], Examples], Tree]) -> "Batch":
        """This batch, which takes `call(function, examples)` for `function(examples)`."""
        return replace(
            self,
            total=lambda function: self.total(partial(call, function)),
            others=lambda steps: self.following(steps).around(call),
        )

    def following(self, steps: int) -> "Batch":
        """The batch so many steps on in this epoch, whose last batch is followed by its first."""
        return replace(self.others(steps), task=self.task) if self.others else self

    def sum(self, function: Callable[[Examples], Tree]) -> Tree:
        """The sum over the batch of `function`, which gives arrays of shape [rows, ...]."""
        return self.total(lambda examples: jax.tree.map(examples.sum, function(examples)))

    def mean(self, function: Callable[[Examples], Tree]) -> Tree:
        """The mean over the batch of `function`, which gives arrays of shape [rows, ...]."""
        return jax.tree.map(lambda total: total / self.size, self.sum(function))

    def loss(self, model: Model) -> jax.Array:
        """The task's mean loss, with the model in evaluation mode."""
        task = self.task
        return self.mean(lambda e: task.loss(task.apply(model, e, train=False).outputs, e))

    def gradient(self, model: Model, objective: Objective | None = None) -> Gradient:
        """The gradient of the mean of `objective`, with the model in training mode.

        Args:
            model: Where to take the gradient.
            objective: (forward, examples) -> [rows]. The task's loss by default.
        """
        task = self.task

        def loss_share(params: Params, examples: Examples) -> tuple[jax.Array, Gradient]:
            forward = task.apply(Model(params, model.buffers), examples, train=True)
            loss = examples.sum(task.loss(forward.outputs, examples))
            value = loss if objective is None else examples.sum(objective(forward, examples))
            buffers = trees.scale(examples.count / self.size, forward.buffers)
            found = Gradient({}, value / self.size, loss / self.size, buffers)
            return value if task.summed_loss else found.objective, found

        def microbatch(examples: Examples) -> Gradient:
            grads, found = jax.grad(loss_share, has_aux=True)(model.params, examples)
            return found._replace(grads=grads)

        return self.total(microbatch)
