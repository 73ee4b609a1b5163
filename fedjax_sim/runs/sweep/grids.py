"""Grids: settings with the values that a sweep gives them, from text or Python. Needs no JAX."""

import itertools
import json
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from absl import flags

from fedjax_sim.core.errors import UsageError, describe_kind
from fedjax_sim.runs.hparams import parse_hparams
from fedjax_sim.runs.settings.config import all_settings, declared
from fedjax_sim.runs.settings.processes import Hosts
from fedjax_sim.runs.settings.recording import Labelled, holds_object, recorded

Grid = str | Mapping[str, Any]
Axes = dict[str, tuple[Any, ...]]  # each setting's values

MOST_TRIALS = 10_000

# A flag has the first type in its field's union. Any other name is a hyperparameter.
FLAG_TYPES = {one.name: (get_args(one.type) or (one.type,))[0] for one in all_settings()}

_WHOLE_SWEEP = ("out", "devices", *(one.name for one in declared(Hosts)))
_PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    bool: (flags.BooleanParser().parse, "true or false"),
    int: (flags.IntegerParser().parse, "whole numbers"),
    float: (flags.FloatParser().parse, "numbers"),
    str: (str, "text"),
}
_NAME = re.compile(r"[\s;]*(?:--)?([^=;,\s]+)\s*=")
_VALUE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^"',;][^,;]*)|)\s*([,;]|\Z)""")


def read_grid(grid: Grid | None, what: str = "grid") -> Axes:
    """The axes of a grid, with each value in its flag's type. `what` names it in errors.

    >>> read_grid('client_lr=0.1,1; split="0.8,0.2",1; partition=dirichlet:0.1')
    {'client_lr': (0.1, 1.0), 'split': ('0.8,0.2', '1'), 'partition': ('dirichlet:0.1',)}
    >>> read_grid({"seed": range(2), "weight_decay": [None, 1e-4], "algorithm": "fedprox"})
    {'seed': (0, 1), 'weight_decay': (None, 0.0001), 'algorithm': ('fedprox',)}
    """
    if isinstance(grid, str):
        entries: list[tuple[str, Sequence[Any]]] = list(_entries(grid, what))
    elif grid is None or isinstance(grid, Mapping):
        entries = [(name, _listed(name, values)) for name, values in (grid or {}).items()]
    else:
        raise UsageError(
            f"{what} must be a dict from settings to lists of values, such as "
            f"{{'algorithm': mine, 'mu': [0.1, 1]}}, not {describe_kind(grid)}."
        )
    axes: Axes = {}
    for name, values in entries:
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
            raise UsageError(f"{what} has {name!r}, which is not the name of a setting.")
        if name in axes:
            raise UsageError(f"{what} gives {name} twice.")
        if name in _WHOLE_SWEEP:
            raise UsageError(f"{what} cannot set {name}, which holds for the whole sweep.")
        axes[name] = _distinct(name, [_typed(name, value, what) for value in values], what)
    return axes


def read_arms(arms: Mapping[str, Grid] | None) -> dict[str, Axes]:
    if not (arms is None or isinstance(arms, Mapping)):
        raise UsageError(f"arms must be a dict from each arm's name to its grid, not {arms!r}.")
    for name in arms or ():
        if not (isinstance(name, str) and name.strip()):
            raise UsageError(f"An arm's name must be some text, not {name!r}.")
    return {name: read_grid(grid, f"The arm {name!r}") for name, grid in (arms or {}).items()}


def size(axes: Axes) -> int:
    return math.prod(len(values) for values in axes.values())


def points(axes: Axes) -> list[dict[str, Any]]:
    """Every combination. The last axis changes fastest."""
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def check_size(count: int) -> None:
    if count > MOST_TRIALS:
        raise UsageError(
            f"This sweep has {count:,} trials, and the most is {MOST_TRIALS:,}. Take fewer values, "
            "or divide it into several sweeps."
        )


def _entries(text: str, what: str) -> Iterator[tuple[str, list[str]]]:
    position = 0
    while text[position:].replace(";", "").strip():
        if not (head := _NAME.match(text, position)):
            raise UsageError(
                f"{what} should read like client_lr=0.01,0.1;seed=0,1, and has "
                f"{text[position:].strip()[:60]!r}."
            )
        name, position, values, after = head[1], head.end(), [], ","
        while after == ",":
            if not (found := _VALUE.match(text, position)):
                raise UsageError(f"{what}: quotes must enclose one whole value of {name}.")
            value, after, position = found[1] or found[2] or found[3], found[4], found.end()
            if not (value or "").strip():
                raise UsageError(f"{what} has an empty value for {name}.")
            if found[3] and (other := _NAME.search(value)) and _is_misplaced(name, other[1]):
                raise UsageError(
                    f"{what} has {value.strip()!r} among the values of {name}. Put ; between "
                    'settings, and "quotes" around a value that holds = or a comma.'
                )
            values.append(value.strip() if found[3] else value)
        yield name, values


def _is_misplaced(name: str, assigned: str) -> bool:
    """Whether `assigned=` in a value is the next setting, and not part of a path or a pattern."""
    return assigned in FLAG_TYPES or name == "hparams" or FLAG_TYPES.get(name) is not str


def _listed(name: str, values: Any) -> Sequence[Any]:
    # A named tuple, such as an optax optimizer, is one value.
    several = isinstance(values, list | tuple | range) and not hasattr(values, "_fields")
    if not several and getattr(values, "ndim", 0) == 0:
        return [values]
    check_size(len(values))
    return list(values) if several else values.tolist()


def _typed(name: str, value: Any, what: str) -> Any:
    kind = FLAG_TYPES.get(name)
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if isinstance(value, str):
        if value.lower() == "none":
            return None
        if kind is None:
            return next(iter(parse_hparams(f"{name}={value}").values()))
        parse, wanted = _PARSERS[kind]
        try:
            return parse(value)
        except ValueError:
            raise UsageError(f"{what}: {name} takes {wanted}, not {value!r}.") from None
    return float(value) if kind is float and isinstance(value, numbers.Real) else value


def _distinct(name: str, values: Sequence[Any], what: str) -> tuple[Any, ...]:
    """The values, with labels on different objects that would be recorded under one name."""
    if not values:
        raise UsageError(f"{what} has no values for {name}.")
    alike: dict[str, list[int]] = {}
    for position, value in enumerate(values):
        alike.setdefault(canonical(recorded(value)), []).append(position)
    labelled = list(values)
    for positions in (group for group in alike.values() if len(group) > 1):
        objects = [values[position] for position in positions]
        if not holds_object(recorded(objects[0])) or len(set(map(id, objects))) < len(objects):
            raise UsageError(f"{what} gives {name}={recorded(objects[0])} twice.")
        for position, label in zip(positions, _labels(name, objects), strict=True):
            labelled[position] = Labelled(values[position], label)
    return tuple(labelled)


def _labels(name: str, objects: Sequence[Any]) -> list[str]:
    """Algorithms by their hyperparameters, if those tell them apart. Anything else by number."""
    kind, labels = getattr(objects[0], "name", None) or name, []
    for one in objects:
        hparams = getattr(one, "hparams", None)
        pairs = recorded(hparams).items() if isinstance(hparams, Mapping) else ()
        labels.append(" ".join([kind, *(f"{key}={value}" for key, value in pairs)]))
    if len(set(labels)) < len(labels):
        return [f"{kind} {number}" for number in range(1, len(objects) + 1)]
    return labels


def canonical(content: Any) -> str:
    """One text for recorded values that are equal, as 1 and 1.0 are."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(content), parse_float=number), sort_keys=True)
