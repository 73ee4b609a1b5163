"""Lays plans out in the fixed shapes that the compiled round takes, many rounds at a time.

A slot is a place for one client. Slots run by device or stream, then by chunk, then by lane.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.alignment import aligned
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.batches import BatchPlan
from fedjax_sim.engine.program import Program

_SMALL_TABLE = 2**18  # entries; a table up to this size is simply made for the worst case
_SMALL_DATA = 2**12  # rows; the same for a table of examples


class Lane(NamedTuple):
    """One slot's row of the lane table."""

    occupied: Any
    delivered: Any
    index: Any
    size: Any
    place: Any  # its position in the plan
    batch_plans: tuple[BatchPlan, ...]  # one for each pass

    @classmethod
    def read(cls, row: Any) -> "Lane":
        """From a row of the table, or from its transpose for many slots at once."""
        head, width = len(cls._fields) - 1, len(BatchPlan._fields)
        starts = range(head, len(row), width)
        batch_plans = tuple(BatchPlan._make(row[at + i] for i in range(width)) for at in starts)
        return cls(row[0], row[1], row[2], row[3], row[4], batch_plans)


class Capacity(NamedTuple):
    """The lengths of a round's tables. Rounds that agree in these share a compilation."""

    chunks: int  # on each device or stream
    order: int  # entries in the table of shuffled epochs
    examples: int  # rows in the cohort's table of example state
    steps: int  # of any one client, in the pass named "train"
    data: tuple[int, ...]  # for each streamed split, rows in the cohort's table of examples


class ExampleRows(NamedTuple):
    """Where each row of the cohort's table of example state comes from and goes, [capacity]."""

    index: Any  # its row in the split
    share: Any  # the device or stream that runs its client
    keep: Any  # false for padding, and for a client whose update does not arrive


class Layout(NamedTuple):
    """The plans of some rounds as tables of fixed shapes. From `one`, a table has no round axis."""

    lanes: np.ndarray  # int32 [rounds, slots, columns]: Lane's fields, for one transfer
    order: np.ndarray  # int32 [rounds, capacity]: every client's shuffled epochs, end to end
    example_rows: ExampleRows | None
    capacity: Capacity
    plans: Sequence[Plan]  # of each round, with their charges and fields
    # The rest has an entry for each client of each plan, end to end.
    plan: Plan
    owners: np.ndarray  # the position of its plan among the rounds
    slots: np.ndarray
    batch_plans: tuple[BatchPlan, ...]  # for each pass

    def one(self) -> "Layout":
        """The layout of a single round, without the round axis."""
        rows = self.example_rows and ExampleRows(*(column[0] for column in self.example_rows))
        return self._replace(lanes=self.lanes[0], order=self.order[0], example_rows=rows)


class _Joined(NamedTuple):
    """Plans end to end."""

    plan: Plan
    bounds: np.ndarray  # [plans + 1]: where each begins
    owners: np.ndarray
    batch_plans: list[BatchPlan]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The sum of the clients' values in each plan."""
        return np.bincount(self.owners, values, len(self.bounds) - 1).astype(np.int64)

    def starts(self, lengths: np.ndarray) -> np.ndarray:
        """Where each client's piece begins, when those of its own plan lie end to end."""
        starts = _starts(lengths)
        return starts - starts[self.bounds[self.owners]]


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
        self._usual = cache(self._usual_lengths)

    def capacity(self, plans: Sequence[Plan], cohort: int | None = None) -> Capacity:
        """One capacity with room for all these plans. `cohort` overrides the usual one."""
        return self._room_for(self._needs(self._join(plans)).max(axis=0), cohort)

    def usual_capacity(self, cohort: int) -> Capacity:
        """The capacity of most plans of so many clients."""
        return self._room_for(np.array(self._usual(cohort)), cohort)

    def slots(self, capacity: Capacity) -> int:
        """The length of the lane table."""
        return self._shares * capacity.chunks * self._chunk_size

    def shared_capacity(
        self, series: Sequence[Sequence[Plan]], cohort: int | None = None
    ) -> tuple[Capacity, int]:
        """The capacity for the first plan of every series, and how many rounds in a row have it."""
        needs = np.max([self._needs(self._join(plans)) for plans in series], axis=0)
        doublings = self._doublings(needs, cohort)
        others = np.flatnonzero((doublings != doublings[0]).any(axis=1))
        return self._room_for(needs[0], cohort), int(others[0]) if len(others) else len(needs)

    def arrange(
        self, plan: Plan, seed: int, round: int, capacity: Capacity | None = None
    ) -> Layout:
        """The layout of one plan, without a round axis."""
        return self.arrange_rounds([plan], seed, [round], capacity).one()

    def arrange_rounds(
        self,
        plans: Sequence[Plan],
        seed: int,
        rounds: Sequence[int],
        capacity: Capacity | None = None,
    ) -> Layout:
        """The layout of these rounds. Clients are grouped and dealt alike in any `capacity`."""
        program, joined = self._program, self._join(plans)
        plan, bounds, owners, batch_plans = joined
        clients = plan.clients
        capacity = capacity or self._room_for(self._needs(joined).max(axis=0))
        order = self._shuffle(joined, seed, np.array(rounds), capacity.order)
        work = np.zeros(len(clients), np.int64)
        for position, route in enumerate(program.routes):
            batches = batch_plans[position]
            work += batches.steps * -(-batches.batch // route.microbatch)
            if route.pass_.split in self._streamed:  # whose table holds only the cohort's examples
                batches = batches._replace(first=joined.starts(route.split.sizes[clients]))
            if route.pass_.per_example:
                batches = batches._replace(state=joined.starts(route.split.sizes[clients]))
            batch_plans[position] = batches
        ranges = itertools.pairwise(bounds.tolist())
        slots = np.concatenate([self._deal(work[a:b], capacity.chunks) for a, b in ranges])

        sizes, places = program.splits["train"].sizes[clients], np.arange(len(clients))
        lane: tuple[Any, ...] = (1, plan.delivered, clients, sizes, places - bounds[owners])
        # An empty slot takes no steps, and has sizes of 1 so that nothing divides by zero.
        idle = BatchPlan(first=0, size=1, drawn=1, batch=1, steps=0)
        empty = np.array((0, 0, 0, 1, 0, *idle * len(batch_plans)), np.int32)
        occupied = np.empty((len(empty), len(clients)), np.int32)
        for column, values in enumerate(itertools.chain(lane, *batch_plans)):
            occupied[column] = values
        lanes = np.tile(empty, (len(plans), self.slots(capacity), 1))
        lanes[owners, slots] = occupied.T
        rows = self._example_rows(joined, slots, capacity)
        return Layout(lanes, order, rows, capacity, plans, plan, owners, slots, tuple(batch_plans))

    def _join(self, plans: Sequence[Plan]) -> _Joined:
        plan = Plan(*map(np.concatenate, zip(*plans, strict=True)))
        cohorts = [len(one.clients) for one in plans]
        found = [route.plan_batches(plan.clients) for route in self._program.routes]
        found[self._program.main] = found[self._program.main]._replace(steps=plan.steps)
        bounds = np.array([0, *itertools.accumulate(cohorts)])
        return _Joined(plan, bounds, np.arange(len(plans)).repeat(cohorts), found)

    def _needs(self, joined: _Joined) -> np.ndarray:
        """Each table's least length, [plans, Capacity's fields]. Tables of rows keep one spare."""
        program, split, clients = self._program, self._program.example_split, joined.plan.clients
        none = np.zeros(len(clients))
        passes = zip(program.routes, joined.batch_plans, strict=True)
        order = sum((one.shuffles * one.size for route, one in passes if route.shuffled), none)
        examples = none if split is None else split.sizes[clients]
        data = [program.splits[name].sizes[clients] for name in self._streamed]
        chunks = [self._chunks(b - a) for a, b in itertools.pairwise(joined.bounds.tolist())]
        order, examples, *data = (1 + joined.sums(rows) for rows in (order, examples, *data))
        steps = np.ones(len(chunks), np.int64)
        np.maximum.at(steps, joined.owners, joined.plan.steps)
        return np.array([chunks, order, examples, steps, *data]).T

    def _chunks(self, cohort: int) -> int:
        return max(1, math.ceil(cohort / (self._chunk_size * self._shares)))

    def _doublings(self, needs: np.ndarray, cohort: int | None) -> np.ndarray:
        """How often each table's usual length must be doubled."""
        return np.frexp((needs - 1) // self._usual(cohort or self._cohort))[1]

    def _room_for(self, needs: np.ndarray, cohort: int | None = None) -> Capacity:
        lengths = np.left_shift(self._usual(cohort or self._cohort), self._doublings(needs, cohort))
        chunks, order, examples, steps, *data = lengths.tolist()
        return Capacity(chunks, order, examples, steps, tuple(data))

    def _usual_lengths(self, cohort: int) -> list[int]:
        program, split = self._program, self._program.example_split
        order = np.zeros(program.population.num_clients, np.int64)
        for route in program.routes:
            if route.shuffled:
                order[route.split.sizes > 0] += route.everyone.shuffles * route.everyone.size
        return [
            self._chunks(cohort),
            _rows(order, cohort, 4, _SMALL_TABLE),
            1 if split is None else _rows(split.sizes, cohort, 4, _SMALL_TABLE),
            int(program.routes[program.main].everyone.steps.max(initial=1)),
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

    def _shuffle(self, joined: _Joined, seed: int, rounds: np.ndarray, room: int) -> np.ndarray:
        """The order table. Notes in `joined.batch_plans` where each client's part of it begins."""
        order, used = aligned((len(rounds), room), np.int32), np.zeros(len(rounds), np.int64)
        order.fill(0)
        for position, route in enumerate(self._program.routes):
            if route.shuffled:
                batches = joined.batch_plans[position]
                epochs, sizes = batches.shuffles, batches.size
                starts = used[joined.owners] + joined.starts(epochs * sizes)
                joined.batch_plans[position] = batches._replace(order=starts)
                entry = np.arange(len(sizes)).repeat(epochs)
                epoch = np.arange(len(entry)) - _starts(epochs)[entry]
                when, who = rounds[joined.owners[entry]], joined.plan.clients[entry]
                shuffled = keys.shuffles(seed, when, route.pass_.name, who, epoch, sizes[entry])
                lengths = joined.sums(epochs * sizes)
                _place(order, shuffled, used, lengths)
                used += lengths
        return order

    def _example_rows(
        self, joined: _Joined, slots: np.ndarray, capacity: Capacity
    ) -> ExampleRows | None:
        if (split := self._program.example_split) is None:
            return None
        plan = joined.plan
        sizes, shares = split.sizes[plan.clients], slots // (capacity.chunks * self._chunk_size)
        found = (split.rows(plan.clients), shares.repeat(sizes), plan.delivered.repeat(sizes))
        lengths = joined.sums(sizes)
        tables = [np.zeros((len(lengths), capacity.examples), one.dtype) for one in found]
        for table, values in zip(tables, found, strict=True):
            _place(table, values, np.zeros_like(lengths), lengths)
        return ExampleRows(*tables)


def _place(table: np.ndarray, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
    """Cuts `values` into pieces of these lengths, and puts one into each row, from its start on."""
    taken = 0
    for row, start, length in zip(table, starts.tolist(), lengths.tolist(), strict=True):
        row[start : start + length] = values[taken : taken + length]
        taken += length


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each of some pieces begins when they lie end to end."""
    return np.cumsum(lengths) - lengths


def _rows(needs: np.ndarray, cohort: int, margin: int, small: int) -> int:
    """Rows for the neediest cohort, unless that is over `small` and `margin` times the mean's."""
    worst = int(np.sort(needs)[::-1][: 2 * cohort].sum())
    mean = math.ceil(cohort * needs.sum() / max(1, np.count_nonzero(needs)))
    return 1 + min(worst, max(margin * mean, small))
