"""What a method may know of the clients on the host: who they are, and what their work takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fedjax_sim.core.availability import Availability
from fedjax_sim.core.plan import Table
from fedjax_sim.core.selection import Selector


@dataclass(frozen=True, eq=False)
class Roster:
    """The clients, as NumPy arrays by client index. Hooks read it while they are traced.

    Attributes:
        ids: Their names.
        sizes: Their numbers of training examples.
        labels: The labels of their training examples, client after client.
        groups: Their groups as text, if the data has groups.
        speeds: Their devices' FLOPs a second, if time is simulated.
        read_edges: A table's file -> the pairs of clients that it names, int [edges, 2].
    """

    ids: np.ndarray
    sizes: np.ndarray
    labels: Any
    groups: np.ndarray | None
    speeds: np.ndarray | None
    read_edges: Callable[[Path], np.ndarray]

    @cached_property
    def trainers(self) -> np.ndarray:
        """The indices of the clients that have training examples."""
        return np.flatnonzero(self.sizes)


class Federation(Protocol):
    """What an algorithm's `schedule` and `charge` work with.

    Attributes:
        roster: The clients.
        count: The size of a cohort.
        model_bytes: The size of the whole model.
        dropout: By client index, the chance that an update is lost.
        availability: When clients are online, or None for always.
        cutoffs: The settings in force that end a client's work early, such as "deadline".
        selector: The run's sampler, if that is a Selector.
    """

    roster: Roster
    count: int
    model_bytes: int
    dropout: np.ndarray
    availability: Availability | None
    cutoffs: tuple[str, ...]
    selector: Selector | None

    def sample(
        self, generator: np.random.Generator, count: float, among: np.ndarray | None = None
    ) -> np.ndarray:
        """The run's sampler's draw from these clients, or from all that can train."""

    def attempts(self, clients: np.ndarray, arrives: np.ndarray, stays: np.ndarray) -> Table:
        """What clients spend on their work, given whether each sends and how long it is online."""

    def seconds(self, table: Table) -> np.ndarray | None:
        """The time that each row's FLOPs and bytes take, or None if no time is simulated."""
