"""Finds a model's head, the last layer, which maps the body's features to the outputs."""

import re
from typing import NamedTuple

import jax

from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Forward, Model, Task

HEAD = "^head/"


class DenseHead(NamedTuple):
    """A head that computes features @ kernel + bias."""

    kernel: str
    bias: str
    classes: int
    width: int


def check_pattern(name: str, pattern: str) -> None:
    """Refuses an argument that is no regular expression, or an empty one."""
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise UsageError(f"{name}={pattern!r} is not a regular expression: {error}.") from None
    if not pattern:
        raise UsageError(f"{name} is empty. Give a pattern such as {HEAD!r}, or leave it out.")


def head_of(method: str, pattern: str, model: Model) -> set[str]:
    """The names of the head's arrays. A model without both a head and a body is refused."""
    head = {name for name in model.params | model.buffers if re.search(pattern, name)}
    if not 0 < len(head & model.params.keys()) < len(model.params):
        raise UsageError(
            f"{method} needs a model with a body and a head, and head={pattern!r} matches "
            f"{'all' if head else 'none'} of: {', '.join(model.params)}. "
            + ("Choose a model such as mlp." if head else "Name its head in hparams.")
        )
    return head


def dense_head(method: str, pattern: str, context: Context) -> DenseHead:
    """The head, which must be one dense layer on the model's "features"."""

    def traced(task: Task, sample: Examples) -> tuple[Model, Forward]:
        model = task.init(sample.key)
        return model, task.apply(model, sample, train=False)

    model, forward = jax.eval_shape(traced, context.task, context.sample)
    shapes = {
        name: model.params[name].shape
        for name in head_of(method, pattern, model) & model.params.keys()
    }
    width, classes = forward.extras["features"].shape[-1], forward.outputs.shape[-1]
    names = sorted(shapes, key=lambda name: -len(shapes[name]))
    if context.task.kind != "multiclass" or [shapes[n] for n in names] != [
        (width, classes),
        (classes,),
    ]:
        raise UsageError(
            f"{method} needs a multiclass task, whose head is a matrix and a bias on the model's "
            f"{width} features. This task is {context.task.kind}, and its head has {shapes}."
        )
    return DenseHead(names[0], names[1], classes, width)
