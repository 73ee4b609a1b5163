"""The algorithm contract: pure state transitions, written for one client.

    server, state = init_server(model), init_client(model)
    down          = broadcast(server)              # counted as bytes down
    for each pass over the client's data:
        carry     = begin(the previous pass's carry)
        carry     = step(carry, batch)             # once for each real batch
    upload        = end(carry)                     # its message is counted as bytes up
    uploads       = the weighted sum of receive(upload.message) over delivered clients
    server        = update(server, uploads)

Every hook also takes a context, as its last argument.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.federation import Federation, Roster
from fedjax_sim.core.guarantee import Guarantee
from fedjax_sim.core.hooks import check_hooks
from fedjax_sim.core.hparams import Check, check_changes, check_defaults, check_hparams
from fedjax_sim.core.passes import TRAIN, Adaptation, Pass, Poll
from fedjax_sim.core.plan import Charges, Plan, Sampler, uniform
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Metric, Model
from fedjax_sim.core.trees import Scalar, Tree

_ARGUMENTS = {
    "init_server": "model, context",
    "init_client": "model, context",
    "init_example": "context",
    "broadcast": "server, client",
    "end": "carry, client",
    "receive": "message, client",
    "update": "server, uploads, context",
    "global_model": "server, context",
    "client_model": "server, client",
    "diagnose": "server, context",
    "revise_plan": "plan, generator",
    "check_client": "name, examples",
    "schedule": "federation, seed",
    "charge": "federation, round, charges",
    "unsent_bytes": "context",
}


class Upload(NamedTuple):
    """The result of a client's round. Only `message` costs bytes."""

    message: Tree
    weight: Scalar  # its weight in the server's sum
    state: Tree = None  # kept until the client's next round
    metrics: Mapping[str, Scalar] = {}  # such as "train_loss"; logged, unless named "_like_this"


class Aside(NamedTuple):
    """A piece of a message that costs no bytes, such as a diagnostic for the simulation."""

    value: Tree


class Unweighted(NamedTuple):
    """A piece of a received message that is summed without weights, and so exactly if integer."""

    value: Tree


class Each(NamedTuple):
    """The delivered uploads one by one, in the plan's order. Only `pads_each` adds padding."""

    messages: Tree  # leaves [delivered, ...]
    weights: jax.Array  # [delivered]
    clients: jax.Array  # [delivered], indices


class Uploads(NamedTuple):
    """What reaches the server in a round."""

    sum: Tree  # of weight * message
    weight: jax.Array  # the sum of the weights
    delivered: jax.Array  # the number of delivered clients
    metrics: Mapping[str, jax.Array]  # the clients' metrics, each summed with the same weights
    measured: Mapping[str, jax.Array]  # their plain sums, undelivered clients too; for diagnostics
    each: Each | None = None  # only for an algorithm that `needs_each`

    @property
    def mean(self) -> Tree:
        """The weighted mean of the messages."""
        return trees.scale(1 / self.weight, self.sum)


class Tiers(NamedTuple):
    """Kinds of client that differ in their shapes, and so in their FLOPs and bytes."""

    algorithms: tuple["Algorithm", ...]  # what a client of each tier runs, the largest first
    assign: Callable[[Roster], np.ndarray]  # -> each client's position among those


@dataclass(frozen=True, kw_only=True, eq=False)
class Algorithm:
    """A federated algorithm. Most are easier to write as a `Part` of federated averaging.

    Attributes:
        name: For messages and logs.
        init_server: (initial model, context) -> server state. It may raise UsageError to refuse
            the task or the training settings.
        broadcast: (server state, client) -> the message to that client.
        passes: The client's loops over its data, in order.
        end: (the last carry, client) -> Upload.
        update: (server state, Uploads, context) -> (server state, scalar metrics by name).
        global_model: (server state, context) -> the Model that is evaluated and saved. It has only
            the arrays that all clients share, so with a `client_model` it may lack some or all.
        client_model: (server state, client) -> the Model that a client is evaluated with, where
            that is not the global one.
        adaptation: Changes that model before it is scored. `client.down` is the server's state.
        poll: An exchange with the cohort before the round's own.
        metrics: Scores that evaluation reports beside the task's.
        unsent_bytes: (an abstract context) -> by client index, the bytes of its message that are
            padding, and are not charged.
        diagnose: (server state, context) -> scalars by name that cost too much for every round.
            A run logs them at each evaluation, and counts no FLOPs for them. A "feasible" of 0
            says that the model breaks the method's constraints, and a run that ends so warns.
        init_client: (initial model, context) -> the state of a client that has not taken part.
        init_example: (context) -> the initial state of one example, for a `per_example` pass.
        receive: (message, client) -> what the server adds up: the place to decode a message.
        hparams: Numbers or schedules, which hooks read as traced arrays from their context. It
            holds a read-only copy of them.
        hparam_checks: For any of `hparams`, (name, value) -> None, which raises UsageError to
            refuse the value. `with_hparams` applies the checks to new values too.
        defaults: Values for fields of `Training`, which apply where the user leaves them at None.
        rate_factor: A factor on the default `client_lr` of SGD, if its steps are longer than plain
            ones. A rate that the user gives is left alone.
        constants: What else is built into it, as numbers or text. A run folder records them, and
            is not resumed with others.
        needs: The task's capabilities that it uses, and "public" if `update` reads public data.
        needs_each: `update` reads `uploads.each`, so the cohort's messages are held at once.
        pads_each: `update` reads only the first `uploads.delivered` rows of `uploads.each`. More
            may then follow, so that cohorts of different sizes share a compilation.
        sampler: How its cohorts are drawn, unless the simulation is given another sampler.
        revise_plan: (a round's plan, generator) -> the plan with the method's own step budgets
            or dropped clients.
        schedule: (federation, seed) -> the plans of all rounds in turn, with their charges, in
            place of synchronous rounds. Time is then always simulated.
        plan_fields: The names of the `fields` of those plans, which hooks read from their context.
        charge: (federation, round, a star's charges) -> the charges on the method's own links.
        tiers: What each client is charged for, where clients differ in size.
        default_cohort: Its own default for `clients_per_round`.
        check_client: (a client's name, its training examples as stored) -> None. It may raise
            UsageError to refuse the data.
        full_participation: Every client must take part in every round.
        everyone_by_default: Its default cohort is every client, though a smaller one is allowed.
        updates_when_empty: `update` runs even when nothing was delivered.
        contains_divergence: Its server bounds what one client can do, so a client's loss that is
            not finite is logged and ends nothing.
        pooled: It trains on one client that holds all training data, and nothing is transmitted.
        guarantee: Its differential privacy. Cohorts are then drawn only as that allows,
            and each round logs "epsilon".
    """

    name: str
    init_server: Callable[[Model, Context], Tree]
    broadcast: Callable[[Tree, Client], Tree]
    passes: tuple[Pass, ...]
    end: Callable[[Tree, Client], Upload]
    update: Callable[[Tree, Uploads, Context], tuple[Tree, Mapping[str, Scalar]]]
    global_model: Callable[[Tree, Context], Model]
    client_model: Callable[[Tree, Client], Model] | None = None
    adaptation: Adaptation | None = None
    poll: Poll | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    unsent_bytes: Callable[[Context], np.ndarray] | None = None
    diagnose: Callable[[Tree, Context], Mapping[str, Scalar]] = lambda server, context: {}
    init_client: Callable[[Model, Context], Tree] = lambda model, context: None
    init_example: Callable[[Context], Tree] = lambda context: None
    receive: Callable[[Tree, Client], Tree] = lambda message, client: message
    hparams: Mapping[str, float | Schedule] = field(default_factory=dict)
    hparam_checks: Mapping[str, Check] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rate_factor: float = 1.0
    constants: Mapping[str, float | str] = field(default_factory=dict)
    needs: frozenset[str] = frozenset()
    needs_each: bool = False
    pads_each: bool = False
    sampler: Sampler = uniform
    revise_plan: Callable[[Plan, np.random.Generator], Plan] | None = None
    schedule: Callable[[Federation, int], Iterator[Plan]] | None = None
    plan_fields: tuple[str, ...] = ()
    charge: Callable[[Federation, int, Charges], Charges] | None = None
    tiers: Tiers | None = None
    default_cohort: int | None = None
    check_client: Callable[[str, Mapping[str, np.ndarray]], None] | None = None
    full_participation: bool = False
    everyone_by_default: bool = False
    updates_when_empty: bool = False
    contains_divergence: bool = False
    pooled: bool = False
    guarantee: Guarantee | None = None

    def __post_init__(self) -> None:
        # A change in place would pass every check, and could falsify a guarantee.
        for name in ("hparams", "hparam_checks", "defaults", "constants", "metrics"):
            if not isinstance(given := getattr(self, name), MappingProxyType):
                object.__setattr__(self, name, MappingProxyType(dict(given)))
        check_hparams(self.hparams, self.hparam_checks)
        check_defaults(self.defaults)
        check_hooks(self.name, self, _ARGUMENTS)
        for name, value in self.constants.items():
            if not isinstance(value, Real | str):
                raise UsageError(f"The constant {name!r} must be a number or text, not {value!r}.")
        if sum(pass_.name == TRAIN for pass_ in self.passes) != 1:
            raise UsageError(f"{self.name} must have exactly one pass named {TRAIN!r}.")
        if self.adaptation and not self.client_model:
            raise UsageError(
                f"{self.name} has an adaptation, and no client_model to start it from."
            )
        if len({pass_.split for pass_ in self.passes if pass_.per_example}) > 1:
            raise UsageError(f"{self.name} keeps state for the examples of more than one split.")

    def __deepcopy__(self, memo: object) -> "Algorithm":
        return self

    @property
    def main(self) -> int:
        """The position of the pass named "train"."""
        return [pass_.name for pass_ in self.passes].index(TRAIN)

    def with_hparams(self, /, **values: float | Schedule) -> "Algorithm":
        """A copy with other values for some of `hparams`. The copy has the very same hooks.

        Args:
            values: Numbers or schedules, by their names in `hparams`. A name that is a Python
                keyword may have a trailing underscore, as in `lambda_`.

        Raises:
            UsageError: A name is unknown, a value is out of range, or the change could void the
                algorithm's privacy guarantee.

        >>> from fedjax_sim import fedntd
        >>> dict(fedntd().with_hparams(tau=3.0).hparams)
        {'beta': 1.0, 'tau': 3.0}
        """
        changes = check_changes(self.name, self.hparams, self.hparam_checks, values)
        if self.guarantee and changes:
            raise UsageError(
                f"Changing {', '.join(changes)} could void the guarantee of {self.name}. Build it "
                "again with the new values."
            )
        return replace(self, hparams={**self.hparams, **changes})

    def __add__(self, other: "Algorithm") -> "Algorithm":
        check_addend(other)
        raise UsageError(
            f"{self.name} cannot be combined with {other.name}: {self.name} defines its own round "
            "and is not a variant of federated averaging."
        )


def check_addend(other: Any) -> None:
    """Refuses to add anything but an Algorithm to one."""
    wanted = "an Algorithm, as from calling fedprox() or compose(part)"
    check_kind("What is added to an algorithm", other, Algorithm, wanted)
