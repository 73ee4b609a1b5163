"""Turns a run's `Conditions` into stages on its algorithm, a fleet and a sampler."""

from dataclasses import replace

from fedjax_sim.accounting.fleet import Speeds
from fedjax_sim.accounting.privacy import calibrate_noise
from fedjax_sim.algos.selectors import named_sampler
from fedjax_sim.algos.stages.compression import compression
from fedjax_sim.algos.stages.faults import faults
from fedjax_sim.algos.stages.privacy import privacy
from fedjax_sim.algos.stages.robust import robust
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.plan import Sampler
from fedjax_sim.core.selection import Selector
from fedjax_sim.engine.plan.fleet import Fleet
from fedjax_sim.runs.names import names_code, resolve
from fedjax_sim.runs.settings.config import RunConfig


def with_stages(algorithm: Algorithm, config: RunConfig) -> Algorithm:
    """The algorithm inside the stages that need nothing from the data: all but privacy."""
    conditions = config.conditions
    if conditions.fault is not None:
        seed = config.data.data_seed
        algorithm += faults(conditions.fault, **conditions.given("fault_"), seed=seed)
    if options := conditions.given("compress_"):
        algorithm += compression(**options)
    if conditions.robust is not None:
        algorithm += robust(conditions.robust, **conditions.given("robust_"))
    return algorithm


def with_privacy(algorithm: Algorithm, config: RunConfig, rate: float) -> Algorithm:
    """`rate` is the mean cohort's share of the clients that can train."""
    options = config.conditions.given("dp_")
    if not options:
        return algorithm
    clip = options.pop("clip")
    if "epsilon" in options:
        options["noise"] = calibrate_noise(**options, rate=rate, rounds=config.options.rounds)
        del options["epsilon"]
    return algorithm + privacy(clip=clip, rate=rate, **options)


def make_fleet(config: RunConfig) -> Fleet | None:
    conditions = config.conditions
    names = (*Speeds._fields, "deadline", "stragglers", "availability", "over_selection")
    options = {name: getattr(conditions, name) for name in names}
    options["dropout"] = conditions.client_dropout
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(conditions.fleet, Fleet):
        return replace(conditions.fleet, **given)
    if conditions.fleet is None and not given:
        return None
    return Fleet(conditions.fleet, **given, seed=config.data.data_seed)


def make_sampler(config: RunConfig) -> Sampler | Selector | None:
    chosen = config.conditions.sampler
    if not isinstance(chosen, str):
        return chosen
    return resolve("sampler", chosen, {}) if names_code(chosen) else named_sampler(chosen)
