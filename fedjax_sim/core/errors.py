"""The errors that a user is meant to read, as opposed to bugs."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A setting or an input is wrong. The message names the cause."""


class DivergedError(ArithmeticError):
    """Training produced a loss or a parameter that is not finite."""

    def __init__(self, message: str, round: int) -> None:
        super().__init__(message)
        self.round = round


def check_choice(what: str, value: str, choices: Iterable[str]) -> None:
    """Refuses a `value` that is not among `choices`, and suggests the nearest one."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UsageError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")
