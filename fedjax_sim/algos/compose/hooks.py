"""What the two sides of federated averaging share: its messages, and each part's view of them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import optax

from fedjax_sim.algos.compose import combining
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Aside
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.trees import Tree

FROZEN = "frozen_arrays"  # among `parts`: what a part's `freeze` gave


class Server(NamedTuple):
    """The server's state."""

    model: Model  # personal arrays keep their initial values here
    optimizer: optax.OptState
    parts: dict[str, Tree]  # each part's state, by its name

    def with_part(self, name: str, state: Tree) -> "Server":
        """This state with that of one part set."""
        return self._replace(parts=self.parts | {name: state})


class Payload(NamedTuple):
    """A message in either direction, or a client's state."""

    model: Model  # down: the shared arrays; up: their change; state: the personal arrays
    parts: dict[str, Tree]  # each part's share, by its name


def merge(a: Model, b: Model) -> Model:
    """The arrays of both, and those of `b` where both have a name."""
    return Model(a.params | b.params, a.buffers | b.buffers)


def task_of(client: Client) -> Task:
    """The task with the frozen arrays that the client has from the server."""
    frozen = client.down.parts.get(FROZEN, {})
    return client.task.with_frozen(frozen.value if isinstance(frozen, Aside) else frozen)


class Hooks:
    """The base of the hooks of an Algorithm that runs federated averaging with these parts."""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.personal = self.owner("personal").personal

    def owner(self, hook: str) -> Part:
        """The part that sets `hook`, or one that sets nothing."""
        return next((p for p in self.parts if getattr(p, hook) is not None), Part(name=""))

    def subset(self, model: Model, *, personal: bool) -> Model:
        """The personal arrays of `model`, or else its shared arrays."""
        if callable(chosen := self.personal):
            own = set(chosen(model))
        else:
            own = {
                name for name in model.params | model.buffers if chosen and re.search(chosen, name)
            }
        return Model(*({k: v for k, v in one.items() if (k in own) == personal} for one in model))

    def context(self, part: Part, context: Context) -> Context:
        """`context` with the part's own key, and its hyperparameters under its own names."""
        hparams = combining.hparams_for(part, self.parts, context.hparams)
        return replace(context, key=keys.derive(context.key, part.name), hparams=hparams)

    def local(self, part: Part, client: Client, surveys: Mapping[str, Tree]) -> Local:
        """The client's context as `part` sees it, with the part's own broadcast and state."""
        own = {
            "down": client.down.parts.get(part.name),
            "state": client.state.parts.get(part.name),
            "task": task_of(client),
        }
        return Local(
            **(vars(self.context(part, client)) | own),
            received=merge(client.down.model, client.state.model),
            params=client.down.model.params,
            survey=surveys.get(part.name),
        )

    def locals(self, client: Client, surveys: Mapping[str, Tree]) -> Iterator[tuple[Part, Local]]:
        return ((part, self.local(part, client, surveys)) for part in self.parts)
