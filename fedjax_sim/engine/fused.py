"""Many rounds of one or more trials in one dispatch: a loop around a `vmap` of the round.

The number of rounds is an argument, and the inputs have a fixed length, so one compiled loop runs
blocks of any length. A round's result therefore does not depend on the block that it is in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Uploads
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.inputs import Cohort, Fixed, Inputs
from fedjax_sim.engine.round import Round, commit, read, run_clients
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.server import Update
from fedjax_sim.engine.state.state import State


class Figures(NamedTuple):
    """What the rounds of a block measured. Each array is [room for rounds, trials, ...]."""

    by_slot: Mapping[str, Any]
    from_server: Mapping[str, Any]
    diverged: Any


@dataclass(frozen=True)
class FusedRounds:
    """Runs rounds until there have been enough, or until a trial has diverged.

    Attributes:
        round: The round, to be traced.
        series: For each trial, the position of its cohorts. Trials with the same plans share them.
        skips_empty: Whether there may be rounds in which nothing arrives and the server rests.
    """

    round: Round
    series: tuple[int, ...]
    skips_empty: bool

    def __call__(
        self,
        fixed: Fixed,
        states: list[State],
        scalars: RoundScalars,
        cohorts: list[Cohort],
        active: jax.Array,
        count: jax.Array,
    ) -> tuple[list[State], Figures, jax.Array]:
        """
        Args:
            fixed: The data and the frozen weights.
            states: Each trial's, with only the rows of its stores that these rounds use.
            scalars: [room for rounds, trials, ...].
            cohorts: Of each series, [room for rounds, ...].
            active: [trials]: false for a trial that only keeps a place.
            count: The rounds to run.

        Returns:
            The states, the figures, and the number of rounds that ran, a diverged one included.
        """

        # Traced once, although its shapes are needed before the loop that calls it.
        @partial(jax.jit, inline=True)
        def run(number: jax.Array, state: State) -> tuple[State, Figures]:
            now = jax.tree.map(lambda a: a[number], scalars)
            return self._all_trials(fixed, state, now, [one.at(number) for one in cohorts])

        def advance(so_far: tuple[Any, ...]) -> tuple[Any, ...]:
            number, state, figures, _ = so_far
            state, found = run(number, state)
            figures = jax.tree.map(lambda all, new: all.at[number].set(new), figures, found)
            return number + 1, state, figures, (found.diverged & active).any()

        several = len(states) > 1
        start, room = _stack(states) if several else states[0], len(scalars.counters)
        _, shapes = jax.eval_shape(run, count, start)
        blank = jax.tree.map(lambda a: jnp.zeros((room, *a.shape), a.dtype), shapes)
        ran, end, figures, _ = lax.while_loop(
            lambda so_far: (so_far[0] < count) & ~so_far[3],
            advance,
            (jnp.zeros_like(count), start, blank, jnp.zeros((), bool)),
        )
        return (
            [trees.pick(end, at) for at in range(len(states))] if several else [end],
            figures,
            ran,
        )

    def _all_trials(
        self, fixed: Fixed, state: State, scalars: RoundScalars, cohorts: list[Cohort]
    ) -> tuple[State, Figures]:
        if len(self.series) == 1:  # no batching at all
            state, found = self._trial(
                fixed, None, state, Inputs(trees.pick(scalars, 0), cohorts[0])
            )
            return state, jax.tree.map(lambda a: a[None], found)
        # Trials with one cohort share its keys, and its data is gathered and augmented once.
        if len(cohorts) == 1:
            inputs = Inputs(scalars._replace(counters=scalars.counters[0]), cohorts[0])
            ceiling, axis = None, None
        else:
            inputs = Inputs(scalars, _stack([cohorts[at] for at in self.series]))
            ceiling, axis = inputs.cohort.lanes.max(axis=0), 0
        axes: Any = (0, Inputs(RoundScalars(axis, 0), axis))  # type: ignore[arg-type]
        return jax.vmap(partial(self._trial, fixed, ceiling), axes)(state, inputs)

    def _trial(
        self, fixed: Fixed, ceiling: Any, state: State, inputs: Inputs
    ) -> tuple[State, Figures]:
        round = self.round
        if self.skips_empty:
            round = replace(round, server_phase=partial(_unless_empty, round.server_phase))
        outcome = run_clients(
            round.clients_phase, fixed, read(state, inputs.cohort), inputs, ceiling
        )
        # XLA then fuses nothing across the phases, and they round as those of a step do.
        proposal = round.conclude(fixed, state.server, lax.optimization_barrier(outcome), inputs)
        _, metrics, diverged = proposal.update
        found = Figures(proposal.measured, metrics, diverged)
        return commit(state, inputs.cohort, proposal), found


def _unless_empty(
    phase: Callable[..., Update], server: Tree, uploads: Uploads, *rest: Any
) -> Update:
    """The server's phase, or the same state and blank metrics if no update has arrived."""
    run = jax.jit(lambda: phase(server, uploads, *rest), inline=True)
    unchanged = trees.zeros_like(jax.eval_shape(run)._replace(server=None))._replace(server=server)
    return lax.cond(uploads.delivered > 0, run, lambda: unchanged)


def _stack(several: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *several)
