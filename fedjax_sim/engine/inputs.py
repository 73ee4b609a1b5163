"""What a round takes besides its State: the arrays that never change, and those of its plan."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.task import Params
from fedjax_sim.engine.columns import Columns
from fedjax_sim.engine.plan.layout import ExampleRows, Lane, Layout
from fedjax_sim.engine.scalars import RoundScalars


class Fixed(NamedTuple):
    """The arrays that all rounds share. As an argument, they are not compiled into the program."""

    data: dict[str, Columns]  # the splits that are whole on the device
    frozen: Params  # the task's frozen weights
    public: Columns | None  # the server's own examples, if the algorithm needs any


@jax.tree_util.register_static
@dataclass(frozen=True)
class Limits:
    """For each pass, the most steps that any client takes. Reverse mode needs them static."""

    steps: tuple[int, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Room:
    """The steps for which a client has room in the pass named "train". It is a shape."""

    steps: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cohort:
    """The inputs that follow from a seed and a plan, and so can be made ahead of their round.

    Attributes:
        lanes, order, example_rows: As in the plan's Layout.
        streamed: The cohort's examples from the splits that are not whole on the device. Such
            rounds come one at a time.
        arrivals: If the algorithm needs each message, the slots and the indices of the delivered
            clients, repeated up to int32 [2, slots].
        fields: The plan's, in its order, and padded to int32 [slots].
        room: From the Layout's capacity.
        cases: The forms that the server's phase takes in these rounds: how many single messages it
            gets, which is a shape, or None where it is skipped because nothing arrives.
        case: The position of this round's form in `cases`.
        limits: Set where the round is to be differentiated.
        places: Each slot's row, where the State holds only a part of the clients' store.
    """

    lanes: Any
    order: Any
    example_rows: ExampleRows | None
    streamed: dict[str, Columns]
    arrivals: Any
    fields: dict[str, Any]
    room: Room
    cases: tuple[int | None, ...] = field(metadata={"static": True})
    case: Any = None
    limits: Limits | None = None
    places: Any = None

    @classmethod
    def of(cls, algorithm: Algorithm, layout: Layout, streamed: dict[str, Columns]) -> "Cohort":
        """The cohort of a layout's rounds, with a leading round axis."""
        (rounds, slots, _), delivered = layout.lanes.shape, layout.plan.delivered
        counts = np.bincount(layout.owners[delivered], minlength=rounds).tolist()
        arrivals, messages = None, [0] * rounds
        if algorithm.needs_each:
            arrived = (layout.slots[delivered], layout.plan.clients[delivered])
            by_round = zip(
                *(np.split(one, np.cumsum(counts[:-1], dtype=int)) for one in arrived), strict=True
            )
            arrivals = np.array(
                [[np.resize(one, slots) for one in two] for two in by_round], np.int32
            )
            messages = [slots] * rounds if algorithm.pads_each else counts
        forms = [
            number if count or algorithm.updates_when_empty else None
            for number, count in zip(messages, counts, strict=True)
        ]
        cases = tuple(dict.fromkeys(forms))
        case = np.array([cases.index(form) for form in forms])
        fields = {
            name: np.array([np.resize(one.fields[name], slots) for one in layout.plans], np.int32)
            for name in algorithm.plan_fields
        }
        tables = (layout.lanes, layout.order, layout.example_rows)
        return cls(*tables, streamed, arrivals, fields, Room(layout.capacity.steps), cases, case)

    def at(self, round: Any) -> "Cohort":
        """The cohort of the round at this position, which may be traced."""
        own = jax.tree.map(lambda rounds: rounds[round], replace(self, streamed={}))
        return replace(own, streamed=self.streamed)  # which never has a round axis

    @property
    def slots(self) -> Lane:
        """The lane table's columns, each [slots]."""
        return Lane.read(self.lanes.T)

    @property
    def clients(self) -> Any:
        """The client in each slot. An empty slot names some client too, and changes nothing."""
        return self.lanes[..., Lane._fields.index("index")]

    @property
    def client_rows(self) -> Any:
        """Each slot's row in the State's store of client state."""
        return self.clients if self.places is None else self.places

    @property
    def delivered(self) -> Any:
        """Whether each slot's update arrives."""
        return self.lanes[:, Lane._fields.index("delivered")] > 0


class Inputs(NamedTuple):
    """The input of one round, or of several with a leading round axis on every array."""

    scalars: RoundScalars
    cohort: Cohort
