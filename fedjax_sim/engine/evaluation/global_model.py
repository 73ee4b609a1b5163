"""Scores one model on flat slices of the data, whoever owns them. Nothing pads a client."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fedjax_sim.core import jaxprs, trees
from fedjax_sim.core.task import Examples, Model, Task
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Column
from fedjax_sim.engine import columns
from fedjax_sim.engine.backend.cpu import blockwise, spectral, streams
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.rewriting import rewritten
from fedjax_sim.engine.clients import AXIS
from fedjax_sim.engine.program import Clock, Program

Statistics = dict[str, np.ndarray]  # for each metric, [examples, ...]

_SLICE_INPUTS = {"cpu": 2**16}  # input numbers scored at once; the CPU's caches like few
_SLICE_INPUTS_ELSEWHERE = 2**20
_FEWEST_ROWS, _SLICE_ROWS = 16, 2**13
_TOKEN_WIDTH = 32  # a token id becomes a vector, and counts as this many numbers
_PIECES = 12  # of half a slice each, in one call of a staged model
_MOST_STAGED = 2**30  # bytes of all intermediate values in such a call
_MEMORY_SHARE = 0.1  # for the slices of all streams


class _Slicing(NamedTuple):
    """How the rows go to the devices."""

    run: Callable[..., Tree]
    most: int  # rows on a device in one call
    unit: int = 1  # of which they are a multiple
    streams: int = 1


def score(task: Task, model: Model, examples: Examples) -> dict[str, jax.Array]:
    return _statistics(task, _outputs(task, model, examples), examples)


def _outputs(task: Task, model: Model, examples: Examples) -> jax.Array:
    return task.apply(model, examples, train=False).outputs


def _statistics(task: Task, outputs: jax.Array, examples: Examples) -> dict[str, jax.Array]:
    return {name: metric.statistic(outputs, examples) for name, metric in task.metrics.items()}


class GlobalScorer:
    """The statistics of each example under one model."""

    def __init__(self, program: Program, devices: Devices) -> None:
        self._program, self._devices = program, devices
        self._fast = devices.platform == "cpu" and not devices.debug
        self._one = backend_for("cpu").accelerate(self._plainly) if self._fast else self._plainly
        self._run_several = self._compile(jax.vmap(self._one, (0, None, None, 0), out_axes=1))
        self._stack = devices.compile(lambda *trees: jax.tree.map(lambda *a: jnp.stack(a), *trees))
        x = program.splits["train"].fields["x"]
        tokens = program.scaling is None and x.dtype.kind in "iu"
        inputs = np.prod(x.shape[1:], dtype=int) * (_TOKEN_WIDTH if tokens else 1)
        budget = _SLICE_INPUTS.get(devices.platform, _SLICE_INPUTS_ELSEWHERE)
        self._rows = int(np.clip(budget // inputs, _FEWEST_ROWS, _SLICE_ROWS))
        if program.task.batch_statistics == "always":  # then the slice size affects the scores
            self._rows = 256
        fixed = devices.platform == "cpu" or program.task.batch_statistics == "always"
        self._fewest = self._rows if fixed else _FEWEST_ROWS
        self._piece = max(self._rows // 2, _FEWEST_ROWS)
        self._slicing: _Slicing | None = None

    def __call__(
        self, model: Model, fields: Mapping[str, Column], clock: Clock, rows: Any = None
    ) -> Statistics:
        """The statistics of the given rows, or of all."""
        self._slicing = self._slicing or self._choose(model, clock)
        return self._score(self._slicing, model, fields, clock, rows)

    def several(
        self, models: list[Model], fields: Mapping[str, Column], clocks: list[Clock], rows: Any
    ) -> list[Statistics]:
        """Each model's statistics, from one pass over the data."""
        model, clock = self._stack(*zip(models, clocks, strict=True))
        most = max(self._fewest, self._rows // len(models))  # all models' activations must fit
        found = self._score(_Slicing(self._run_several, most), model, fields, clock, rows)
        return [{name: one[:, at] for name, one in found.items()} for at in range(len(models))]

    def _choose(self, model: Model, clock: Clock) -> _Slicing:
        """Stages a model that gains by it and cannot tell, and uses the streams that fit."""
        run, most, unit = self._one, self._rows, 1
        if not self._fast:
            return _Slicing(self._compile(run), most)
        task, sample = self._program.task, jax.eval_shape(self._sample, clock)
        traced = jax.make_jaxpr(lambda *row: _outputs(task, model, Examples(*row)))(*sample)
        steps = list(jaxprs.downstream(traced.jaxpr, traced.jaxpr.invars[:-1]))  # not of the key
        row_bytes = 1 + sum(trees.nbytes(jaxprs.abstract(one.outvars)) for one in steps)
        fits = _PIECES * self._piece * row_bytes <= _MOST_STAGED
        if fits and blockwise.is_worthwhile(steps) and all(map(spectral.is_stable, steps)):
            run, most, unit = self._staged, _PIECES * self._piece, self._piece
        room = int(_MEMORY_SHARE * self._devices.memory / (most * row_bytes))
        return _Slicing(self._compile(run), most, unit, max(1, min(self._devices.streams, room)))

    def _sample(self, clock: Clock) -> tuple[Tree, jax.Array]:
        sample = self._program.context(clock).sample
        return dict(sample.fields), sample.key

    def _examples(self, stored: dict[str, Any], mask: Any, clock: Clock) -> Examples:
        fields = columns.decode(stored, self._program.scaling)
        return Examples(fields, self._program.context(clock).key, mask)

    def _plainly(self, model: Model, stored: dict[str, Any], mask: Any, clock: Clock) -> Tree:
        return score(self._program.task, model, self._examples(stored, mask, clock))

    def _staged(self, model: Model, stored: dict[str, Any], mask: Any, clock: Clock) -> Tree:
        def forward(piece: Tree) -> jax.Array:
            return _outputs(self._program.task, model, self._examples(piece[0], piece[1], clock))

        shape = (len(mask) // self._piece, self._piece)
        pieces = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), (stored, mask))
        outputs = blockwise.map_blocks(
            rewritten(forward, (spectral.fourier_transforms, *backend_for("cpu").rules)), pieces
        )
        outputs = outputs.reshape(len(mask), *outputs.shape[2:])
        return _statistics(self._program.task, outputs, self._examples(stored, mask, clock))

    def _compile(self, run: Callable[..., Tree]) -> Callable[..., Tree]:
        return self._devices.compile_across(_divided(run, self._devices.mesh))

    def _score(
        self, slicing: _Slicing, model: Model, fields: Mapping[str, Column], clock: Clock, rows: Any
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
            slices.append(streams.launch(stream, slicing.run, model, stored, wanted < total, clock))
            # This keeps every stream busy, with only a few slices in flight.
            if (oldest := len(slices) - 1 - 2 * slicing.streams) >= 0:
                slices[oldest] = jax.device_get(slices[oldest])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *slices)


def _divided(run: Callable[..., Tree], mesh: Mesh) -> Callable[..., Tree]:
    """`run`, with a slice of its rows on each device."""
    if mesh.size == 1:
        return run
    whole, divided = PartitionSpec(), PartitionSpec(AXIS)
    specs = (whole, divided, divided, whole)
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=divided, check_vma=False)
