"""What a round takes besides its State: the arrays that never change, and those of its plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.plan import Plan
from fedjax_sim.engine.columns import Columns
from fedjax_sim.engine.plan.layout import ExampleRows, Lane, Layout
from fedjax_sim.engine.scalars import RoundScalars


class Fixed(NamedTuple):
    """The arrays that all rounds share. As an argument, they are not compiled into the program."""

    data: dict[str, Columns]  # the splits that are whole on the device


@jax.tree_util.register_static
@dataclass(frozen=True)
class Limits:
    """For each pass, the most steps that any client takes. Reverse mode needs them static."""

    steps: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cohort:
    """The inputs that follow from a seed and a plan, and so can be made ahead of their round.

    Attributes:
        lanes, order, example_rows: As in the plan's Layout.
        streamed: The cohort's examples from the splits that are not whole on the device.
        arrivals: If the algorithm needs each message, the slots and the indices of the delivered
            clients, repeated up to int32 [2, slots].
        cases: The forms that the server's phase takes in these rounds: how many single messages it
            gets, which is a shape, or None where it is skipped because nothing arrives.
        case: The position of this round's form in `cases`.
        limits: Set where the round is to be differentiated.
    """

    lanes: Any
    order: Any
    example_rows: ExampleRows | None
    streamed: dict[str, Columns]
    arrivals: Any
    cases: tuple[int | None, ...] = field(metadata={"static": True})
    case: Any = None
    limits: Limits | None = None

    @classmethod
    def of(
        cls, algorithm: Algorithm, plan: Plan, layout: Layout, streamed: dict[str, Columns]
    ) -> "Cohort":
        arrivals, messages, slots = None, 0, len(layout.lanes)
        if algorithm.needs_each:
            delivered = (layout.slots[plan.delivered], plan.clients[plan.delivered])
            arrivals = np.array([np.resize(one, slots) for one in delivered], np.int32)
            messages = slots if algorithm.pads_each else len(delivered[0])
        due = algorithm.updates_when_empty or plan.delivered.any()
        cases = (messages if due else None,)
        return cls(layout.lanes, layout.order, layout.example_rows, streamed, arrivals, cases)

    @property
    def slots(self) -> Lane:
        """The lane table's columns, each [slots]."""
        return Lane.read(self.lanes.T)

    @property
    def clients(self) -> Any:
        """The client in each slot. An empty slot names some client too, and changes nothing."""
        return self.lanes[:, Lane._fields.index("index")]

    @property
    def delivered(self) -> Any:
        """Whether each slot's update arrives."""
        return self.lanes[:, Lane._fields.index("delivered")] > 0


class Inputs(NamedTuple):
    """The input of one round, or of several with a leading round axis on every array."""

    scalars: RoundScalars
    cohort: Cohort


def stack_cohorts(cohorts: Sequence[Cohort]) -> Cohort:
    """Cohorts of one capacity as one, with a leading axis."""
    cases = tuple(dict.fromkeys(one.cases[0] for one in cohorts))
    alike = [replace(one, cases=cases, case=cases.index(one.cases[0])) for one in cohorts]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *alike)
