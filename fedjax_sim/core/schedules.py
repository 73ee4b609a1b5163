"""Learning-rate schedules over rounds: as functions, and as the text of a flag. Needs no JAX."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_count, check_number

Schedule = Callable[[int], Any]
"""A number as a function of the round, counted from 0. Any optax schedule is one."""

_FORMS = {
    "cosine": "cosine, cosine:ROUNDS or cosine:ROUNDS:LAST_FACTOR",
    "step": "step:EVERY or step:EVERY:FACTOR",
    "multistep": "multistep:ROUND,ROUND or multistep:ROUND,ROUND:FACTOR",
}


def at_round(value: float | Schedule, round: int) -> float:
    """The value of a number or a schedule in a round."""
    return float(value(round) if callable(value) else value)


def factor(schedule: str | None, warmup: int | None, round: int) -> float:
    """The factor on a learning rate in a round, counted from 0.

    Args:
        schedule: "cosine:T:F" falls along half a cosine from 1, after the warm-up, to F (0) at
            round T. "step:N:F" multiplies by F (0.1) every N rounds, and "multistep:A,B:F" after
            A rounds and again after B.
        warmup: The factor is also multiplied by (round + 1) / warmup, while that is below 1.
        round: The rounds completed.

    >>> [factor("step:2:0.5", None, round) for round in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    >>> [round(factor("cosine:6", 2, t), 3) for t in range(7)]
    [0.5, 1.0, 1.0, 0.854, 0.5, 0.146, 0.0]
    """
    rising = min(1.0, (round + 1) / warmup) if warmup else 1.0
    if schedule is None:
        return rising
    kind, rounds, number = _parse(schedule)
    if not rounds:
        raise UsageError(
            f"A Simulation has no last round, so the schedule {schedule!r} needs its length, as in "
            "cosine:100."
        )
    if kind == "cosine":
        start = warmup or 0
        progress = min(1.0, max(0, round - start) / (rounds[0] - start))
        return rising * (number + (1 - number) * (1 + math.cos(math.pi * progress)) / 2)
    drops = round // rounds[0] if kind == "step" else sum(round >= one for one in rounds)
    return rising * number**drops


def check_schedule(name: str, schedule: Any, warmup: int | None) -> None:
    """Refuses a value of the setting `name` that `factor` cannot use."""
    if schedule is None:
        return
    if not isinstance(schedule, str):
        raise UsageError(
            f"{name} must be text, such as 'cosine', not {schedule!r}. A function of the round "
            "goes in place of the rate itself."
        )
    kind, rounds, _ = _parse(schedule)
    if kind == "cosine" and rounds and warmup and rounds[0] <= warmup:
        raise UsageError(f"{name} is {schedule}, which ends within its {warmup} rounds of warm-up.")


def with_length(schedule: str | None, rounds: int) -> str | None:
    """The schedule, ending after so many rounds if it is a cosine without a length of its own."""
    return f"cosine:{max(rounds, 1)}" if schedule == "cosine" else schedule


@lru_cache
def _parse(schedule: str) -> tuple[str, tuple[int, ...], float]:
    """A schedule's kind, its numbers of rounds, and its factor."""
    kind, *arguments = schedule.split(":")
    check_choice("schedule", kind, _FORMS)
    if kind == "cosine" and not arguments:
        return kind, (), 0.0
    try:
        counts, number = arguments if len(arguments) != 1 else (*arguments, "")
        rounds = tuple(map(int, counts.split(","))) if kind == "multistep" else (int(counts),)
        value = (0.0 if kind == "cosine" else 0.1) if number == "" else float(number)
    except ValueError:
        raise UsageError(f"The schedule {schedule!r} should read {_FORMS[kind]}.") from None
    for count in rounds:
        check_count(f"A number of rounds in {schedule!r}", count, least=1)
    check_number(f"The factor in {schedule!r}", value, most=1, positive=kind != "cosine")
    return kind, rounds, value
