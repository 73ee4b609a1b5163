"""What a run's config.json and summary.json say about the meaning of its scores."""

from collections.abc import Iterable, Mapping
from typing import Any

# Keys of summary.json.
CONSTANT_GUESS = "constant_guess"  # the scores of a constant guess, by the keys of the run's own
WORSE_THAN_CONSTANT = "worse_than_constant"  # the keys of the scores that are clearly worse
FEASIBLE = "feasible"  # 0 where a method with constraints has no model that meets them

INITIAL_WEIGHTS = "the model's initialization"  # among the digests of code.json

GLOBAL, PERSONAL = "global", "personal"

# Format 1 does not record whose models were scored. These were its methods with personal models.
_PERSONAL_IN_FORMAT_1 = {"ditto", "fedper", "local", "mocha", "tramark"}


def scored_model(config: Mapping[str, Any], *, on_server: bool = False) -> str:
    """PERSONAL if the clients' own models are scored, on their examples or the server's."""
    resolved, settings = config.get("resolved", {}), config.get("settings", {})
    if on_server:
        return GLOBAL if resolved.get("shared_arrays", "all") == "all" else PERSONAL
    if (personal := resolved.get("personal_models")) is None:
        methods = str(resolved.get("algorithm") or settings.get("algorithm")).split("+")
        personal = settings.get("personal") or _PERSONAL_IN_FORMAT_1.intersection(methods)
    return PERSONAL if personal else GLOBAL


def spread_covers(configs: Iterable[Mapping[str, Any]]) -> str:
    """What differs between the seeds of one setting, and what does not. Empty for one run.

    >>> spread_covers([{"settings": {"seed": s}, "data_fingerprint": "f"} for s in (0, 1)])
    'cohorts and batches, with one partition and split'
    """
    runs = [config for config in configs if config]
    if len(runs) < 2:
        return ""
    seeds = len({run["settings"].get("seed") for run in runs}) > 1
    varies = {
        "initial model": _varies_initial_model(runs) if seeds else False,
        "partition and split": len({run.get("data_fingerprint") for run in runs}) > 1,
    }
    varied = ["cohorts and batches"] * seeds + [f"the {n}" for n, one in varies.items() if one]
    fixed = [f"one {name}" for name, one in varies.items() if one is False]
    return ", ".join(varied or ["nothing"]) + f", with {' and '.join(fixed)}" * bool(fixed)


def is_infeasible(summary: Mapping[str, Any]) -> bool:
    """Whether a run ends with a model that breaks its method's constraints."""
    return summary.get(FEASIBLE) == 0


def shortfalls(summary: Mapping[str, Any]) -> list[str]:
    """Sentences' predicates that say what is wrong with a finished run's model."""
    found = ["found no model within its budgets"] * is_infeasible(summary)
    return found + list(filter(None, [worse_than_constant(summary)]))


def worse_than_constant(summary: Mapping[str, Any]) -> str | None:
    """A sentence's predicate that says how a run is clearly worse than a constant guess, if it is.

    >>> worse_than_constant({"test_rmse": 9.0, CONSTANT_GUESS: {"test_rmse": 2.0},
    ...                      WORSE_THAN_CONSTANT: ["test_rmse"]})
    'ends clearly worse than a constant guess: test_rmse is 9 against 2'
    """
    scores = [
        f"{key} is {_number(summary.get(key))} against {_number(summary[CONSTANT_GUESS][key])}"
        for key in summary.get(WORSE_THAN_CONSTANT, ())
    ]
    return f"ends clearly worse than a constant guess: {', and '.join(scores)}" if scores else None


def _varies_initial_model(runs: list[Mapping[str, Any]]) -> bool | None:
    """Whether runs of different seeds began with different models. None if that is not recorded."""
    resolved = [run.get("resolved", {}) for run in runs]
    if any(given := {one.get("init_from") for one in resolved}):
        return len(given) > 1
    return resolved[0].get("seed_draws_model")


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
