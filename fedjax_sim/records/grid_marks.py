"""What a reader of a sweep's ranking must know: ties, and winners at the edge of their grid."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]

# No value of these lies below 1. Any other number is taken to end at 0.
_COUNTS = ("clients_per_round", "local_epochs", "local_steps", "batch_size", "compress_bits")


def is_equal(one: float, other: float) -> bool:
    """Whether two means of scores are equal but for rounding.

    Even equal trials differ by that: each place under `vmap` may round in float32 in its own way.
    """
    return math.isclose(one, other, rel_tol=1e-6)


def edges(winners: Sequence[Settings], tried: Sequence[Settings]) -> tuple[str, ...]:
    """The numeric settings whose best value is the least or the greatest that was tried.

    Args:
        winners: The best setting, or all that tie for the best.
        tried: Every setting of the grid.

    >>> grid = [{"client_lr": lr, "mu": mu} for lr in (0.1, 0.3, 1) for mu in (0, 0.5)]
    >>> edges([{"client_lr": 1, "mu": 0}], grid)
    ('client_lr',)
    """
    found = []
    for name in winners[0]:
        values = {one[name] for one in tried if type(one.get(name)) in (int, float)}
        if len(values) < 2:
            continue
        ends = {min(values), max(values)} - ({0, 1} if name in _COUNTS else {0})
        if any(all(one.get(name) == end for one in winners) for end in ends):
            found.append(name)
    return tuple(found)


def tie_reason(tied: Sequence[Settings], unread: Collection[str], *, all_equal: bool) -> str:
    """Why some settings have the same score.

    Args:
        tied: The settings.
        unread: The numbers that none of their algorithms' hooks reads.
        all_equal: Whether their losses are equal too.

    >>> tie_reason([{"mu": 0, "client_lr": 1}, {"mu": 1, "client_lr": 1}], ["mu"], all_equal=True)
    'no hook of the algorithm reads mu'
    """
    names = dict.fromkeys(name for one in tied for name in one)
    differing = [name for name in names if any(one.get(name) != tied[0].get(name) for one in tied)]
    if idle := [name for name in differing if name in unread]:
        return f"no hook of the algorithm reads {' or '.join(idle)}"
    if all_equal:
        return f"{' and '.join(differing) or 'the arm'} changed neither score nor loss"
    return "equal scores"
