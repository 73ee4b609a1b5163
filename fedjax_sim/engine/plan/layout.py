"""Lays a round's plan out in the fixed shapes that the compiled round takes.

A slot is a place for one client. Slots run by device or stream, then by chunk, then by lane.
"""

import heapq
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.batches import Walk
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
    walks: tuple[Walk, ...]  # one for each pass

    @classmethod
    def read(cls, row: Any) -> "Lane":
        """From a row of the table, or from its transpose for many slots at once."""
        head, width = len(cls._fields) - 1, len(Walk._fields)
        starts = range(head, len(row), width)
        walks = tuple(Walk._make(row[at + i] for i in range(width)) for at in starts)
        return cls(row[0], row[1], row[2], row[3], walks)


class Layout(NamedTuple):
    lanes: np.ndarray  # int32 [slots, columns]: Lane's fields, in one array for one transfer
    order: np.ndarray  # int32 [capacity]: every client's shuffled epochs, end to end
    slots: np.ndarray  # [cohort]: the slot of each client of the plan
    walks: tuple[Walk, ...]  # for each pass, in the plan's order
    example_capacity: int  # rows in the cohort's table of example state
    data_capacity: dict[str, int]  # for each streamed split, rows in the cohort's table of examples

    @property
    def clients(self) -> np.ndarray:
        """The client in each slot. An empty slot names some client too, and changes nothing."""
        return Lane.read(self.lanes.T).index

    @property
    def shapes(self) -> tuple[int, ...]:
        """Layouts that agree in these share a compilation."""
        return len(self.lanes), len(self.order), self.example_capacity, *self.data_capacity.values()


class Arranger:
    """Makes layouts. Their shapes only grow, and seldom, so that rounds share a compilation."""

    def __init__(
        self, program: Program, chunk_size: int, num_devices: int, streamed: Iterable[str] = ()
    ) -> None:
        self.program = program
        self.chunk_size = chunk_size
        self.num_devices = num_devices
        self._chunks = 0  # on each device
        self._order = 0
        self._examples = 0
        self._data = dict.fromkeys(streamed, 0)

    def arrange(self, plan: Plan, seed: int, round: int) -> Layout:
        program, clients = self.program, plan.clients
        walks = [route.walk(clients) for route in program.routes]
        walks[program.main] = walks[program.main]._replace(steps=plan.steps)
        order = self._shuffle(walks, clients, seed, round)
        self._stream(walks, clients)
        if (split := program.example_split) is not None:
            sizes = split.sizes[clients]
            walks = [walk._replace(state=np.cumsum(sizes) - sizes) for walk in walks]
            if sizes.sum() >= self._examples:
                self._examples = _capacity(int(sizes.sum()), split.sizes, len(clients))

        work = sum(
            walk.steps * -(-walk.batch // route.microbatch)
            for walk, route in zip(walks, program.routes, strict=True)
        )
        slots = self._deal(np.asarray(work))
        lane: tuple[Any, ...] = (1, plan.delivered, clients, program.splits["train"].sizes[clients])
        table = np.zeros((len(lane) + len(walks) * len(Walk._fields), self._slots), np.int32)
        # An empty slot takes no steps, and has sizes of 1 so that nothing divides by zero.
        empty = (0, 0, 0, 1, *Walk(first=0, size=1, drawn=1, batch=1, steps=0) * len(walks))
        table[:] = np.array(empty)[:, None]
        for row, values in zip(table, itertools.chain(lane, *walks), strict=True):
            row[slots] = values
        lanes = np.ascontiguousarray(table.T)
        return Layout(lanes, order, slots, tuple(walks), self._examples, dict(self._data))

    @property
    def _slots(self) -> int:
        return self.num_devices * self._chunks * self.chunk_size

    def _deal(self, work: np.ndarray) -> np.ndarray:
        """Groups clients of like work in chunks, and gives each to the least busy device."""
        needed = max(1, math.ceil(len(work) / (self.chunk_size * self.num_devices)))
        if needed > self._chunks:
            self._chunks = max(needed, 2 * self._chunks)
        order = np.argsort(-work, kind="stable")
        places, free = [], [(0, 0, device) for device in range(self.num_devices)]
        for longest in work[order[:: self.chunk_size]].tolist():
            load, turn, device = heapq.heappop(free)
            places.append(device * self._chunks + turn)
            if turn + 1 < self._chunks:
                heapq.heappush(free, (load + longest, turn + 1, device))
        slots = np.empty(len(work), np.int64)
        firsts = np.array(places, np.int64)[:, None] * self.chunk_size
        slots[order] = (firsts + np.arange(self.chunk_size)).ravel()[: len(work)]
        return slots

    def _stream(self, walks: list[Walk], clients: np.ndarray) -> None:
        """Points the walks over streamed splits at a table of the cohort's examples alone."""
        for position, route in enumerate(self.program.routes):
            if (name := route.one.split) in self._data:
                sizes = route.split.sizes[clients]
                walks[position] = walks[position]._replace(first=np.cumsum(sizes) - sizes)
                if (needed := int(sizes.sum())) >= self._data[name]:
                    # All of it goes to the device in every round, so it has less room to spare.
                    roomy = _capacity(needed, route.split.sizes, len(clients))
                    self._data[name] = min(roomy, max(2 * needed, _SMALL_DATA))

    def _shuffle(self, walks: list[Walk], clients: np.ndarray, seed: int, round: int) -> np.ndarray:
        """The order table. Notes in `walks` where each client's part of it begins."""
        routes, pieces, used = self.program.routes, [], 0
        for position, (route, walk) in enumerate(zip(routes, walks, strict=True)):
            if route.shuffled:
                epochs, lengths = walk.epochs, walk.epochs * walk.size
                walks[position] = walk._replace(order=used + np.cumsum(lengths) - lengths)
                used += int(lengths.sum())
                owner = np.repeat(np.arange(len(clients)), epochs)
                epoch = np.arange(len(owner)) - (np.cumsum(epochs) - epochs)[owner]
                name = route.one.name
                pieces.append(
                    keys.shuffles(seed, round, name, clients[owner], epoch, walk.size[owner])
                )
        if used >= self._order:
            needs = np.zeros(self.program.population.num_clients, np.int64)
            for route in routes:
                if route.shuffled:
                    needs[route.split.sizes > 0] += route.everyone.epochs * route.everyone.size
            self._order = _capacity(used, needs, len(clients))
        order = aligned((self._order,), np.int32)
        order[used:] = 0
        if pieces:
            order[:used] = np.concatenate(pieces)
        return order


def _capacity(needed: int, needs: np.ndarray, cohort: int) -> int:
    """Room for more than `needed` entries: the worst cohort's, unless that is far larger."""
    worst = int(np.sort(needs)[::-1][: 2 * cohort].sum())
    return 1 + max(needed, min(worst, max(4 * needed, _SMALL_TABLE)))
