"""From a run's settings to its Simulation."""

from functools import cache

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.finetuning import FINETUNE, set_aside
from fedjax_sim.data.loading import load
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.algorithms import make_algorithm
from fedjax_sim.runs.config import RunConfig
from fedjax_sim.runs.diagnostics import disparity
from fedjax_sim.runs.tasks import make_task


def make_simulation(config: RunConfig, data: FederatedData | None = None) -> Simulation:
    """Loads the data, unless it is given, and checks all settings. It compiles no round."""
    given = data
    # Most algorithms need no data, and a mistake in one should not wait for a download.
    loaded = cache(lambda: load(config.data) if given is None else given)
    algorithm = make_algorithm(
        config.algorithm, config.hparams, config.personal, loaded, config.rounds
    )
    defaults = training_defaults(config.data.dataset)
    kind = config.data.task or (defaults["task"] if data is None else None)
    data = loaded()
    if config.finetuning:
        data = _for_finetuning(config, data)
    metrics = disparity(data) if "disparity" in config.diagnostic_names else None
    cohort = config.clients_per_round
    if cohort is None and not (algorithm.full_participation or algorithm.everyone_by_default):
        cohort = min(defaults["clients_per_round"], int((data.splits["train"].sizes > 0).sum()))
    return Simulation(
        make_task(config.model, data, kind, metrics=metrics),
        data,
        algorithm,
        config.training,
        clients_per_round=cohort,
        seed=config.seed,
        chunk_size=config.chunk_size,
        debug=config.debug,
    )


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
