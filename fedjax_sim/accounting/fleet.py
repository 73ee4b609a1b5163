"""Simulated time: how long each client's device takes over its FLOPs and bytes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.availability import Availability


class Speeds(NamedTuple):
    """Arrays by client index. The names are also those of the flags and of a table's columns."""

    flops_per_second: np.ndarray
    download_bytes_per_second: np.ndarray
    upload_bytes_per_second: np.ndarray


@dataclass(frozen=True, eq=False)
class Hardware:
    """Every client's device, and the server's rules for ending a round."""

    speeds: Speeds | None  # None if only dropout is simulated
    dropout: np.ndarray  # by client index, the chance that an update is lost
    deadline: float | None
    partial: bool  # a straggler stops early and sends what it has
    availability: Availability | None = None
    over_selection: float | None = None

    @property
    def cutoffs(self) -> tuple[str, ...]:
        """The settings in force that can end a client's work early."""
        names = ("deadline", "over_selection", "availability")
        return tuple(name for name in names if getattr(self, name) is not None)

    def seconds(
        self, clients: np.ndarray, flops: ArrayLike, bytes_down: ArrayLike, bytes_up: ArrayLike
    ) -> np.ndarray:
        """The time that these clients take to download, work and upload, one after the other."""
        assert self.speeds is not None
        work, down, up = (speed[clients] for speed in self.speeds)
        return np.divide(bytes_down, down) + np.divide(flops, work) + np.divide(bytes_up, up)

    def durations(self, seconds: np.ndarray, delivered: np.ndarray) -> tuple[np.ndarray, float]:
        """The time that each client spends and that the round takes, from the clients' `seconds`.

        A server with a deadline waits that long for a missing update, and then those clients stop.
        """
        waited = 0.0
        if self.deadline is not None and not delivered.all():
            waited = self.deadline
            seconds = np.where(delivered, seconds, np.minimum(seconds, waited))
        return seconds, float(seconds.max(initial=waited))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the devices, in float32 so that it ignores how a machine rounds `exp`."""
        figures = np.array([self.dropout, *(self.speeds or ())], np.float32)
        digest = hashlib.sha256(figures.tobytes())
        for more in (*(self.availability or ()), *filter(None, [self.over_selection])):
            digest.update(np.asarray(more).tobytes())
        return digest.hexdigest()[:16]
