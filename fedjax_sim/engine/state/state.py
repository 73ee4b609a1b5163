"""What a simulation's user holds: its state between rounds, and its results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.state.stores import ClientStore, ExampleStore


@dataclass
class Stores:
    """The clients' state. It can be far too large to copy, so rounds change it in place."""

    clients: ClientStore
    examples: ExampleStore | None
    round: int | None  # the round it is up to date with; None if the algorithm keeps nothing


@dataclass(frozen=True, eq=False)
class State:
    """A simulation between two rounds.

    If the algorithm keeps state on its clients, a step uses this state up, and only the one that
    it returns can be used afterwards.
    """

    round: int  # the rounds completed
    server: Tree  # the algorithm's server state
    _stores: Stores


@dataclass(frozen=True, eq=False, repr=False)
class Metrics(Mapping[str, Any]):
    """The figures of a round or an evaluation by name, with a table of them by client."""

    _overall: dict[str, Any]
    by_client: dict[str, np.ndarray]  # columns; "client" holds indices into `data.client_ids`
    by_example: dict[str, np.ndarray] = field(default_factory=dict)  # an evaluation's statistics

    def __getitem__(self, name: str) -> Any:
        return self._overall[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._overall)

    def __len__(self) -> int:
        return len(self._overall)

    def __repr__(self) -> str:
        return f"Metrics({self._overall})"
