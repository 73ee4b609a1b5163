"""Turns a run's `Conditions` into stages on its algorithm, a fleet and a sampler."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fedjax_sim.accounting.fleet import Speeds
from fedjax_sim.accounting.privacy import epsilon_after, largest_epsilon, least_noise
from fedjax_sim.algos.selectors import named_sampler
from fedjax_sim.algos.stages.compression import compression
from fedjax_sim.algos.stages.example_privacy import example_privacy
from fedjax_sim.algos.stages.faults import faults
from fedjax_sim.algos.stages.privacy import privacy
from fedjax_sim.algos.stages.robust import robust
from fedjax_sim.algos.stages.secure import secure_aggregation
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.guarantee import ForExamples
from fedjax_sim.core.plan import Sampler, by_size, uniform
from fedjax_sim.core.selection import Selector
from fedjax_sim.engine.plan.fleet import Fleet
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.runs.names import names_code, resolve
from fedjax_sim.runs.settings.config import RunConfig


def with_stages(algorithm: Algorithm, config: RunConfig) -> Algorithm:
    """The algorithm inside the stages that need nothing from the data."""
    conditions = config.conditions
    if conditions.fault is not None:
        seed = config.data.data_seed
        algorithm += faults(conditions.fault, **conditions.given("fault_"), seed=seed)
    if options := conditions.given("compress_"):
        algorithm += compression(**options)
    if conditions.robust is not None:
        algorithm += robust(conditions.robust, **conditions.given("robust_"))
    return algorithm


def with_protection(
    algorithm: Algorithm,
    config: RunConfig,
    cohort: int,
    everyone: int,
    simulate: Callable[[Algorithm], Simulation],
) -> Algorithm:
    """The algorithm inside secure aggregation and privacy.

    Args:
        algorithm: As `with_stages` gives it.
        config: The run's settings.
        cohort: The mean size of a cohort.
        everyone: The number of clients that can train.
        simulate: Gives the run's Simulation of an algorithm, whose steps `dp_epsilon` may need.
    """
    conditions, rounds = config.conditions, config.options.rounds
    if (options := conditions.given("secure_")).pop("aggregation", False):
        is_fixed = make_sampler(config) in (None, uniform, by_size)
        algorithm += secure_aggregation(cohort=cohort if is_fixed else None, **options)
    if not (options := conditions.given("dp_")):
        return algorithm
    epsilon, noise = options.pop("epsilon", None), options.pop("noise", 0.0)
    if options.pop("unit", None) == "example":
        private = algorithm + example_privacy(**options, noise=noise)
    else:
        private = algorithm + privacy(**options, noise=noise, rate=cohort / everyone)
    if (most := conditions.dp_max_participations) and rounds * cohort > most * everyone:
        raise UsageError(
            f"{rounds:,} rounds of {cohort:,} clients need more than dp_max_participations={most} "
            f"from each of {everyone:,} clients. Raise it, or leave it out."
        )
    if epsilon is None:
        return private
    guarantee: Any = private.guarantee
    spent: Callable[[Any], float] = partial(epsilon_after, rounds=rounds)
    if isinstance(guarantee, ForExamples):
        ledger: Any = simulate(private).stepper.ledger.examples
        spent = partial(largest_epsilon, rates=ledger.rates, events=ledger.steps_after(rounds))
    return private.with_hparams(dp_noise=least_noise(guarantee, spent, epsilon, rounds))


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
