"""Scores one model on flat slices of the data, whoever owns them. Nothing pads a client."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fedjax_sim.core import jaxprs, trees
from fedjax_sim.core.task import Examples, Metric, Model, Params, Task
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Column
from fedjax_sim.engine import columns
from fedjax_sim.engine.backend.base import Blockwise
from fedjax_sim.engine.backend.devices import AXIS, Devices
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.scalars import RoundScalars

Statistics = dict[str, np.ndarray]  # for each metric, [examples, ...]

_FEWEST_ROWS, _SLICE_ROWS = 16, 2**13
_TOKEN_WIDTH = 32  # a token id becomes a vector, and counts as this many numbers
_BLOCKS = 12  # of half a slice each, in one call of a model that is evaluated blockwise
_MOST_BLOCKWISE = 2**30  # bytes of all intermediate values in such a call
_MEMORY_SHARE = 0.1  # for the slices of all streams
_MOST_SHARE = 0.5  # for one slice's intermediate values, of which XLA holds only a few at a time


class Slicing(NamedTuple):
    """How the rows go to the devices."""

    run: Callable[..., Tree]
    most: int  # rows on a device in one call
    unit: int = 1  # of which they are a multiple
    streams: int = 1


def score(task: Task, model: Model, examples: Examples) -> dict[str, jax.Array]:
    return _statistics(task, model, _outputs(task, model, examples), examples)


def rows_within(outputs: int, program: Program) -> int:
    """How many examples, and at least one, have that many outputs: logits may be millions each."""
    task, fields = program.task, program.splits["train"].fields

    def forward(key: jax.Array, stored: dict[str, Any]) -> jax.Array:
        return _outputs(
            task, task.init(key), Examples(columns.decode(stored, program.scaling), key)
        )

    stored = {name: column[np.zeros(1, int)] for name, column in fields.items()}
    return max(1, outputs // trees.size(jax.eval_shape(forward, jax.random.key(0), stored)))


def _outputs(task: Task, model: Model, examples: Examples) -> jax.Array:
    return task.apply(model, examples, train=False).outputs


def _statistics(
    task: Task, model: Model, outputs: jax.Array, examples: Examples
) -> dict[str, jax.Array]:
    def statistic(metric: Metric) -> jax.Array:
        own = _outputs(task, model, metric.inputs(examples)) if metric.inputs else outputs
        return metric.statistic(own, examples)

    return {name: statistic(metric) for name, metric in task.metrics.items()}


class GlobalScorer:
    """The statistics of each example under one model. `tiny` is as in the model's Chunking."""

    def __init__(self, program: Program, frozen: Params, devices: Devices, *, tiny: bool) -> None:
        self._task = program.task.with_frozen(frozen)
        self._program, self._devices, self._tiny = program, devices, tiny
        self._one = devices.accelerate(self._plainly)
        self._run_several = self._compile(jax.vmap(self._one, (None, 0, None, None, 0), out_axes=1))
        self._stacked_models = devices.compile(self._global_models)
        x = program.splits["train"].fields["x"]
        tokens = program.scaling is None and x.dtype.kind in "iu"
        inputs = np.prod(x.shape[1:], dtype=int) * (_TOKEN_WIDTH if tokens else 1)
        if program.scaling and program.scaling.resizing:
            inputs = 3 * np.prod(program.scaling.resizing.crop)
        self._rows = int(np.clip(devices.backend.slice_inputs // inputs, _FEWEST_ROWS, _SLICE_ROWS))
        if program.task.batch_statistics == "always":  # then the slice size affects the scores
            self._rows = 256
        fixed = devices.backend.fixed_slices or program.task.batch_statistics == "always"
        self._fewest = self._rows if fixed else _FEWEST_ROWS
        self._block = max(self._rows // 2, _FEWEST_ROWS)
        self._most_rows = 0  # that the outputs allow, for all models together; 0 is no limit
        self.slicing: Slicing | None = None

    def __call__(
        self, model: Model, fields: Mapping[str, Column], scalars: RoundScalars, rows: Any = None
    ) -> Statistics:
        """The statistics of the given rows, or of all."""
        self.slicing = self.slicing or self._choose(model, scalars)
        return self._score(self.slicing, model, fields, scalars, rows)

    def several(
        self, servers: list[Tree], fields: Mapping[str, Column], each: list[RoundScalars], rows: Any
    ) -> list[Statistics]:
        """The statistics of each server's global model, from one pass over the data."""
        scalars = RoundScalars(*map(np.stack, zip(*each, strict=True)))
        model = self._stacked_models(self._task, servers, scalars)
        if self.slicing is None:
            self.slicing = self._choose(jax.tree.map(lambda a: a[0], model), each[0])
        most = max(self._fewest, self._rows // len(servers))  # all models' activations must fit
        most = min(most, max(1, self._most_rows // len(servers))) if self._most_rows else most
        slicing = Slicing(self._run_several, most, streams=self.slicing.streams)
        found = self._score(slicing, model, fields, scalars, rows)
        found = {name: np.moveaxis(one, 1, 0).copy() for name, one in found.items()}
        return [{name: one[at] for name, one in found.items()} for at in range(len(servers))]

    def _global_models(self, task: Task, servers: list[Tree], scalars: RoundScalars) -> Model:
        def model(server: Tree, own: RoundScalars) -> Model:
            context = self._program.context(own, task.frozen)
            return self._program.algorithm.global_model(server, context)

        return jax.vmap(model)(jax.tree.map(lambda *a: jnp.stack(a), *servers), scalars)

    def _choose(self, model: Model, scalars: RoundScalars) -> Slicing:
        """Evaluates in small blocks of rows where that is faster, on as many streams as fit."""
        run, most, unit = self._one, self._rows, 1
        task, sample = self._program.task, jax.eval_shape(self._sample, scalars)
        if self._devices.debug:
            if task.batch_statistics != "always":
                most = min(most, rows_within(self._devices.backend.slice_outputs, self._program))
            return Slicing(self._compile(run), most)
        traced = jax.make_jaxpr(lambda *row: _outputs(task, model, Examples(*row)))(*sample)
        jaxpr = jaxprs.edit(traced.jaxpr, jaxprs.without_widened)
        steps = list(jaxprs.downstream(jaxpr, jaxpr.invars[:-1]))  # not of the key
        row_bytes = 1 + sum(trees.nbytes(jaxprs.abstract(one.outvars)) for one in steps)
        if task.batch_statistics != "always":  # as with very many classes, each row may be large
            fitting = int(_MOST_SHARE * self._devices.memory / row_bytes)
            outputs = trees.size(traced.out_avals)
            self._most_rows = max(1, self._devices.backend.slice_outputs // outputs)
            most = self._rows = min(self._rows, self._most_rows, max(fitting, 1))
            self._fewest = min(self._fewest, most)
        fits = _BLOCKS * self._block * row_bytes <= _MOST_BLOCKWISE
        if fits and (blockwise := self._devices.backend.blockwise_forward(steps)):
            run, most, unit = (
                partial(self._by_blocks, blockwise),
                _BLOCKS * self._block,
                self._block,
            )
        room = int(_MEMORY_SHARE * self._devices.memory / (most * row_bytes))
        return Slicing(self._compile(run), most, unit, max(1, min(self._devices.streams, room)))

    def _sample(self, scalars: RoundScalars) -> tuple[Tree, jax.Array]:
        sample = self._program.context(scalars, {}).sample
        return dict(sample.fields), sample.key

    def _examples(self, stored: dict[str, Any], mask: Any, scalars: RoundScalars) -> Examples:
        fields = columns.decode(stored, self._program.scaling)
        return Examples(fields, self._program.context(scalars, {}).key, mask)

    def _plainly(
        self, task: Task, model: Model, stored: dict[str, Any], mask: Any, scalars: RoundScalars
    ) -> Tree:
        return score(task, model, self._examples(stored, mask, scalars))

    def _by_blocks(
        self,
        blockwise: Blockwise,
        task: Task,
        model: Model,
        stored: dict[str, Any],
        mask: Any,
        scalars: RoundScalars,
    ) -> Tree:
        def forward(block: Tree) -> jax.Array:
            return _outputs(task, model, self._examples(block[0], block[1], scalars))

        shape = (len(mask) // self._block, self._block)
        blocks = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), (stored, mask))
        outputs = blockwise(forward, blocks)
        outputs = outputs.reshape(len(mask), *outputs.shape[2:])
        return _statistics(task, model, outputs, self._examples(stored, mask, scalars))

    def _compile(self, run: Callable[..., Tree]) -> Callable[..., Tree]:
        return self._devices.compile_across(_divided(run, self._devices.mesh), tiny=self._tiny)

    def _score(
        self,
        slicing: Slicing,
        model: Model,
        fields: Mapping[str, Column],
        scalars: RoundScalars,
        rows: Any,
    ) -> Statistics:
        total = len(fields["x"] if rows is None else rows)
        width = min(slicing.most, -(-total // slicing.unit) * slicing.unit) * self._devices.count
        slices: list[Tree] = []
        for first in range(0, total, width):
            wanted = np.arange(first, first + width)
            taken = np.minimum(wanted, total - 1)
            taken = taken if rows is None else rows[taken]
            stored = {name: column[taken] for name, column in fields.items()}
            stream = len(slices) % slicing.streams
            launch = self._devices.backend.launch
            arguments = (self._task, model, stored, wanted < total, scalars)
            slices.append(launch(stream, slicing.run, *arguments))
            # This keeps every stream busy, with only a few slices in flight.
            if (oldest := len(slices) - 1 - 2 * slicing.streams) >= 0:
                slices[oldest] = jax.device_get(slices[oldest])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *slices)


def _divided(run: Callable[..., Tree], mesh: Mesh) -> Callable[..., Tree]:
    """`run`, with a slice of its rows on each device."""
    if mesh.size == 1:
        return run
    whole, divided = PartitionSpec(), PartitionSpec(AXIS)
    specs = (whole, whole, divided, divided, whole)
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=divided, check_vma=False)
