"""When each client is online."""

from typing import NamedTuple

import numpy as np

_SLACK = 1e-6  # seconds; a clock that is moved to an opening must not round to just before it


class Availability(NamedTuple):
    """Disjoint intervals that repeat with each client's period. `of` makes one.

    NumPy orders complex numbers by their real parts first, so with a client's index as the real
    part and a time as the imaginary one, a single binary search serves all clients.
    """

    starts: np.ndarray  # complex [intervals], sorted, between two that are no client's
    ends: np.ndarray  # [intervals]; past the period if it goes on in the next, or infinite
    periods: np.ndarray  # by client index

    @classmethod
    def of(
        cls, clients: np.ndarray, starts: np.ndarray, ends: np.ndarray, periods: np.ndarray
    ) -> "Availability":
        """From intervals within their clients' periods, in any order. They may overlap."""
        order = np.lexsort((starts, clients))
        order = order[starts[order] < ends[order]]
        opens = np.concatenate([[-1], clients[order] + 1j * starts[order], [len(periods)]])
        closes = np.concatenate([[-1], clients[order] + 1j * ends[order], [len(periods)]])
        reach = np.maximum.accumulate(closes)
        is_first = np.append(True, opens[1:] > reach[:-1])
        opens, until = opens[is_first], reach[np.roll(is_first, -1)].imag.copy()
        owners = opens.real[1:-1].astype(np.int64)
        firsts, rows = np.searchsorted(opens, owners), np.arange(1, len(opens) - 1)
        wraps = (until[rows] >= periods[owners]) & (opens[firsts].imag == 0)
        until[rows[wraps]] += np.where(firsts == rows, np.inf, until[firsts])[wraps]
        return cls(opens, until, periods)

    def stays(self, clients: np.ndarray, clock: float) -> np.ndarray:
        """The seconds for which each of these clients remains online; 0 if it is offline."""
        phase, at = self._locate(clients, clock)
        online = (self.starts[at].real == clients) & (self.ends[at] > phase + _SLACK)
        return np.where(online, self.ends[at] - phase, 0.0)

    def waits(self, clients: np.ndarray, clock: float) -> np.ndarray:
        """The seconds until each of these clients next comes online; infinite if it never does."""
        phase, at = self._locate(clients, clock)
        later, first = self.starts[at + 1], self.starts[np.searchsorted(self.starts, clients)]
        again = np.where(first.real == clients, first.imag + self.periods[clients], np.inf)
        return np.where(later.real == clients, later.imag, again) - phase

    def _locate(self, clients: np.ndarray, clock: float) -> tuple[np.ndarray, np.ndarray]:
        """The time within each client's period, and the last interval that has begun by then."""
        periods = self.periods[clients]
        phase = clock - np.floor((clock + _SLACK) / periods) * periods
        now = clients + 1j * np.maximum(phase + _SLACK, 0)
        return phase, np.searchsorted(self.starts, now, "right") - 1
