"""From a run's settings to its Simulation."""

from collections.abc import Callable
from functools import cache

import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.finetuning import FINETUNE, set_aside
from fedjax_sim.data.loading import load
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.diagnostics import disparity
from fedjax_sim.runs.settings import stages
from fedjax_sim.runs.settings.algorithms import make_algorithm
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.tasks import make_task


def make_simulation(config: RunConfig, data: FederatedData | None = None) -> Simulation:
    """Loads the data, unless it is given, and checks all settings. It compiles no round."""
    given = data
    # Most algorithms need no data, and a mistake in one should not wait for a download.
    loaded = cache(lambda: load(config.data) if given is None else given)
    algorithm = _algorithm(config, loaded)
    fleet, sampler = stages.make_fleet(config), stages.make_sampler(config)
    defaults = training_defaults(config.data.dataset)
    kind = config.data.task or (defaults["task"] if data is None else None)
    data = loaded()
    if config.finetuning:
        data = _for_finetuning(config, data)
    metrics = disparity(data) if "disparity" in config.diagnostic_names else None
    cohort = config.clients_per_round
    sets_own = algorithm.full_participation or algorithm.everyone_by_default or algorithm.guarantee
    if cohort is None and not sets_own:
        cohort = min(defaults["clients_per_round"], _trainers(data))
    return Simulation(
        make_task(config.model, data, kind, metrics=metrics),
        data,
        _private(algorithm, config, data, cohort),
        config.training,
        clients_per_round=cohort,
        seed=config.seed,
        sampler=sampler,
        fleet=fleet,
        chunk_size=config.chunk_size,
        debug=config.debug,
    )


def make_variant(config: RunConfig, base: Simulation) -> Simulation:
    """The Simulation of settings that differ from `base`'s only in the seed and traced numbers."""
    algorithm = _algorithm(config, lambda: base.data)
    algorithm = _private(algorithm, config, base.data, base.clients_per_round)
    return base._variant(algorithm, config.training, config.seed)


def _algorithm(config: RunConfig, data: Callable[[], FederatedData]) -> Algorithm:
    method = make_algorithm(config.algorithm, config.hparams, config.personal, data, config.rounds)
    return stages.with_stages(method, config)


def _private(
    algorithm: Algorithm, config: RunConfig, data: FederatedData, cohort: int | None
) -> Algorithm:
    # The Simulation refuses a cohort that is too large, in better words than a rate above 1 would.
    everyone = max(_trainers(data), 1)
    return stages.with_privacy(algorithm, config, min(cohort or everyone, everyone) / everyone)


def _trainers(data: FederatedData) -> int:
    return int(np.count_nonzero(data.splits["train"].sizes))


def _for_finetuning(config: RunConfig, data: FederatedData) -> FederatedData:
    if not any(len(data.splits.get(split, ())) for split in ("val", "test")):
        raise UsageError("finetune_steps needs a val or test split to score. Set --split.")
    divided = set_aside(data, config.finetune_fraction or 0.5, config.data.data_seed)
    if config.finetune_fraction is not None and divided is data:
        why = "has set them aside already" if FINETUNE in data.splits else "has no such clients"
        raise UsageError(
            "finetune_fraction sets examples aside on clients that are held out from training, as "
            f"by --split_by=client, and this data {why}."
        )
    return divided
