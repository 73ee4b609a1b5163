"""Runs' recorded settings in a form that can be compared, and as text for labels."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from fedjax_sim.core.settings import INCIDENTAL
from fedjax_sim.core.training import Training
from fedjax_sim.records import sweeps

Settings = Mapping[str, Any]

HPARAMS = "hparams."  # the prefix of an algorithm's hyperparameters among the settings

# Runs that differ only in these settings have learned the same, or are each other's seeds.
_IGNORED = INCIDENTAL.union(
    ("diagnostics", "keep_best", "metrics", "test_sets", "devices", "dp_seed"), sweeps.SEEDS
)
# These are compared by the value that the run used, so that stating a default changes nothing.
_RESOLVED = ("clients_per_round", "server_lr")
_ENCLOSING_FUNCTIONS = re.compile(r"(<lambda>|[\w.])*<locals>\.")


def comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that affect learning, with each hyperparameter as `hparams.NAME`.

    Args:
        config: The content of a config.json. LEAF's files have none, and so no settings.
    """
    if not config:
        return {}
    settings, resolved = with_client_settings(config), config.get("resolved", {})
    # An algorithm that was given as an object has its numbers only among the resolved ones.
    numbers = {k: v for k, v in resolved.get("hparams", {}).items() if v is not None}
    hparams = _given_hparams(settings.pop("hparams", None)) | numbers
    algorithm = str(settings.get("algorithm") or f"<{resolved.get('algorithm', 'algorithm')}>")
    settings["algorithm"] = _without_numbers(algorithm, numbers)
    settings |= {name: resolved[name] for name in _RESOLVED if resolved.get(name) is not None}
    if resolved.get("client_lr_from_data"):  # which may differ between the seeds of one arm
        settings["client_lr"] = None
    if settings.get("precision") == "float32" and set(config.get("devices", ())) <= {"cpu"}:
        settings["precision"] = None  # which is the same on a CPU
    # A stage's numbers, such as dp_noise, are settings already, unless Python built the stage.
    if _is_placeholder(algorithm) or ":" in algorithm:
        settings |= {k: v for k, v in hparams.items() if k in settings and settings[k] is None}
    settings |= {HPARAMS + k: v for k, v in hparams.items() if k and k not in settings}
    return {k: v for k, v in settings.items() if k not in _IGNORED}


def with_client_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with those that had chosen the clients of data that came prepared."""
    settings = config.get("settings", {})
    earlier = config.get("resolved", {}).get("client_settings") or {}
    return {**settings, **{k: v for k, v in earlier.items() if not settings.get(k)}}


def with_same_names(several: Sequence[Settings]) -> list[dict[str, Any]]:
    """Gives each run the settings that only others record, as runs of a later release do.

    Such a setting gets its default wherever it is absent, null or empty. The default is that of
    `Training`, or else off. A run without any settings stays without.

    >>> with_same_names([{"rounds": 5}, {"rounds": 5, "init_from": None, "stratify": True}])[0]
    {'rounds': 5, 'init_from': None, 'stratify': False}
    """
    known = [settings for settings in several if settings]
    names = dict.fromkeys(name for one in known for name in one if not name.startswith(HPARAMS))
    declared = {one.name: one.default for one in fields(Training)}
    defaults = {}
    for name in names:
        if any(name not in settings for settings in known):
            is_switch = any(isinstance(settings.get(name), bool) for settings in known)
            defaults[name] = declared.get(name, False if is_switch else None)

    def completed(settings: Settings) -> dict[str, Any]:
        unset = {k: v for k, v in defaults.items() if settings.get(k) in (None, [], {})}
        return {**names, **settings, **unset}

    return [completed(settings) if settings else {} for settings in several]


def differences(several: Iterable[Settings]) -> list[str]:
    """The names of the settings whose values are not the same in all that have settings."""
    known = [settings for settings in several if settings]
    names = dict.fromkeys(name for settings in known for name in settings)
    return [name for name in names if len({grouping_key(s.get(name)) for s in known}) > 1]


def grouping_key(values: Any) -> str:
    """A hashable stand-in for recorded values, which may hold lists and mappings."""
    return json.dumps(values, sort_keys=True)


def label(settings: Settings) -> str:
    """Settings as text for a legend or a table.

    >>> label({"client_lr": 0.1, "partition": None, "loss": "<main.<locals>.focal>"})
    'client_lr=0.1, partition=default, loss=focal'
    """
    return ", ".join(f"{name}={value_label(value)}" for name, value in settings.items())


def value_label(value: Any) -> str:
    """One setting's value as text. An object's placeholder loses its angle brackets."""
    if isinstance(value, float):
        return f"{value:.7g}"
    return "default" if value is None else str(sweeps.spell(_with_object_names(value)))


def _is_placeholder(value: Any) -> bool:
    """Whether a recorded value stands for a Python object, as `<schedule 2>` does."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def _with_object_names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_object_names(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_object_names(inner) for inner in value]
    if not _is_placeholder(value):
        return value
    return re.sub(r"<([^<>]*)>", r"\1", _ENCLOSING_FUNCTIONS.sub("", value[1:-1]))


def _given_hparams(given: str | Mapping[str, Any] | None) -> dict[str, str]:
    """The setting `hparams` as text by name, whether it was given as text or as a mapping."""
    if isinstance(given, Mapping):
        return {name: str(sweeps.spell(value)) for name, value in given.items()}
    # A comma also separates the numbers of one value, as in rates=0.1,1.
    entries = re.split(r",(?=[\w.]+=)", (given or "").replace(" ", ""))
    return dict(entry.partition("=")[::2] for entry in entries)


def _without_numbers(algorithm: str, numbers: Mapping[str, Any]) -> str:
    """An algorithm's placeholder without the hyperparameters that are recorded as numbers.

    So `<fedprox mu=0.1>` is the same method as the flags' `fedprox`, whatever its mu.
    """
    if not _is_placeholder(algorithm):
        return algorithm
    text = algorithm[1:-1]
    for name in numbers:
        text = re.sub(rf"(?<=[ ,]){re.escape(name)}=[^ ,<>]+[ ,]*", "", text)
    text = text.rstrip(" ,")
    return text if re.fullmatch(r"[\w+]+", text) else f"<{text}>"
