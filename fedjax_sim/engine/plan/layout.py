"""Lays a round's plan out in the fixed shapes that the compiled round takes.

A slot is a place for one client. Slots run by device or stream, then by chunk, then by lane.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.batches import BatchPlan
from fedjax_sim.engine.columns import aligned
from fedjax_sim.engine.program import Program

_SMALL_TABLE = 2**18  # entries; a table up to this size is simply made for the worst case
_SMALL_DATA = 2**12  # rows; the same for a table of examples


class Lane(NamedTuple):
    """One slot's row of the lane table."""

    occupied: Any
    delivered: Any
    index: Any
    size: Any
    batch_plans: tuple[BatchPlan, ...]  # one for each pass

    @classmethod
    def read(cls, row: Any) -> "Lane":
        """From a row of the table, or from its transpose for many slots at once."""
        head, width = len(cls._fields) - 1, len(BatchPlan._fields)
        starts = range(head, len(row), width)
        batch_plans = tuple(BatchPlan._make(row[at + i] for i in range(width)) for at in starts)
        return cls(row[0], row[1], row[2], row[3], batch_plans)


class Capacity(NamedTuple):
    """The lengths of a round's tables. Rounds that agree in these share a compilation."""

    chunks: int  # on each device or stream
    order: int  # entries in the table of shuffled epochs
    examples: int  # rows in the cohort's table of example state
    data: tuple[int, ...]  # for each streamed split, rows in the cohort's table of examples


class ExampleRows(NamedTuple):
    """Where each row of the cohort's table of example state comes from and goes, [capacity]."""

    index: Any  # its row in the split
    share: Any  # the device or stream that runs its client
    keep: Any  # false for padding, and for a client whose update does not arrive


class Layout(NamedTuple):
    """A plan as tables of fixed shapes."""

    lanes: np.ndarray  # int32 [slots, columns]: Lane's fields, in one array for one transfer
    order: np.ndarray  # int32 [capacity]: every client's shuffled epochs, end to end
    slots: np.ndarray  # [cohort]: the slot of each client of the plan
    batch_plans: tuple[BatchPlan, ...]  # for each pass, in the plan's order
    example_rows: ExampleRows | None
    capacity: Capacity


class Arranger:
    """Makes layouts. A layout is a function of its plan, so a resumed run rounds as it would have.

    Each table has a length that suits the usual cohort, doubled as often as a plan needs.

    Args:
        program: Gives each client's batches.
        cohort: The usual number of clients in a plan.
        chunk_size: The lanes of a chunk.
        shares: The devices or streams among which chunks are dealt.
        streamed: The splits of which a round gets only its cohort's examples.
    """

    def __init__(
        self,
        program: Program,
        cohort: int,
        chunk_size: int,
        shares: int,
        streamed: Sequence[str] = (),
    ) -> None:
        self._program, self._cohort, self._streamed = program, cohort, streamed
        self._chunk_size, self._shares = chunk_size, shares
        self._usual = cache(self._usual_capacity)

    def capacity(self, plans: Iterable[Plan], cohort: int | None = None) -> Capacity:
        """One capacity with room for all these plans. `cohort` overrides the usual one."""
        needs = [self._needs(plan.clients, self._batch_plans(plan)) for plan in plans]
        return self._room_for(np.max(needs, axis=0).tolist(), cohort or self._cohort)

    def arrange(
        self, plan: Plan, seed: int, round: int, capacity: Capacity | None = None
    ) -> Layout:
        """The layout of a plan. Its clients are grouped and dealt alike in any `capacity`."""
        program, clients, batch_plans = self._program, plan.clients, self._batch_plans(plan)
        capacity = capacity or self._room_for(self._needs(clients, batch_plans), self._cohort)
        order = self._shuffle(batch_plans, clients, seed, round, capacity.order)
        work = np.zeros(len(clients), np.int64)
        for position, route in enumerate(program.routes):
            batches = batch_plans[position]
            work += batches.steps * -(-batches.batch // route.microbatch)
            if route.pass_.split in self._streamed:  # whose table holds only the cohort's examples
                batches = batches._replace(first=_starts(route.split.sizes[clients]))
            if route.pass_.per_example:
                batches = batches._replace(state=_starts(route.split.sizes[clients]))
            batch_plans[position] = batches
        slots = self._deal(work, capacity.chunks)

        lane: tuple[Any, ...] = (1, plan.delivered, clients, program.splits["train"].sizes[clients])
        # An empty slot takes no steps, and has sizes of 1 so that nothing divides by zero.
        idle = BatchPlan(first=0, size=1, drawn=1, batch=1, steps=0)
        empty = np.array((0, 0, 0, 1, *idle * len(batch_plans)), np.int32)
        lanes = np.tile(empty, (self._shares * capacity.chunks * self._chunk_size, 1))
        for column, values in zip(lanes.T, itertools.chain(lane, *batch_plans), strict=True):
            column[slots] = values
        rows = self._example_rows(plan, slots, capacity)
        return Layout(lanes, order, slots, tuple(batch_plans), rows, capacity)

    def _batch_plans(self, plan: Plan) -> list[BatchPlan]:
        found = [route.plan_batches(plan.clients) for route in self._program.routes]
        found[self._program.main] = found[self._program.main]._replace(steps=plan.steps)
        return found

    def _needs(self, clients: np.ndarray, batch_plans: list[BatchPlan]) -> list[int]:
        """The least length of each table, in Capacity's order. Tables of rows keep one spare."""
        program, split = self._program, self._program.example_split
        passes = zip(program.routes, batch_plans, strict=True)
        order = sum((one.epochs * one.size).sum() for route, one in passes if route.shuffled)
        examples = 0 if split is None else split.sizes[clients].sum()
        data = [program.splits[name].sizes[clients].sum() for name in self._streamed]
        return [self._chunks(len(clients)), *(1 + int(n) for n in (order, examples, *data))]

    def _chunks(self, cohort: int) -> int:
        return max(1, math.ceil(cohort / (self._chunk_size * self._shares)))

    def _room_for(self, needs: list[int], cohort: int) -> Capacity:
        chunks, order, examples, *data = (
            usual << ((needed - 1) // usual).bit_length()
            for usual, needed in zip(self._usual(cohort), needs, strict=True)
        )
        return Capacity(chunks, order, examples, tuple(data))

    def _usual_capacity(self, cohort: int) -> list[int]:
        program, split = self._program, self._program.example_split
        order = np.zeros(program.population.num_clients, np.int64)
        for route in program.routes:
            if route.shuffled:
                order[route.split.sizes > 0] += route.everyone.epochs * route.everyone.size
        return [
            self._chunks(cohort),
            _rows(order, cohort, 4, _SMALL_TABLE),
            1 if split is None else _rows(split.sizes, cohort, 4, _SMALL_TABLE),
            # These go to the device in every round, so they have less room to spare.
            *(_rows(program.splits[name].sizes, cohort, 2, _SMALL_DATA) for name in self._streamed),
        ]

    def _deal(self, work: np.ndarray, room: int) -> np.ndarray:
        """Each client's slot. Clients of like work form a chunk, for the least busy share."""
        width, turns = self._chunk_size, self._chunks(len(work))
        order = np.argsort(-work, kind="stable")
        places, free = [], [(0, 0, share) for share in range(self._shares)]
        for longest in work[order[::width]].tolist():
            load, turn, share = heapq.heappop(free)
            places.append(share * room + turn)
            if turn + 1 < turns:
                heapq.heappush(free, (load + longest, turn + 1, share))
        slots = np.empty(len(work), np.int64)
        firsts = np.array(places, np.int64)[:, None] * width
        slots[order] = (firsts + np.arange(width)).ravel()[: len(work)]
        return slots

    def _shuffle(
        self, batch_plans: list[BatchPlan], clients: np.ndarray, seed: int, round: int, room: int
    ) -> np.ndarray:
        """The order table. Notes in `batch_plans` where each client's part of it begins."""
        order, used = aligned((room,), np.int32), 0
        for position, route in enumerate(self._program.routes):
            if route.shuffled:
                batches = batch_plans[position]
                epochs, sizes = batches.epochs, batches.size
                batch_plans[position] = batches._replace(order=used + _starts(epochs * sizes))
                owner = np.repeat(np.arange(len(clients)), epochs)
                epoch = np.arange(len(owner)) - _starts(epochs)[owner]
                name = route.pass_.name
                shuffled = keys.shuffles(seed, round, name, clients[owner], epoch, sizes[owner])
                order[used : used + len(shuffled)] = shuffled
                used += len(shuffled)
        order[used:] = 0
        return order

    def _example_rows(
        self, plan: Plan, slots: np.ndarray, capacity: Capacity
    ) -> ExampleRows | None:
        if (split := self._program.example_split) is None:
            return None
        sizes, shares = split.sizes[plan.clients], slots // (capacity.chunks * self._chunk_size)
        found = (split.rows(plan.clients), shares.repeat(sizes), plan.delivered.repeat(sizes))
        return ExampleRows(*(np.pad(one, (0, capacity.examples - len(one))) for one in found))


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each of some pieces begins when they lie end to end."""
    return np.cumsum(lengths) - lengths


def _rows(needs: np.ndarray, cohort: int, margin: int, small: int) -> int:
    """Rows for the neediest cohort, unless that is over `small` and `margin` times the mean's."""
    worst = int(np.sort(needs)[::-1][: 2 * cohort].sum())
    mean = math.ceil(cohort * needs.sum() / max(1, np.count_nonzero(needs)))
    return 1 + min(worst, max(margin * mean, small))
