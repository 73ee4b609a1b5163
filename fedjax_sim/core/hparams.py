"""Checks of an algorithm's hyperparameters and of the training settings that it prefers."""

import keyword
import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_number
from fedjax_sim.core.training import Training

Check = Callable[[str, Any], None]
"""(a hyperparameter's name, its value) -> None. It raises UsageError to refuse the value."""

finite: Check = partial(check_number, least=-math.inf)
non_negative: Check = check_number
positive: Check = partial(check_number, positive=True)
zero_to_one: Check = partial(check_number, most=1)


def check_hparams(hparams: Mapping[str, Any], checks: Mapping[str, Check]) -> None:
    """Refuses a hyperparameter that is None, or that fails its entry in `checks`."""
    for name, value in hparams.items():
        if value is None:
            raise UsageError(f"{name} must be a number, not None.")
        if name in checks:
            checks[name](name, value)


def check_changes(
    owner: str, hparams: Mapping[str, Any], checks: Mapping[str, Check], values: Mapping[str, Any]
) -> dict[str, Any]:
    """Checks new `values` for the `hparams` of the algorithm named `owner`.

    Returns:
        The values under their names in `hparams`, where `lambda_` is "lambda".
    """
    changes = {}
    for given, value in values.items():
        name = given[:-1] if given.endswith("_") and keyword.iskeyword(given[:-1]) else given
        if name not in hparams:
            known = f"It has: {', '.join(hparams)}" if hparams else "It has none"
            raise UsageError(f"{owner} has no traced hyperparameter {given!r}. {known}.")
        if name in changes:
            raise UsageError(f"{name} is given twice.")
        changes[name] = value
    check_hparams(changes, {name: checks.get(name, finite) for name in changes})
    return changes


def check_defaults(defaults: Mapping[str, Any]) -> None:
    """Refuses `defaults` that are not valid values of fields that `Training` can leave at None."""
    built_in = {field.name: field.default for field in fields(Training)}
    for name in defaults:
        check_choice("training setting", name, built_in)
        if built_in[name] is not None:
            raise UsageError(
                f"An algorithm cannot have a default for {name}: a Training always sets it, so the "
                "default would never apply."
            )
    Training(**defaults)
