"""Selector: a sampler that learns from earlier rounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.hooks import check_hooks
from fedjax_sim.core.plan import Table
from fedjax_sim.core.trees import Tree


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    """What a Selector knows in a round.

    Attributes:
        generator: NumPy's, for this round.
        round: Counted from 0.
        clock: The simulated seconds so far; always 0 if no time is simulated.
        count: The number of clients that is wanted. It is at most `len(clients)`.
        clients: The indices of the clients that can train and are online.
        sizes: By client index, the number of training examples.
        seconds: By client index, the time that a round's work takes, or None without a fleet.
        losses: (client indices) -> for each, the model's loss on each of its training examples,
            before this round's training. In `choose`, these clients are charged a download, a
            forward pass and 4 bytes, and the round waits for the slowest of them. In `update` it
            is free, and only for the clients that trained, which have seen such losses anyway.
    """

    generator: np.random.Generator
    round: int
    clock: float
    count: int
    clients: np.ndarray
    sizes: np.ndarray
    seconds: np.ndarray | None
    losses: Callable[[ArrayLike], list[np.ndarray]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Selector:
    """Chooses cohorts on the host, with a state that checkpoints hold. Give it as `sampler`.

    Attributes:
        name: For messages and run folders.
        choose: (state, pool) -> distinct client indices from `pool.clients`.
        init: (the number of clients) -> the state: NumPy arrays or numbers, which may be in dicts
            and tuples, and must keep their shapes and types.
        update: (state, reports, pool) -> the next state; it may change `state` in place. `reports`
            has the columns of `metrics.by_client` for the clients whose updates arrived.
    """

    name: str
    choose: Callable[[Tree, Pool], ArrayLike]
    init: Callable[[int], Tree] = lambda num_clients: None
    update: Callable[[Tree, Table, Pool], Tree] = lambda state, reports, pool: state

    def __post_init__(self) -> None:
        arguments = {"choose": "state, pool", "init": "count", "update": "state, reports, pool"}
        check_hooks(self.name, self, arguments)
