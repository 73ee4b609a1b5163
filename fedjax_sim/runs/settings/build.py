"""From a run's settings to its Simulation, and back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.guarantee import ForClients
from fedjax_sim.core.schedules import with_length
from fedjax_sim.core.task import Task
from fedjax_sim.core.training import TRACED, Training, scaled_rate
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.finetuning import FINETUNE, set_aside
from fedjax_sim.data.loading import load
from fedjax_sim.data.parts import PUBLIC
from fedjax_sim.data.prepare.features import with_channels_last
from fedjax_sim.data.prepare.scaling import with_default_scaling
from fedjax_sim.data.public import with_public
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.stepper import check_read
from fedjax_sim.models.catalog import MODELS, TEXT_MODELS
from fedjax_sim.runs.adapter import lora_settings
from fedjax_sim.runs.diagnostics import disparity
from fedjax_sim.runs.frozen import frozen_weights_in
from fedjax_sim.runs.pretrained import with_preparation
from fedjax_sim.runs.settings import stages
from fedjax_sim.runs.settings.algorithms import make_algorithm, needs_data
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.settings.processes import connect
from fedjax_sim.runs.tasks import MODEL_SETTINGS, make_task


def load_data_of(config: RunConfig) -> FederatedData:
    """The data that the settings describe, or the user's own as they arrange it."""
    return load(with_preparation(config.model, config.data, config.own_data), config.own_data)


def make_simulation(config: RunConfig, data: FederatedData | None = None) -> Simulation:
    """Checks all settings, and compiles no round. `data` is `load_data_of(config)`, if at hand."""
    # Most algorithms need no data, and a mistake in one should not wait for a download.
    loaded = cache(lambda: _scaled(config, load_data_of(config) if data is None else data))
    algorithm = _algorithm(config, loaded)
    fleet, sampler = stages.make_fleet(config), stages.make_sampler(config)
    data = _divided(config, algorithm, loaded())
    task, cohort = _task(config, data), config.clients_per_round
    sets_own = algorithm.full_participation or algorithm.everyone_by_default
    sets_own |= isinstance(algorithm.guarantee, ForClients)
    if cohort is None and not (sets_own or algorithm.default_cohort):
        cohort = min(training_defaults(config.data.dataset)["clients_per_round"], _trainers(data))
    simulate = partial(
        Simulation,
        task,
        data,
        training=_training(config, algorithm),
        clients_per_round=cohort,
        seed=config.seed,
        dp_seed=config.dp_seed,
        sampler=sampler,
        fleet=fleet,
        chunk_size=config.chunk_size,
        devices=config.devices,
        precision=config.precision,
        deterministic=config.deterministic,
        debug=config.debug,
    )
    simulation = simulate(_protected(algorithm, config, data, cohort, simulate))
    _check_tuned(config, simulation)
    return simulation


def make_variant(config: RunConfig, base: Simulation) -> Simulation:
    """The Simulation of settings that differ from `base`'s only in the seed and traced numbers."""
    algorithm = _algorithm(config, lambda: base.data)
    training = _training(config, algorithm)
    simulate = partial(base.variant, training=training, seed=config.seed, dp_seed=config.dp_seed)
    variant = simulate(_protected(algorithm, config, base.data, base.clients_per_round, simulate))
    _check_tuned(config, variant)
    return variant


def with_training_defaults(
    config: RunConfig, earlier: Mapping[str, Any] | None = None
) -> RunConfig:
    """The settings with the defaults of training written out, as a run folder records them.

    Those are the algorithm's, then the rates among a migrated sweep's `earlier` defaults, then the
    optimizers', and last the data set's. What follows from the data or the task stays None.
    """
    connect(config.hosts)  # a user's factory may compute
    of_adapter = lora_settings(config.options.init_from, config.model, config.options.out)
    config = replace(config, **{k: v for k, v in of_adapter.items() if getattr(config, k) is None})
    defaults = {name: value for name, value in (earlier or {}).items() if name in TRACED}
    factor = 1.0
    if not needs_data(config.algorithm):
        method = make_algorithm(config.algorithm, config.hparams, config.method_settings)
        defaults, factor = defaults | dict(method.defaults), method.rate_factor
    return replace(config, training=_filled(config, defaults, factor))


def settings_of(simulation: Simulation) -> dict[str, Any]:
    """Settings that describe a Simulation, and from which an equal one can be built."""
    check_kind("simulation", simulation, Simulation, "a Simulation; settings are given by name")
    data, devices = simulation.data, simulation.engine.devices
    return {
        "data": data if data.has_clients else replace(data, has_clients=True),  # as it was run
        "model": simulation.task,
        "algorithm": simulation.algorithm,
        "training": simulation.training,
        "clients_per_round": simulation.clients_per_round,
        "seed": simulation.seed,
        "dp_seed": simulation.dp_seed,
        "sampler": simulation.sampler,
        "fleet": simulation.fleet,
        "chunk_size": simulation.engine.asked_chunk_size,
        "devices": list(devices.mesh.devices.flat),
        "precision": devices.asked_precision,
        "deterministic": devices.deterministic,
        "debug": devices.debug,
    }


def _scaled(config: RunConfig, data: FederatedData) -> FederatedData:
    """Scales arrays for a reference model of numbers. A user's model may rely on their scale."""
    takes_numbers = isinstance(config.model, str) and config.model in MODELS.keys() - TEXT_MODELS
    is_custom = config.data.dataset == "custom"
    if not (is_custom and takes_numbers):
        return data
    return with_default_scaling(with_channels_last(data, config.data), config.data)


def _task(config: RunConfig, data: FederatedData) -> Task:
    kind = config.data.task
    if (
        config.data.dataset != "custom"
        and config.own_data is None
        and data.preprocessing.tokenizer != "subword"  # whose labels tell the task
        and not isinstance(config.model, Task)
    ):
        kind = kind or training_defaults(config.data.dataset)["task"]
    gaps = disparity(data) if "disparity" in config.options.diagnostic_names else None
    options = {name: getattr(config, name) for name in ("loss", "metrics", *MODEL_SETTINGS)}
    task = make_task(config.model, data, kind, **options)
    # These settings may have swapped the classes since the user made the Task.
    may_be_swapped = config.data.positive_label or config.data.task == "binary"
    if isinstance(config.model, Task) and may_be_swapped and task.kind == "binary":
        task = make_task(task, data, metrics=["f1"])
    base = frozen_weights_in(config.options.init_from, task, config.options.out)
    return make_task(task, data, metrics=gaps, base=base)


def _filled(config: RunConfig, defaults: Mapping[str, Any], factor: float) -> Training:
    given, model = config.training, config.model
    model = MODELS.get(model, model) if isinstance(model, str) else model
    filled = given.with_defaults(defaults)
    own = model.defaults if isinstance(model, Task) else getattr(model, "training_defaults", None)
    if config.lora_rank or own or (isinstance(model, str) and model.startswith("hf:")):
        # The task has a say in these two, so the Simulation fills them in.
        return replace(filled, client_optimizer=given.client_optimizer, client_lr=given.client_lr)
    return filled.with_defaults(
        {"client_lr": config.sgd_rate and scaled_rate(config.sgd_rate, factor)}
    )


def _training(config: RunConfig, algorithm: Algorithm) -> Training:
    training = _filled(config, algorithm.defaults, algorithm.rate_factor)
    rounds = config.options.rounds
    return replace(
        training,
        lr_schedule=with_length(training.lr_schedule, rounds),
        server_lr_schedule=with_length(training.server_lr_schedule, rounds),
    )


def _algorithm(config: RunConfig, data: Callable[[], FederatedData]) -> Algorithm:
    chosen = config.algorithm, config.hparams, config.method_settings
    method = make_algorithm(*chosen, data, config.options.rounds, config.factory_defaults)
    return stages.with_stages(method, config)


def _check_tuned(config: RunConfig, simulation: Simulation) -> None:
    """An object keeps its hooks, so new hyperparameters reach them only through their context."""
    if isinstance(given := config.algorithm, Algorithm):
        for name, value in given.hparams.items():
            if simulation.algorithm.hparams.get(name, value) is not value:
                check_read(simulation.engine, name)


def _protected(
    algorithm: Algorithm,
    config: RunConfig,
    data: FederatedData,
    cohort: int | None,
    simulate: Callable[[Algorithm], Simulation],
) -> Algorithm:
    # The Simulation refuses a cohort that is too large, in better words than a rate above 1 would.
    everyone = max(_trainers(data), 1)
    cohort = min(cohort or everyone, everyone)
    return stages.with_protection(algorithm, config, cohort, everyone, simulate)


def _trainers(data: FederatedData) -> int:
    return int(np.count_nonzero(data.splits["train"].sizes))


def _divided(config: RunConfig, algorithm: Algorithm, data: FederatedData) -> FederatedData:
    """The data with the further splits that the algorithm or the settings ask for."""
    if config.public_fraction or (PUBLIC in algorithm.needs and PUBLIC not in data.splits):
        if PUBLIC in algorithm.needs and (algorithm.guarantee or config.conditions.dp_clip):
            raise UsageError(
                f"Public examples from the clients would void the guarantee of {algorithm.name}: "
                "its server reads them without noise. Give it others, by with_public(data, x)."
            )
        data = with_public(data, fraction=config.public_fraction, seed=config.data.data_seed)
    adapts = config.options.finetune_steps or config.finetune_fraction or algorithm.adaptation
    return _for_finetuning(config, data) if adapts else data


def _for_finetuning(config: RunConfig, data: FederatedData) -> FederatedData:
    fraction, as_drawn = config.finetune_fraction or 0.5, bool(config.data.split_duplicates)
    divided = set_aside(data, fraction, config.data.data_seed, split_duplicates=as_drawn)
    if config.finetune_fraction is not None and divided is data:
        why = "has set them aside already" if FINETUNE in data.splits else "has no such clients"
        raise UsageError(
            "finetune_fraction sets examples aside on clients that are held out from training, as "
            f"by --split_by=client, and this data {why}."
        )
    return divided
