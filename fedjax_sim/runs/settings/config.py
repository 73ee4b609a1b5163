"""Every setting of a run. Each is a flag of `fedjax-sim train`. Needs no JAX."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import INCIDENTAL, check_count, check_number, setting
from fedjax_sim.core.training import Training, at_round
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.config import DataConfig, parse_names
from fedjax_sim.runs.settings.conditions import Conditions
from fedjax_sim.runs.settings.processes import Hosts

DIAGNOSTICS = ("class_accuracy", "forgetting", "sharpness", "disparity")
# These move every weight by about server_lr in a round, and a step of 1 wrecks a network.
_SERVER_LRS = dict.fromkeys(("fedadagrad", "fedadam", "fedyogi"), 0.01)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A run's settings. From Python, `model` and `algorithm` may be objects as well as names."""

    data: DataConfig
    training: Training
    conditions: Conditions = field(default_factory=Conditions)
    hosts: Hosts = field(default_factory=Hosts)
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
    eval_clients: int | None = setting(
        None, "Evaluate on a fixed sample of this many clients (default: on all)."
    )
    diagnostics: str | Sequence[str] | None = setting(
        None, f"More to measure at each evaluation, with commas: {', '.join(DIAGNOSTICS)}."
    )
    finetune_steps: int = setting(
        0, "Also score each client after this many steps on its own examples; 0 is off."
    )
    finetune_lr: float | None = setting(None, "The rate of those steps (default: client_lr).")
    finetune_batch_size: int | None = setting(None, "Their batch size (default: batch_size).")
    finetune_fraction: float | None = setting(
        None, "The share of a held-out client's examples that it fine-tunes on (0.5)."
    )
    chunk_size: int = setting(0, "Clients that run side by side on a device; 0 is automatic.")
    debug: bool = setting(False, "Run one client at a time, unjitted, for print and debuggers.")
    out: str | os.PathLike[str] | None = setting(
        None, "The run folder (default: a new one under runs/). The same command resumes it."
    )
    checkpoint_every: int | None = setting(
        None, "Rounds between checkpoints; 0 saves only at the end (default: about one a minute)."
    )
    keep_checkpoints: int = setting(2, "How many of the latest checkpoints are kept.")
    keep_best: str | None = setting(
        None, "Also keep the checkpoint with the best validation score, such as val_accuracy."
    )
    report: bool = setting(True, "Write report.html when the run has finished.")
    tensorboard: bool = setting(False, "Log every round for TensorBoard too.")

    def __post_init__(self) -> None:
        for name in ("rounds", "seed", "eval_every", "chunk_size", "finetune_steps"):
            check_count(name, getattr(self, name))
        check_count("clients_per_round", self.clients_per_round, least=1)
        check_count("checkpoint_every", self.checkpoint_every)
        check_count("keep_checkpoints", self.keep_checkpoints, least=1)
        check_count("eval_clients", self.eval_clients, least=1)
        check_count("finetune_batch_size", self.finetune_batch_size)
        check_number("finetune_lr", self.finetune_lr, positive=True)
        check_number("finetune_fraction", self.finetune_fraction, most=1, positive=True)
        for name in ("finetune_lr", "finetune_batch_size", "finetune_fraction"):
            if getattr(self, name) is not None and not self.finetune_steps:
                raise UsageError(f"{name} has no effect without finetune_steps.")
        for name in self.diagnostic_names:
            if name in ("conflicts", "divergence"):  # they see the updates, so they join the round
                raise UsageError(f"{name} is added to the algorithm: --algorithm=fedavg+{name}.")
            check_choice("diagnostic", name, DIAGNOSTICS)

    @property
    def diagnostic_names(self) -> list[str]:
        chosen = self.diagnostics
        return parse_names(chosen) if isinstance(chosen, str) else list(chosen or ())

    @property
    def finetuning(self) -> Training | None:
        """How clients fine-tune in evaluation: as they train, but alike in every round."""
        if not self.finetune_steps:
            return None
        training, size = self.training, self.finetune_batch_size
        return replace(
            training,
            client_lr=self.finetune_lr or at_round(training.client_lr, 0),
            batch_size=training.batch_size if size is None else size,
            local_steps=self.finetune_steps,
            local_epochs=None,
            lr_decay=None,
        )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """From flat settings by their flags' names. The data set's defaults fill in the rest."""
        for name in settings:
            check_choice("setting", name, [one.name for one in all_settings()])
        defaults = dict(training_defaults(settings.get("dataset", DataConfig.dataset)))
        # These two depend on the data too, and are settled once it is loaded.
        del defaults["clients_per_round"], defaults["task"]
        chosen = settings.get("algorithm")
        for method in str(getattr(chosen, "name", chosen)).split("+"):
            if method.strip() in _SERVER_LRS:
                defaults["server_lr"] = _SERVER_LRS[method.strip()]
        given = defaults | {name: value for name, value in settings.items() if value is not None}

        def of(group: type) -> dict[str, Any]:
            return {one.name: given[one.name] for one in declared(group) if one.name in given}

        return cls(
            data=DataConfig(**of(DataConfig)),
            training=Training(**of(Training)),
            conditions=Conditions(**of(Conditions)),
            hosts=Hosts(**of(Hosts)),
            **of(cls),
        )

    def settings(self) -> dict[str, Any]:
        """The flat settings, with each object that JSON cannot hold replaced by its name."""
        return {
            one.name: recorded(getattr(group, one.name))
            for group in (self.data, self, self.training, self.conditions, self.hosts)
            for one in declared(type(group))
        }


def declared(group: type) -> list[Field[Any]]:
    """The fields of a dataclass that are settings."""
    return [one for one in fields(group) if "help" in one.metadata]


def all_settings() -> list[Field[Any]]:
    groups = (DataConfig, RunConfig, Training, Conditions, Hosts)
    return [one for group in groups for one in declared(group)]


# The settings in which a resumed run may differ. The two paths only say where the data is, which
# its fingerprint stands for.
MAY_CHANGE = INCIDENTAL | {"rounds", "data", "vocabulary"}


def recorded(value: Any) -> Any:
    """A setting's value as config.json holds it. An object is its name in angle brackets."""
    if isinstance(value, Mapping):
        return {name: recorded(inner) for name, inner in value.items()}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return [recorded(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return f"<{name or type(value).__qualname__}>"
