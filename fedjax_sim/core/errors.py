"""The errors that a user is meant to read, as opposed to bugs."""

import difflib
from collections.abc import Iterable
from typing import Any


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
        offer = f"Choose from: {', '.join(choices)}" if choices else "There is none"
        raise UsageError(f"Unknown {what} {value!r}.{hint} {offer}.")


def check_kind(name: str, value: Any, kind: Any, wanted: str) -> None:
    """Refuses a `value` that is no instance of `kind`. `wanted` describes such an instance."""
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be {wanted}, not {describe_kind(value)}.")


def describe_kind(value: Any) -> str:
    """Names a wrong value in a message, without printing the arrays that it may hold.

    >>> describe_kind("mlp"), describe_kind(check_kind), describe_kind([1]), describe_kind(dict)
    ("'mlp'", 'the function check_kind', 'an object of type list', 'the class dict')
    """
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if callable(value) and hasattr(value, "__name__"):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
    return f"an object of type {type(value).__name__}"
