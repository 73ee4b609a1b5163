"""Declaring and checking settings. The command line makes a flag of each declared one."""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, field
from typing import Any, get_args, get_origin

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice, check_kind

# The settings that change where and how fast a run goes, or what else it writes, and its results
# by rounding at most.
INCIDENTAL = frozenset(
    ("out", "checkpoint_every", "keep_checkpoints", "report", "tensorboard", "cache")
).union(
    ("chunk_size", "deterministic", "debug"),
    ("distributed", "coordinator", "num_processes", "process_id"),
)
_KIND_NAMES: dict[Any, str] = {
    str: "text",
    bool: "True or False",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
    Callable: "a function",
}


def setting(default: Any, help: str, *, imports: bool = False) -> Any:
    """A dataclass field with its flag's help text. With `imports`, its value may name code."""
    return field(default=default, metadata={"help": help, "imports": imports})


def check_type(declared: Field[Any], value: Any) -> None:
    """Refuses a value of another type than a setting is declared with. Numbers have own checks."""
    kinds = [get_origin(one) or one for one in get_args(declared.type) or (declared.type,)]
    if value is None or Any in kinds or kinds[0] in (int, float):
        return
    if bool in kinds:
        kinds += [int, np.bool_]
    if Sequence in kinds:
        kinds.append(np.ndarray)
    wanted = dict.fromkeys(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES)
    check_kind(declared.name, value, tuple(kinds), " or ".join(wanted))


def check_count(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> None:
    """Refuses anything but None or a whole number from `least` to `most`."""
    if value is None:
        return
    if not isinstance(value, numbers.Integral) or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise UsageError(f"{name} can be at most {most:,}, not {value!r}.")


def check_whole(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> None:
    """As `check_count`, for a setting that cannot be None."""
    if value is None:
        raise UsageError(f"{name} must be a whole number, not None.")
    check_count(name, value, least, most)


def check_switch(name: str, value: Any) -> None:
    """Refuses anything but true or false."""
    if value not in (True, False):
        raise UsageError(f"{name} is true or false, not {value!r}.")


def check_number(
    name: str, value: Any, least: float = 0.0, most: float = math.inf, *, positive: bool = False
) -> None:
    """Refuses anything but None, a schedule or a finite number from `least` to `most`."""
    if value is None or callable(value):
        return
    try:
        valid = not isinstance(value, str) and math.isfinite(value) and least <= value <= most
    except TypeError:
        valid = False
    if not valid or (positive and value <= 0):
        lower = " above 0" if positive else f" of at least {least:g}" if least > -math.inf else ""
        upper = f" and at most {most:g}" if most < math.inf else ""
        raise UsageError(f"{name} must be a finite number{lower}{upper}, not {value!r}.")


def check_tuning(rank: Any, alpha: Any, targets: Any, frozen_dtype: Any) -> None:
    """Refuses wrong values of `lora_rank`, `lora_alpha`, `lora_targets` and `frozen_dtype`."""
    check_count("lora_rank", rank, least=1)
    check_kind("lora_alpha", alpha, numbers.Real | None, "a number")
    check_number("lora_alpha", alpha, positive=True)
    if frozen_dtype is not None:
        check_choice("frozen_dtype", frozen_dtype, ("float32", "bfloat16"))
    if targets is not None:
        names = targets if isinstance(targets, list | tuple) else [targets]
        if not (names and all(isinstance(name, str) and name.strip(", ") for name in names)):
            raise UsageError(f"lora_targets must be names of layers, not {targets!r}.")
    for name, value in (("lora_alpha", alpha), ("lora_targets", targets)):
        if value is not None and rank is None:
            raise UsageError(f"{name} has no effect without lora_rank.")
