"""The clients' phase of an algorithm that first polls its cohort."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fedjax_sim.algos.compose.composite import fields_of
from fedjax_sim.core import numerics
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.task import Params
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.clients import Outcome, Shared
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.scalars import RoundScalars


def poll_of(program: Program) -> Program:
    """The program whose clients reply to the poll. Its later passes idle, so layouts fit both."""
    algorithm = program.algorithm
    assert algorithm.poll is not None
    first, *later = algorithm.passes
    idle = (
        replace(one, begin=lambda carry, _: carry, step=lambda carry, *_: carry) for one in later
    )
    replying = replace(
        Algorithm(**fields_of(algorithm)),
        passes=(first, *idle),
        end=algorithm.poll.report,
        receive=lambda message, client: message,
        needs_each=False,
    )
    return replace(program, algorithm=replying)


def answer(
    program: Program, server: Tree, replies: Uploads, scalars: RoundScalars, frozen: Params
) -> Tree:
    """The state that the server broadcasts from once it has the replies, which may be none."""
    assert program.algorithm.poll is not None
    replies = replies._replace(weight=numerics.one_for_zero(replies.weight))
    return program.algorithm.poll.answer(server, replies, program.context(scalars, frozen))


@dataclass(frozen=True)
class Polled:
    """Runs the poll, the server's `answer` to it, and then the clients' own phase."""

    poll: Callable[..., Outcome]
    answer: Callable[..., Tree]
    phase: Callable[..., Outcome]

    def __call__(self, shared: Shared, *cohort: Any) -> Outcome:
        replies = self.poll(shared, *cohort).uploads
        server = self.answer(shared.server, replies, shared.scalars, shared.frozen)
        return self.phase(shared._replace(server=server), *cohort)
