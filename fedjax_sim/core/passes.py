"""Loops over a client's data: in its round, and before it is scored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.hooks import check_hooks
from fedjax_sim.core.task import Model
from fedjax_sim.core.training import Batches, Training
from fedjax_sim.core.trees import Tree

TRAIN = "train"


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One loop over batches of a client's data.

    Attributes:
        begin: (the previous pass's carry or None, client) -> carry.
        step: (carry, batch, client) -> carry.
        name: Passes of one name draw the same batches in every algorithm. The one named "train"
            has the plan's step budget and the augmentation, and counts as local steps.
        split: The split it reads.
        batches: Its batch plan, or a function from the run's Training to one. None is the run's.
        per_example: `step` is (carry, examples, client) -> (carry, the examples' new state), and
            finds their present state in `examples.state`. It needs a fixed batch size.
        diagnostic: It only measures, and its FLOPs are not charged to the client.
    """

    begin: Callable[[Tree, Client], Tree]
    step: Callable[..., Tree]
    name: str = TRAIN
    split: str = "train"
    batches: Batches | Callable[[Training], Batches] | None = None
    per_example: bool = False
    diagnostic: bool = False

    def __post_init__(self) -> None:
        arguments = {"begin": "carry, client", "step": "carry, batch, client"}
        check_hooks(f"the pass {self.name!r}", self, arguments)


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """What a client does with its own training examples before it is scored.

    It changes no state and costs nothing. Its `client_lr` is without decay or warm-up.

    Attributes:
        begin: (the client's model, client) -> carry.
        step: (carry, batch, client) -> carry.
        end: (carry, client) -> the Model that is scored.
        batches: As in `Pass`.
        skips: (a client's state) -> whether it takes no steps, as when it has trained before.
    """

    begin: Callable[[Model, Any], Tree]
    step: Callable[[Tree, Batch, Any], Tree]
    end: Callable[[Tree, Any], Model]
    batches: Batches | Callable[[Training], Batches] | None = None
    skips: Callable[[Tree], Any] | None = None

    def __post_init__(self) -> None:
        arguments = {"begin": "model, client", "step": "carry, batch, client"}
        check_hooks("an adaptation", self, arguments | {"end": "carry, client", "skips": "state"})

    def with_client(self, change: Callable[[Client], Client]) -> "Adaptation":
        """This adaptation, whose hooks are given `change(client)` in place of the client."""
        hooks = {name: changed(getattr(self, name), change) for name in ("begin", "step", "end")}
        return replace(self, **hooks)


class Poll(NamedTuple):
    """An earlier exchange with a round's cohort, whose result is in the round's broadcast.

    It is charged with the round, so the algorithm's broadcast and message hold those of both.
    """

    report: Callable[[Tree, Client], Any]  # (the first pass's carry, client) -> Upload
    # (server, Uploads, context) -> what it broadcasts from
    answer: Callable[[Tree, Any, Context], Tree]


def changed(hook: Callable[..., Any], change: Callable[[Client], Client]) -> Callable[..., Any]:
    """`hook`, with `change` applied to the client that is its last argument."""
    return lambda *arguments: hook(*arguments[:-1], change(arguments[-1]))


def batches_of(
    given: Batches | Callable[[Training], Batches] | None, training: Training
) -> Batches:
    """The batches that a pass asks for under these settings."""
    return (given(training) if callable(given) else given) or training.batches
