"""What the structures share. Each is the outermost stage around a variant of FedAvg."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax

from fedjax_sim.algos.compose.averaging import Composed, compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.stages import stage
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import Check
from fedjax_sim.core.schedules import Schedule

# A part with any of these does more than change the local steps of a whole model.
_BEYOND_LOCAL_STEPS = (
    *("init_server", "broadcast", "personal", "freeze", "start", "delta", "aggregate", "scale"),
    *("update", "metrics", "global_params", "client_model", "adaptation"),
)


def structure(
    part: Part,
    wrap: Callable[[Algorithm, Algorithm], Algorithm],
    constants: Mapping[str, float | str | None],
    hparams: Mapping[str, float | Schedule] | None = None,
    checks: Mapping[str, Check] | None = None,
) -> Algorithm:
    """A method that is named after `part`, and that combines with other methods and with stages.

    Args:
        part: What it changes within federated averaging, and the hooks that it forbids to others.
        wrap: As in `Stage`.
        constants: As in `Algorithm`. Those that are None are left out.
        hparams, checks: Those of `wrap`'s own hooks.
    """

    def checked(inner: Algorithm, method: Algorithm) -> Algorithm:
        if not isinstance(method, Composed):
            stage.refuse(part.name, method, "that defines its own round")
        if inner.guarantee:
            raise UsageError(
                f"privacy cannot be combined with {part.name}: the accounting is for "
                "synchronous rounds with one server and one model."
            )
        if inner.charge:
            raise UsageError(
                f"secure_aggregation cannot be combined with {part.name}: it needs one sum of "
                "equally shaped updates from a synchronous cohort."
            )
        if inner.poll or inner.full_participation:
            stage.refuse(part.name, method, "its server needs a whole cohort's replies at once")
        known = {name: value for name, value in constants.items() if value is not None}
        return replace(wrap(inner, method), constants={**inner.constants, **known})

    own = stage.Stage(stage.Kind.STRUCTURE, checked, "", hparams or {}, checks or {})
    return stage.staged(own, method=compose(part))


def own_hparam(context: Context, part: str, name: str) -> jax.Array:
    """A part's hyperparameter, which has the part's name in front if another part has one too."""
    return context.hparams[f"{part}.{name}" if f"{part}.{name}" in context.hparams else name]


def only_local_steps(reason: str, *more: str) -> dict[str, str]:
    """The `forbids` of a structure that lets other methods change local steps, and little else."""
    return dict.fromkeys((*_BEYOND_LOCAL_STEPS, *more), reason)


def check_no_rule(name: str, inner: Algorithm, reason: str) -> None:
    """Refuses a robust rule or a collusion inside a structure that aggregates in its own way."""
    if inner.needs_each:
        raise UsageError(f"{inner.name} is refused: in {name}, {reason}.")


def check_no_server_step(name: str, context: Context) -> None:
    """Refuses the settings of a server's optimizer, which such a structure would ignore."""
    given = context.training
    scheduled = given.server_lr_schedule or given.server_warmup_rounds
    if given.server_optimizer != "sgd" or given.server_lr not in (None, 1) or scheduled:
        raise UsageError(
            f"{name} has no server step, so it takes no server_optimizer or server_lr."
        )
