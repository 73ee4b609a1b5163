"""From a run's settings to its Simulation."""

from fedjax_sim.data.catalog import training_defaults
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.algorithms import make_algorithm
from fedjax_sim.runs.config import RunConfig
from fedjax_sim.runs.tasks import make_task


def make_simulation(config: RunConfig, data: FederatedData | None = None) -> Simulation:
    """Loads the data, unless it is given, and checks all settings. It compiles no round."""
    algorithm = make_algorithm(config.algorithm, config.hparams, config.personal)
    defaults = training_defaults(config.data.dataset)
    kind = config.data.task or (defaults["task"] if data is None else None)
    data = load(config.data) if data is None else data
    cohort = config.clients_per_round
    if cohort is None and not algorithm.full_participation:
        cohort = min(defaults["clients_per_round"], int((data.splits["train"].sizes > 0).sum()))
    return Simulation(
        make_task(config.model, data, kind),
        data,
        algorithm,
        config.training,
        clients_per_round=cohort,
        seed=config.seed,
        chunk_size=config.chunk_size,
        debug=config.debug,
    )
