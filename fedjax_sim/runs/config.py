"""Every setting of a run. Each is a flag of `fedjax-sim train`. Needs no JAX."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from typing import Any

from fedjax_sim.core.errors import check_choice
from fedjax_sim.core.settings import check_count, setting
from fedjax_sim.core.training import Training
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.config import DataConfig


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run's settings. From Python, `model` and `algorithm` may be objects as well as names."""

    data: DataConfig
    training: Training
    model: str | Any = setting(None, "A reference model's name, or module:function.")
    algorithm: str | Any = setting(
        "fedavg", "An algorithm's name, several joined by +, or module:function."
    )
    hparams: str | Mapping[str, Any] | None = setting(
        None, "The algorithm's own settings, as mu=0.1,option=1."
    )
    personal: str | None = setting(
        None, "A regular expression for the parameters that stay on each client."
    )
    rounds: int = setting(100, "Rounds to train; 0 evaluates and saves the initial model.")
    clients_per_round: int | None = setting(None, "The size of a cohort.")
    seed: int = setting(0, "Draws the initial model, the cohorts and the batches.")
    eval_every: int = setting(10, "Rounds between evaluations; 0 evaluates only at the end.")
    chunk_size: int = setting(0, "Clients that run side by side on a device; 0 is automatic.")
    debug: bool = setting(False, "Run one client at a time, unjitted, for print and debuggers.")
    out: str | os.PathLike[str] | None = setting(
        None, "The run folder (default: a new one under runs/)."
    )

    def __post_init__(self) -> None:
        for name in ("rounds", "seed", "eval_every", "chunk_size"):
            check_count(name, getattr(self, name))
        check_count("clients_per_round", self.clients_per_round, least=1)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """From flat settings by their flags' names. The data set's defaults fill in the rest."""
        for name in settings:
            check_choice("setting", name, [one.name for one in all_settings()])
        defaults = dict(training_defaults(settings.get("dataset", DataConfig.dataset)))
        # These two depend on the data too, and are settled once it is loaded.
        del defaults["clients_per_round"], defaults["task"]
        given = defaults | {name: value for name, value in settings.items() if value is not None}

        def of(group: type) -> dict[str, Any]:
            return {one.name: given[one.name] for one in declared(group) if one.name in given}

        return cls(data=DataConfig(**of(DataConfig)), training=Training(**of(Training)), **of(cls))

    def settings(self) -> dict[str, Any]:
        """The flat settings, with each object that JSON cannot hold replaced by its name."""
        return {
            one.name: _recorded(getattr(group, one.name))
            for group in (self.data, self, self.training)
            for one in declared(type(group))
        }


def declared(group: type) -> list[Field[Any]]:
    """The fields of a dataclass that are settings."""
    return [one for one in fields(group) if "help" in one.metadata]


def all_settings() -> list[Field[Any]]:
    return [*declared(DataConfig), *declared(RunConfig), *declared(Training)]


def _recorded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _recorded(inner) for name, inner in value.items()}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return [_recorded(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return f"<{name or type(value).__qualname__}>"
