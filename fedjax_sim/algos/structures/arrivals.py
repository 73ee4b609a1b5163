"""The clock of asynchronous training: who is at work, and whose updates fill each buffer."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedjax_sim.core import keys
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.federation import Federation
from fedjax_sim.core.plan import SECONDS, Charges, Plan

FIELDS = ("staleness", "slot", "next_slot")
_MOST_LOSSES = 200  # for each client at work or in the buffer, before a round is given up


class _Job(NamedTuple):
    """A client at work. Jobs end in the order of their first two fields."""

    end: float
    client: int
    version: int  # the server's steps before its download
    arrives: bool  # its update reaches the server
    sends: bool  # it would, if the client stayed online
    stay: float  # the seconds for which it does


def slots_needed(concurrency: int, max_staleness: int | None) -> int:
    """The most versions of the model that clients can still be training from."""
    return concurrency if max_staleness is None else min(concurrency, max_staleness + 1)


class Arrivals:
    """Keeps `concurrency` clients at work, and gives a plan for each full buffer.

    A plan's fields are each update's "staleness", the "slot" in which the server holds the version
    that its client trained from, and the "next_slot" for the version that this round makes.
    """

    def __init__(
        self, federation: Federation, seed: int, concurrency: int, max_staleness: int | None
    ) -> None:
        self._federation, self._seed, self._concurrency = federation, seed, concurrency
        self._limit = math.inf if max_staleness is None else max_staleness
        self._clock, self._version = 0.0, 0
        self._jobs: list[_Job] = []
        self._idle = federation.roster.sizes > 0
        self._idle_count = int(self._idle.sum())
        self._slots, self._readers = {0: 0}, Counter[int]()  # by version
        self._free_slots = list(range(slots_needed(concurrency, max_staleness) - 1, 0, -1))
        self._updates = np.zeros(len(self._idle), np.int64)

    def __iter__(self) -> Iterator[Plan]:
        everyone = np.arange(len(self._idle))
        attempt, always = self._federation.attempts, np.array(np.inf)
        tables = (attempt(everyone, np.full(len(everyone), one), always) for one in (False, True))
        self._seconds = [table[SECONDS].tolist() for table in tables]  # by whether a client sends
        self._dropout = self._federation.dropout.tolist()
        while True:
            began = self._clock
            yield self._plan(*self._fill_buffer(), began)

    def _fill_buffer(self) -> tuple[list[_Job], list[_Job]]:
        """The jobs whose updates make the next step, and those that end in vain before it."""
        buffer, lost = list[_Job](), list[_Job]()
        size, jobs = self._federation.count, self._jobs
        self._generator = keys.generator(self._seed, self._version, "cohort")
        self._chances = keys.generator(self._seed, self._version, "dropout")
        self._candidates = itertools.chain.from_iterable(
            self._federation.sample(self._generator, count).tolist() for count in (size, 4 * size)
        )
        self._refill()
        while len(buffer) < size:
            self._wait_for_openings()
            job = heapq.heappop(jobs)
            self._clock = job.end
            self._readers[job.version] -= 1
            if job.arrives and self._version - job.version <= self._limit:
                buffer.append(job)
            else:
                lost.append(job)
                self._release([job.client])
                if len(lost) > _MOST_LOSSES * (self._concurrency + size):
                    raise self._never_full(f"{len(lost):,} updates were lost")
            if len(buffer) < size and not (jobs and jobs[0].end == self._clock):
                self._refill()
        return sorted(buffer, key=lambda job: job.client), lost

    def _plan(self, buffer: list[_Job], lost: list[_Job], began: float) -> Plan:
        """Takes the server's step."""
        _, clients, versions, _, sends, stays = map(np.array, zip(*buffer, *lost, strict=True))
        size, table = len(buffer), self._federation.attempts(clients, sends, stays)
        staleness = self._version - versions
        slots = np.array([self._slots[job.version] for job in buffer])
        self._release([job.client for job in buffer])
        self._updates[table["client"][:size]] += 1
        self._version += 1
        table |= {
            "delivered": np.arange(len(staleness)) < size,
            "staleness": staleness,
            "update_share": self._updates[table["client"]] / (size * self._version),
        }
        totals = {
            SECONDS: self._clock - began,
            "staleness": float(staleness[:size].mean()),
            "max_staleness": int(staleness[:size].max()),
        }
        fields = staleness[:size], slots, np.full(size, self._take_slot())
        return Plan.of(Charges(table, totals), size, **dict(zip(FIELDS, fields, strict=True)))

    def _take_slot(self) -> int:
        """A slot for the newest version. If none is free, it frees those that nobody will read."""
        if not self._free_slots:
            for version in list(self._slots):
                if not self._readers[version] or self._version - version > self._limit:
                    self._free_slots.append(self._slots.pop(version))
            self._readers += Counter()  # which drops the zeros
        self._slots[self._version] = self._free_slots.pop()
        return self._slots[self._version]

    def _release(self, clients: list[int]) -> None:
        self._idle[clients] = True
        self._idle_count += len(clients)

    def _refill(self) -> None:
        """Starts idle clients that are online, until enough are at work or there are no more."""
        jobs, wanted = self._jobs, self._concurrency
        # Drawing from everyone is quick, and few draws are in vain unless nearly all are busy.
        while len(jobs) < wanted and self._idle_count > wanted - len(jobs):
            if (client := next(self._candidates, None)) is None:
                break
            if self._idle[client] and (stay := self._stays([client])[0]):
                self._start(client, stay)
        if len(jobs) < wanted and self._idle_count:
            ready = np.flatnonzero(self._idle)
            if self._federation.availability:
                ready = ready[np.array(self._stays(ready)) > 0]
            if len(ready) > wanted - len(jobs):
                ready = self._federation.sample(self._generator, wanted - len(jobs), ready)
            for client, stay in zip(ready.tolist(), self._stays(ready), strict=True):
                self._start(client, stay)

    def _stays(self, clients: np.ndarray | list[int]) -> list[float]:
        if (availability := self._federation.availability) is None:
            return [math.inf] * len(clients)
        return availability.stays(np.asarray(clients), self._clock).tolist()

    def _start(self, client: int, stay: float) -> None:
        dropout = self._dropout[client]
        sends = not dropout or self._chances.random() >= dropout
        seconds = self._seconds[sends][client]
        end, arrives = self._clock + min(seconds, stay), sends and seconds <= stay
        heapq.heappush(self._jobs, _Job(end, client, self._version, arrives, sends, stay))
        self._readers[self._version] += 1
        self._idle[client] = False
        self._idle_count -= 1

    def _wait_for_openings(self) -> None:
        """While there is room, starts the clients that come online before the next job ends."""
        availability, jobs = self._federation.availability, self._jobs
        while availability and len(jobs) < self._concurrency and self._idle_count:
            opening = (
                self._clock + availability.waits(np.flatnonzero(self._idle), self._clock).min()
            )
            if opening >= (jobs[0].end if jobs else math.inf):
                break
            self._clock = float(opening)
            self._refill()
        if not jobs:
            raise self._never_full("no other client is ever online")

    def _never_full(self, cause: str) -> UsageError:
        return UsageError(
            f"The buffer of round {self._version + 1} does not fill: {cause}. It needs updates "
            f"from {self._federation.count} different clients. Lower clients_per_round or the "
            "dropout, or keep clients online for as long as their work takes."
        )
