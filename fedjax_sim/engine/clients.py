"""The clients' phase of a round.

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
from jax.sharding import PartitionSpec

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Unweighted, Upload, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.task import Params
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import columns, loops
from fedjax_sim.engine.backend.devices import AXIS, Devices
from fedjax_sim.engine.backend.precision import in_bfloat16
from fedjax_sim.engine.batches import BatchPlan, Route
from fedjax_sim.engine.factors import sums, uploads
from fedjax_sim.engine.factors.training import FactoredPass, may_pay
from fedjax_sim.engine.feed import Feed
from fedjax_sim.engine.inputs import Limits, Room
from fedjax_sim.engine.plan.layout import Lane
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.state.stores import Rows

_SMALL_LEAF = 2**14


class Shared(NamedTuple):
    """The inputs that every device has whole."""

    server: Tree
    scalars: RoundScalars
    data: dict[str, columns.Columns]  # by split
    frozen: Params  # outside the lanes' axis, so that a chunk shares each product with them
    fields: dict[str, Any]  # the plan's
    order: Any
    room: Room
    limits: Limits | None  # with them, the phase can be differentiated in reverse mode


class Outcome(NamedTuple):
    """What the cohort's clients produced."""

    uploads: Uploads  # summed over delivered clients, without `each`
    slots: Upload  # leaves [slots, ...]; the message is None unless the algorithm needs each
    examples: Tree  # [devices, capacity, ...]: the table of example state as each device left it


def connect(program: Program, context: Context, server: Tree, lane: Lane, state: Tree) -> Client:
    """A lane's client, with its broadcast and its state."""
    steps = lane.batch_plans[program.main].steps
    client = context.client(lane.index, lane.size, steps, lane.place)
    return replace(client, down=program.algorithm.broadcast(server, client), state=state)


def receive(program: Program, upload: Upload, client: Client) -> Upload:
    """A client's upload as the server has it once received."""
    message = program.algorithm.receive(upload.message, replace(client, down=None, state=None))
    metrics = {name: jnp.asarray(value, float) for name, value in upload.metrics.items()}
    return Upload(message, jnp.asarray(upload.weight, float), upload.state, metrics)


def weighted(weight: Any, message: Tree) -> Tree:
    """`weight * message`, but for the pieces that are `Unweighted`."""

    def is_plain(node: Tree) -> bool:
        return isinstance(node, Unweighted)

    return jax.tree.map(lambda n: n if is_plain(n) else weight * n, message, is_leaf=is_plain)


def contribution(upload: Upload, delivered: Any, occupied: Any) -> Uploads:
    """One client's term in the running sums."""
    message, metrics = weighted(upload.weight, (upload.message, upload.metrics))
    term = Uploads(message, jnp.asarray(upload.weight), jnp.ones((), int), metrics, {})
    # Selected and not multiplied by zero, so that a NaN which never arrives does no harm.
    measured = trees.where(occupied, upload.metrics, trees.zeros_like(upload.metrics))
    return trees.where(delivered, term, trees.zeros_like(term))._replace(measured=measured)


@dataclass(frozen=True, eq=False)
class ClientsPhase:
    """Trains the clients of a layout. It is a pure function, to be called inside `jax.jit`."""

    program: Program
    chunk_size: int
    devices: Devices
    inner_steps: int = 1  # as in Chunking

    def __call__(
        self, shared: Shared, lanes: jax.Array, states: Rows, examples: Rows | None, ceiling: Any
    ) -> Outcome:
        """
        Args:
            shared: The server's state, the round's numbers and the data.
            lanes: The lane table.
            states: The clients' state, by slot.
            examples: The cohort's table of example state, if the algorithm keeps any.
            ceiling: The maximum of the lane tables of all trials under one `vmap`, or None. Loops
                run to its counts, which all trials share.
        """
        table = None if examples is None else examples.gather()
        arguments = (shared, lanes, states, table, lanes if ceiling is None else ceiling)
        if self.devices.count == 1:
            return self._device(*arguments)

        def device(*args: Any) -> Outcome:
            outcome = self._device(*args)
            return outcome._replace(uploads=lax.psum(outcome.uploads, AXIS))

        whole, divided = PartitionSpec(), PartitionSpec(AXIS)
        return jax.shard_map(
            device,
            mesh=self.devices.mesh,
            in_specs=(whole, divided, Rows(whole, divided), whole, divided),
            out_specs=Outcome(whole, divided, divided),  # type: ignore[arg-type]
            check_vma=False,  # users' hooks are written for one client, and know no mesh
        )(*arguments)

    def _device(
        self, shared: Shared, lanes: jax.Array, states: Rows, examples: Tree, ceiling: jax.Array
    ) -> Outcome:
        width = self.chunk_size
        context = self.program.context(shared.scalars, shared.frozen, shared.fields)

        # Traced once, although its shapes are needed before the loop that calls it.
        @partial(jax.jit, inline=True)
        def chunk(
            number: jax.Array, examples: Tree
        ) -> tuple[Uploads, uploads.Pending, Upload, Tree]:
            rows, most, index = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, number * width, width),
                (lanes, ceiling, states.index),
            )
            own = Rows(states.table, index).gather()
            bounds = Lane.read(most.max(axis=0)).batch_plans
            run: Any = partial(self._client, shared, context, bounds)
            if width == 1:  # no batching at all: XLA has faster kernels for a single client
                sent, examples = run(*jax.tree.map(lambda a: a[0], (rows, own)), examples)
                sent = jax.tree.map(lambda a: jnp.asarray(a)[None], sent)
            else:
                sent, examples = jax.vmap(run, (0, 0, None), (0, None))(rows, own, examples)
            (upload, deferred), lane = sent, Lane.read(rows.T)
            delivered = lane.delivered > 0
            terms = jax.vmap(contribution)(upload, delivered, lane.occupied > 0)
            terms = jax.tree.map(lambda a: a.sum(axis=0), terms)
            pending = uploads.Pending(
                deferred, upload.weight, delivered, bounds[self.program.main].steps
            )
            if not self.program.algorithm.needs_each:
                upload = upload._replace(message=None)
            return terms._replace(sum=pending.in_full_shapes(terms.sum)), pending, upload, examples

        def advance(number: jax.Array, so_far: Outcome) -> Outcome:
            terms, pending, upload, examples = chunk(number.astype(jnp.int32), so_far.examples)
            slots = jax.tree.map(
                lambda all, new: lax.dynamic_update_slice_in_dim(all, new, number * width, 0),
                so_far.slots,
                upload,
            )
            total = trees.add(so_far.uploads, terms)
            summed = pending.add_to(total.sum, shared.server, self.devices.backend.history_block)
            return Outcome(total._replace(sum=summed), slots, examples)

        occupied_chunks = Lane.read(ceiling.T).occupied[::width].sum(dtype=jnp.int32)
        terms, _, upload, _ = jax.eval_shape(chunk, occupied_chunks, examples)
        slots = jax.tree.map(lambda a: jnp.zeros((len(lanes), *a.shape[1:]), a.dtype), upload)
        limit = len(lanes) // width if shared.limits else None
        outcome = loops.loop(
            occupied_chunks, limit, advance, Outcome(trees.zeros_like(terms), slots, examples)
        )
        return outcome._replace(examples=jax.tree.map(lambda a: a[None], outcome.examples))

    def _client(
        self,
        shared: Shared,
        context: Context,
        bounds: tuple[BatchPlan, ...],
        row: jax.Array,
        state: Tree,
        examples: Tree,
    ) -> tuple[tuple[Upload, uploads.Deferred], Tree]:
        program, lane, algorithm = self.program, Lane.read(row), self.program.algorithm
        server, hparams, state = _guarded(shared, lane, (shared.server, context.hparams, state))
        client = connect(program, replace(context, hparams=hparams), server, lane, state)
        carry = None
        for position, (route, bound) in enumerate(zip(program.routes, bounds, strict=True)):
            carry = route.pass_.begin(jax.tree.map(sums.whole, carry), client)
            carry, examples = self._pass(shared, client, lane, position, bound, (carry, examples))

        def end(carry: Tree) -> Upload:
            return receive(program, algorithm.end(carry, client), client)

        return uploads.finish(end, carry, server, summed=not algorithm.needs_each), examples

    def _pass(
        self,
        shared: Shared,
        client: Client,
        lane: Lane,
        position: int,
        bound: BatchPlan,
        start: tuple[Tree, Tree],
    ) -> tuple[Tree, Tree]:
        """A pass's carry, which may hold Sums, and the table of example state after its steps."""
        route, (carry, table) = self.program.routes[position], start
        step = partial(self._step, shared, client, lane, position, bound)

        def takes(number: jax.Array, new: Tree) -> jax.Array:
            return _after_small_leaves(number < lane.batch_plans[position].steps, new)

        def plain(number: jax.Array, so_far: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            new, table = step(self._local_step(shared, route), number, *so_far)
            return trees.where(takes(number, new), new, so_far[0]), table

        def as_written(number: jax.Array, carry: Tree) -> Tree:
            return step(route.pass_.step, number, carry, None)[0]

        is_main = position == self.program.main
        limit = shared.limits.steps[position] if shared.limits else None
        loop = partial(loops.loop, bound.steps, limit, inner=self.inner_steps if is_main else 1)
        room = shared.room.steps + -shared.room.steps % self.inner_steps  # whole inner loops
        if is_main and self._allows_factors(shared) and may_pay(carry, room, route.largest_batch):
            pass_ = FactoredPass(as_written, carry, room, self.devices.backend)
            if pass_.keeps_types:
                return pass_.train(loop, bound.steps, takes), table
        return loop(plain, start)

    def _allows_factors(self, shared: Shared) -> bool:
        program = self.program
        # In bfloat16, a product is defined by how the client's own matrix rounds.
        narrow = program.training.compute_dtype == "bfloat16"
        return not (shared.limits or narrow or program.routes[program.main].pass_.per_example)

    def _step(
        self,
        shared: Shared,
        client: Client,
        lane: Lane,
        position: int,
        bound: BatchPlan,
        step: Callable[..., Tree],
        number: jax.Array,
        carry: Tree,
        table: Tree,
    ) -> tuple[Tree, Tree]:
        """The carry after `step` on a batch, even one past the lane's last, and the table."""
        route, batches = self.program.routes[position], lane.batch_plans[position]
        source = (shared.data[route.pass_.split], shared.order, batches, bound.batch)
        feed = Feed(self.program, route, client, *source, bool(shared.limits))
        if route.pass_.per_example:
            examples, own = feed.microbatches(number)[1](0)
            rows = batches.state + own
            present = _guarded(shared, lane, jax.tree.map(lambda a: columns.take(a, rows), table))
            new, written = step(carry, replace(examples, state=present), client)
            active = number < batches.steps
            rows = jnp.where(active & examples.mask, rows, jnp.iinfo(rows.dtype).max)
            scatter = _scatter if self.chunk_size == 1 else _scatter_from_lanes
            table = jax.tree.map(lambda a, values: scatter(a, rows, values), table, written)
        else:
            new = step(carry, route.unpadded(feed.batch(number)), client)
        return new, table

    def _local_step(self, shared: Shared, route: Route) -> Callable[..., Tree]:
        """A pass's step with the platform's kernel rewrites, in the precision that is asked for."""
        backend, step = self.devices.backend, route.pass_.step
        narrow = self.program.training.compute_dtype == "bfloat16" and not route.pass_.diagnostic
        if not shared.limits:
            trains = route is self.program.routes[self.program.main] and not narrow
            step = (backend.accelerate_training if trains else backend.accelerate)(step)
        return in_bfloat16(step) if narrow else step


def _guarded(shared: Shared, lane: Lane, inputs: Tree) -> Tree:
    """A lane's inputs, to which a gradient flows back only if the lane's update is delivered.

    The results of other lanes are dropped and may be NaN, as in an empty lane that divides by its
    zero steps. Their gradients would then be zero times NaN.
    """
    if not shared.limits:
        return inputs

    def guard(leaf: jax.Array) -> jax.Array:
        real = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jnp.where(lane.delivered > 0, leaf, lax.stop_gradient(leaf)) if real else leaf

    return jax.tree.map(guard, inputs)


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


def _scatter(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return table.at[rows].set(values.astype(table.dtype), mode="drop")


_scatter_from_lanes = jax.custom_batching.custom_vmap(_scatter)


@_scatter_from_lanes.def_vmap
def _into_one_table(
    lanes: int, batched: list[bool], table: jax.Array, rows: jax.Array, values: jax.Array
) -> tuple[jax.Array, bool]:
    """Lanes own disjoint rows, so they write to one table. `vmap` would copy it for each.

    The result is a plain scatter, so an outer `vmap` over trials does give each its own table.
    """
    rows, values = (
        array if has_lanes else jnp.broadcast_to(array, (lanes, *array.shape))
        for array, has_lanes in zip((rows, values), batched[1:], strict=True)
    )
    return _scatter(table, rows, values), False
