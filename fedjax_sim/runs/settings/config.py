"""The flat settings of `train`, sorted into the objects that they describe. Needs no JAX."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.settings import (
    INCIDENTAL,
    check_count,
    check_number,
    check_tuning,
    check_type,
    setting,
)
from fedjax_sim.core.training import Training
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.config import DataConfig
from fedjax_sim.runs.settings.conditions import Conditions
from fedjax_sim.runs.settings.options import RunOptions
from fedjax_sim.runs.settings.processes import Hosts
from fedjax_sim.runs.settings.recording import Labelled, recorded, unlabelled


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All settings of a run: those that build its Simulation, and its `options`.

    Attributes:
        own_data: A FederatedData that the user gave as `data`.
        devices: The JAX devices to run on, or None for all.
        labels: What is recorded for settings whose objects a grid has labelled.
        sgd_rate: The data set's `client_lr` for SGD, or None if that follows from the data.
        factory_defaults: For a built-in method, by name, earlier defaults of its arguments.
    """

    data: DataConfig
    training: Training
    conditions: Conditions = field(default_factory=Conditions)
    options: RunOptions = field(default_factory=RunOptions)
    hosts: Hosts = field(default_factory=Hosts)
    model: str | Any = setting(
        None, "A reference model's name, hf:NAME_OR_FOLDER, or module:function.", imports=True
    )
    loss: str | Callable[..., Any] | None = setting(
        None, "module:function of (outputs, examples), in place of the task's loss.", imports=True
    )
    metrics: str | Sequence[str] | Mapping[str, Any] | None = setting(
        None,
        "Further metrics, with commas: macro_f1, balanced_accuracy, top_K_accuracy, perplexity, or "
        "module:name of a dict of Metrics.",
        imports=True,
    )
    evaluate_by_batch: bool | None = setting(
        None, "Let a prediction depend on the other rows of its batch, as in LEAF (default: off)."
    )
    master_weights: bool | None = setting(
        None, "Keep float32 weights for a model that computes in another type (default: on)."
    )
    track_variables: bool | None = setting(
        None, "Keep and average every Flax variable that training changes (default: on)."
    )
    trainable: str | Any = setting(
        None,
        "A regular expression for the parameters that train; the others are frozen (default: all, "
        "or with adapters only those and the head).",
    )
    lora_rank: int | None = setting(None, "Freeze the model, and train adapters of this rank.")
    lora_alpha: float | None = setting(
        None, "Scales adapters by this over the rank (2 x the rank)."
    )
    lora_targets: str | Sequence[str] | None = setting(
        None, "Endings of the names of the dense layers that get adapters, with commas, or all."
    )
    frozen_dtype: str | None = setting(
        None, "Store frozen weights as float32 or bfloat16 (default: as the model has them)."
    )
    algorithm: str | Any = setting(
        "fedavg", "An algorithm's name, several joined by +, or module:function.", imports=True
    )
    hparams: str | Mapping[str, Any] | None = setting(
        None, "The algorithm's own settings, as mu=0.1,option=1."
    )
    personal: str | None = setting(
        None, "A regular expression for the parameters that stay on each client."
    )
    concurrency: int | None = setting(
        None, "For fedbuff and fedasync, the clients at work at once."
    )
    topology: str | os.PathLike[str] | None = setting(
        None,
        "For a decentralized method: ring, torus, complete, random:DEGREE or a table of edges.",
    )
    capacities: str | Sequence[float] | Any = setting(
        None, "For heterofl, fedrolex and flexlora, the clients' shares of the width, as 1,0.5."
    )
    clients_per_round: int | None = setting(
        None, "The size of a cohort; with concurrency, the updates in a buffer."
    )
    seed: int = setting(0, "Draws the initial model, the cohorts and the batches.")
    dp_seed: int | None = setting(
        None,
        "Draws privacy's noise and cohorts, and so makes them public (default: the system's "
        "entropy, or the seed on a named data set).",
    )
    finetune_fraction: float | None = setting(
        None, "The share of a held-out client's examples that it adapts or fine-tunes on (0.5)."
    )
    public_fraction: float | None = setting(
        None, "The share of the training examples that move to the server (0.1 for feddf)."
    )
    chunk_size: int = setting(0, "Clients that run side by side on a device; 0 is automatic.")
    precision: str | None = setting(
        None,
        "Of float32 products on an accelerator: float32, tensorfloat32, or PyTorch's default "
        "(tensorfloat32_convolutions).",
    )
    deterministic: bool = setting(True, "Make a rerun on a GPU give the same bits: no autotuning.")
    debug: bool = setting(False, "Run one client at a time, unjitted, for print and debuggers.")
    own_data: Any = None
    devices: Sequence[Any] | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    sgd_rate: float | None = None
    factory_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("seed", self.seed)
        check_count("dp_seed", self.dp_seed, most=2**63 - 1)
        check_count("chunk_size", self.chunk_size)
        # An adapter brings its own rank. The task checks these again once that is known.
        rank = (
            1 if self.lora_rank is None and self.options.init_from is not None else self.lora_rank
        )
        check_tuning(rank, self.lora_alpha, self.lora_targets, self.frozen_dtype)
        check_count("clients_per_round", self.clients_per_round, least=1)
        check_number("finetune_fraction", self.finetune_fraction, most=1, positive=True)
        check_number("public_fraction", self.public_fraction, most=1, positive=True)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """From flat settings by their flags' names. The data set's defaults fill in the rest."""
        for name in settings:
            check_choice("setting", name, SETTING_NAMES)
        labels = {
            name: recorded(value)
            for name, value in settings.items()
            if isinstance(value, Labelled) or name == "hparams"
        }
        given = {name: unlabelled(value) for name, value in settings.items() if value is not None}
        own_data, training = _take_data(given), given.pop("training", None)
        _take_task(given, labels)
        for group in (cls, RunOptions, Training, Conditions, Hosts):  # DataConfig checks its own
            for one in declared(group):
                check_type(one, given.get(one.name))
        dataset = given.get("dataset", DataConfig.dataset)
        check_kind("dataset", dataset, str, "a data set's name; a FederatedData is given as data")

        def of(group: type) -> dict[str, Any]:
            return {one.name: given[one.name] for one in declared(group) if one.name in given}

        data, defaults = DataConfig(**of(DataConfig)), dict(training_defaults(dataset))
        if "model" not in given:
            from fedjax_sim.data.model_defaults import model_defaults  # help need not wait for it

            defaults |= model_defaults(data, own_data)
        # These two depend on the data too, and are settled once it is loaded.
        del defaults["clients_per_round"], defaults["task"]
        sgd_rate = defaults.pop("client_lr")
        if training is not None:
            check_kind("training", training, Training, "a Training, as in Training(client_lr=0.1)")
            defaults |= vars(training)
        given = defaults | given
        return cls(
            data=data,
            training=Training(**of(Training)),
            conditions=Conditions(**of(Conditions)),
            options=RunOptions(**of(RunOptions), data_seed=data.data_seed),
            hosts=Hosts(**of(Hosts)),
            own_data=own_data,
            devices=given.get("devices"),
            labels=labels,
            sgd_rate=sgd_rate,
            **of(cls),
        )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "RunConfig":
        """These settings, with a run folder's own `defaults` for those that are not set."""

        def filled(group: Any) -> Any:
            unset = [one.name for one in declared(type(group)) if getattr(group, one.name) is None]
            return replace(group, **{name: defaults[name] for name in unset if name in defaults})

        return replace(
            filled(self),
            data=filled(self.data),
            training=filled(self.training),
            factory_defaults=defaults.get("factories", {}),
        )

    @property
    def method_settings(self) -> dict[str, Any]:
        """The settings that are arguments of some methods, and are given."""
        names = ("personal", "concurrency", "topology", "capacities")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def values(self) -> dict[str, Any]:
        """The flat settings, with their defaults."""
        groups = (self.data, self, self.options, self.training, self.conditions, self.hosts)
        return {one.name: getattr(g, one.name) for g in groups for one in declared(type(g))}

    def settings(self) -> dict[str, Any]:
        """The flat settings as a run folder records them."""
        values = self.values() | ({} if self.own_data is None else {"data": self.own_data})
        return {name: self.labels.get(name, recorded(value)) for name, value in values.items()}


def declared(group: type) -> list[Field[Any]]:
    """The fields of a dataclass that are settings."""
    return [one for one in fields(group) if "help" in one.metadata]


def all_settings() -> list[Field[Any]]:
    """Every setting that is a flag of `train`."""
    groups = (DataConfig, RunConfig, RunOptions, Training, Conditions, Hosts)
    return [one for group in groups for one in declared(group)]


# The keywords of `train`: the flags, and two that only Python can give.
SETTING_NAMES = (*(one.name for one in all_settings()), "training", "devices")
# The settings in which a resumed run may differ. The paths only say where the data and the initial
# model are, and their fingerprints stand for those.
_PATHS = {"data", "download_from", "vocabulary", "test_sets", "init_from"}
_PATHS |= {"tokenizer", "image_processor"}
MAY_CHANGE = INCIDENTAL | {"rounds", "devices", *_PATHS}


def _take_data(given: dict[str, Any]) -> Any:
    """Takes `data` out of the settings if it is a FederatedData, and not a path."""
    if isinstance(given.get("data"), str | os.PathLike | None):
        return None
    from fedjax_sim.data.federated import FederatedData  # late, so that help does not wait

    data = given.pop("data")
    check_kind("data", data, FederatedData, "a path, or a FederatedData as from from_arrays")
    splitting = [name for name in ("split", "split_by", "stratify", "split_gap") if name in given]
    if len(data.splits) > 1 and (idle := [name for name in splitting if given[name] is not False]):
        raise UsageError(
            f"{idle[0]} cannot change a FederatedData that is split already. Give it to load_data."
        )
    given.setdefault("dataset", "custom")
    return data


def _take_task(given: dict[str, Any], labels: dict[str, Any]) -> None:
    """A Task may be given as `task` or as `model`. It is kept and recorded as the model."""
    if isinstance(given.get("task"), str | None):
        return
    from fedjax_sim.core.task import Task  # late, since it starts JAX

    check_kind("task", given["task"], Task, "a kind such as 'binary', or a Task from make_task")
    if "model" in given:
        raise UsageError("The Task has a model already. Give task or model, not both.")
    given["model"] = given.pop("task")
    if "task" in labels:
        labels["model"] = labels.pop("task")
