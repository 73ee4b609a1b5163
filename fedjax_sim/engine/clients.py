"""The clients' half of a round, compiled.

It is `vmap` over the lanes of a chunk, a loop over chunks with running sums, and `shard_map` over
devices. The lanes of a chunk loop together to the largest step count among them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Client, Context, Upload, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.task import Examples
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import columns
from fedjax_sim.engine.backend.cpu import panels
from fedjax_sim.engine.backend.cpu.products import SMALL_BATCH
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.precision import in_bfloat16
from fedjax_sim.engine.batches import Route, Walk
from fedjax_sim.engine.plan.layout import Lane
from fedjax_sim.engine.program import Clock, Program

AXIS = "clients"
_SMALL_LEAF = 2**14


class Shared(NamedTuple):
    """The inputs that every device has whole."""

    server: Tree
    clock: Clock
    data: dict[str, columns.Columns]  # by split
    order: Any


class Outcome(NamedTuple):
    """What the cohort's clients produced."""

    uploads: Uploads  # summed over delivered clients, without `each`
    slots: Upload  # leaves [slots, ...]; the message is None unless the algorithm needs each
    examples: Tree  # [devices, capacity, ...]: the table of example state as each device left it


def connect(program: Program, context: Context, server: Tree, lane: Lane, state: Tree) -> Client:
    """A lane's client, with its broadcast and its state."""
    client = context.client(lane.index, lane.size, lane.walks[program.main].steps)
    return replace(client, down=program.algorithm.broadcast(server, client), state=state)


def conclude(program: Program, carry: Tree, client: Client) -> Upload:
    """A client's upload as the server has it once received."""
    upload = program.algorithm.end(carry, client)
    message = program.algorithm.receive(upload.message, replace(client, down=None, state=None))
    metrics = {name: jnp.asarray(value, float) for name, value in upload.metrics.items()}
    return Upload(message, jnp.asarray(upload.weight, float), upload.state, metrics)


def contribution(upload: Upload, delivered: Any, occupied: Any) -> Uploads:
    """One client's term in the running sums."""
    message, metrics = trees.scale(upload.weight, (upload.message, upload.metrics))
    term = Uploads(message, jnp.asarray(upload.weight), jnp.ones((), int), metrics, {})
    # Selected and not multiplied by zero, so that a NaN which never arrives does no harm.
    measured = trees.where(occupied, upload.metrics, trees.zeros_like(upload.metrics))
    return trees.where(delivered, term, trees.zeros_like(term))._replace(measured=measured)


@dataclass(frozen=True, eq=False)
class CompiledCohort:
    """Runs a layout. Call it inside `jax.jit`."""

    program: Program
    chunk_size: int
    mesh: Mesh

    @property
    def _platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def __call__(
        self, shared: Shared, lanes: jax.Array, states: Tree, examples: Tree, ceiling: Any = None
    ) -> Outcome:
        """`ceiling` is the maximum of the lane tables of all trials that run side by side."""
        ceiling = lanes if ceiling is None else ceiling
        if self.mesh.size == 1:
            return self._device(shared, lanes, states, examples, ceiling)

        def device(*args: Any) -> Outcome:
            outcome = self._device(*args)
            return outcome._replace(uploads=lax.psum(outcome.uploads, AXIS))

        whole, divided = PartitionSpec(), PartitionSpec(AXIS)
        return jax.shard_map(
            device,
            mesh=self.mesh,
            in_specs=(whole, divided, divided, whole, divided),
            out_specs=Outcome(whole, divided, divided),  # type: ignore[arg-type]
            check_vma=False,  # users' hooks are written for one client, and know no mesh
        )(shared, lanes, states, examples, ceiling)

    def _device(
        self, shared: Shared, lanes: jax.Array, states: Tree, examples: Tree, ceiling: jax.Array
    ) -> Outcome:
        width, context = self.chunk_size, self.program.context(shared.clock)

        # Traced once, although its shapes are needed before the loop that calls it.
        @partial(jax.jit, inline=True)
        def chunk(
            rows: jax.Array, ceiling: jax.Array, states: Tree, examples: Tree
        ) -> tuple[Uploads, Upload, Tree]:
            bounds = Lane.read(ceiling.max(axis=0)).walks
            run: Any = partial(self._client, shared, context, bounds)
            if width == 1:  # no batching at all: XLA has faster kernels for a single client
                upload, examples = run(*jax.tree.map(lambda a: a[0], (rows, states)), examples)
                upload = jax.tree.map(lambda a: a[None], upload)
            else:
                upload, examples = jax.vmap(run, (0, 0, None), (0, None))(rows, states, examples)
            lane = Lane.read(rows.T)
            terms = jax.vmap(contribution)(upload, lane.delivered > 0, lane.occupied > 0)
            if not self.program.algorithm.needs_each:
                upload = upload._replace(message=None)
            return jax.tree.map(lambda a: a.sum(axis=0), terms), upload, examples

        def cut(tree: Tree, number: Any) -> Tree:
            return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, number * width, width), tree)

        def advance(number: jax.Array, so_far: Outcome) -> Outcome:
            terms, upload, examples = chunk(
                *cut((lanes, ceiling, so_far.slots.state), number), so_far.examples
            )
            slots = jax.tree.map(
                lambda all, new: lax.dynamic_update_slice_in_dim(all, new, number * width, 0),
                so_far.slots,
                upload,
            )
            return Outcome(trees.add(so_far.uploads, terms), slots, examples)

        terms, upload, _ = jax.eval_shape(chunk, *cut((lanes, ceiling, states), 0), examples)
        slots = jax.tree.map(lambda a: jnp.zeros((len(lanes), *a.shape[1:]), a.dtype), upload)
        outcome = Outcome(trees.zeros_like(terms), slots._replace(state=states), examples)
        occupied_chunks = Lane.read(ceiling.T).occupied[::width].sum()
        outcome = lax.fori_loop(0, occupied_chunks, advance, outcome)
        return outcome._replace(examples=jax.tree.map(lambda a: a[None], outcome.examples))

    def _client(
        self,
        shared: Shared,
        context: Context,
        bounds: tuple[Walk, ...],
        row: jax.Array,
        state: Tree,
        examples: Tree,
    ) -> tuple[Upload, Tree]:
        lane = Lane.read(row)
        client = connect(self.program, context, shared.server, lane, state)
        carry = None
        for route, walk, bound in zip(self.program.routes, lane.walks, bounds, strict=True):
            step = partial(self._step, shared, client, route, walk, bound)
            carry = route.one.begin(carry, client)
            if (
                self._platform == "cpu"
                and route.largest_batch <= SMALL_BATCH
                and not route.one.per_example
            ):
                carry = panels.split(carry)
            carry, examples = lax.fori_loop(0, bound.steps, step, (carry, examples))
            carry = panels.joined(carry)
        return conclude(self.program, carry, client), examples

    def _step(
        self,
        shared: Shared,
        client: Client,
        route: Route,
        walk: Walk,
        bound: Walk,
        number: jax.Array,
        so_far: tuple[Tree, Tree],
    ) -> tuple[Tree, Tree]:
        carry, table = so_far
        width = route.microbatch
        epoch = lax.div(number, walk.steps_per_epoch.astype(number.dtype))
        done = (number - epoch * walk.steps_per_epoch) * walk.batch
        size = jnp.minimum(walk.batch, walk.drawn - done)
        active = number < walk.steps

        def microbatch(part: Any) -> tuple[Examples, jax.Array]:
            wanted = part * width + jnp.arange(width)
            own = done + jnp.minimum(wanted, size - 1)  # padding repeats the last real example
            if route.shuffled:
                own = columns.take(shared.order, walk.order + epoch * walk.size + own)
            stored = columns.gather(shared.data[route.one.split], walk.first + own)
            # A microbatch past the end keeps one row, so that its means stay finite.
            mask = wanted < jnp.maximum(size, part * width + 1)
            return self.program.examples(route, stored, client, number, part, mask=mask), own

        def total(function: Callable[[Examples], Tree]) -> Tree:
            if route.largest_batch <= width:
                return function(microbatch(0)[0])
            term = jax.jit(lambda part: function(microbatch(part)[0]), inline=True)

            def add(part: jax.Array, so_far: Tree) -> Tree:
                return trees.where(part * width < size, trees.add(so_far, term(part)), so_far)

            zeros = trees.zeros_like(jax.eval_shape(term, 0))
            return lax.fori_loop(0, (bound.batch + width - 1) // width, add, zeros)

        narrow = self.program.training.compute_dtype == "bfloat16" and not route.one.diagnostic
        step = backend_for(self._platform).accelerate(panels.by_panel(route.one.step))
        step = in_bfloat16(step) if narrow else step
        if route.one.per_example:
            examples, own = microbatch(0)
            rows = walk.state + own
            examples = replace(examples, state=jax.tree.map(lambda a: columns.take(a, rows), table))
            new, written = step(carry, examples, client)
            rows = jnp.where(active & examples.mask, rows, jnp.iinfo(rows.dtype).max)
            table = jax.tree.map(lambda a, values: _scatter(a, rows, values), table, written)
        else:
            batch = Batch(self.program.task, size, total)
            new = step(carry, batch, client)
        return trees.where(_after_small_leaves(active, new), new, carry), table


def _after_small_leaves(active: jax.Array, new: Tree) -> jax.Array:
    """`active`, made to depend on a step's small results, such as the first layer's bias.

    XLA updates a large weight in place only if every read of it provably comes first, and
    otherwise copies it in every step. Those results end the backward pass, so this is the proof.
    """
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(new)]
    if all(leaf.size <= _SMALL_LEAF for leaf in leaves):
        return active
    firsts = [a.ravel()[0] for a in leaves if 0 < a.size <= _SMALL_LEAF and a.dtype == "float32"]
    probe = sum(firsts, jnp.zeros(()))
    return active & ~((probe < 0) & (probe > 0))  # never both, but XLA does not work that out


@jax.custom_batching.custom_vmap
def _scatter(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return table.at[rows].set(values.astype(table.dtype), mode="drop")


@_scatter.def_vmap
def _scatter_lanes(
    lanes: int, batched: list[bool], table: jax.Array, rows: jax.Array, values: jax.Array
) -> tuple[jax.Array, bool]:
    """Lanes own disjoint rows, so they write to one table. `vmap` would copy it for each."""
    if batched[0]:  # trials, which do have a table each
        axes = [0 if has_lanes else None for has_lanes in batched]
        return jax.vmap(_scatter.fun, axes)(table, rows, values), True
    rows, values = (
        array if has_lanes else jnp.broadcast_to(array, (lanes, *array.shape))
        for array, has_lanes in zip((rows, values), batched[1:], strict=True)
    )
    return _scatter(table, rows, values), False
