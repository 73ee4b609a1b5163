"""How many clients fit, and how many should run side by side.

Both follow from shapes, the backend, its cores and total memory alone, so a rerun chooses the same.
"""

import math
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from fedjax_sim.core import jaxprs, trees
from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.batches import BatchPlan
from fedjax_sim.engine.plan.layout import Capacity
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.shapes import Shapes


class Chunking(NamedTuple):
    """How a device's share of a cohort runs."""

    chunk_size: int  # clients under one `vmap`
    streams: int  # loops over chunks that run at the same time
    tiny: bool = False  # whether steps are best compiled with no threads or libraries
    inner_steps: int = 1  # local steps in a loop of fixed length, which the host does not wait for


_PRODUCTS = (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)
_STREAM_OVERHEAD = 1e6  # in the units of StepModel
_UNFUSED = 10  # so many more such overheads for a round on streams, which cannot share a dispatch
_COHORT_SHARE = 0.25  # of memory for a cohort's messages, or its state; both get copied once
_MOST_TRIALS = 64  # each has an open run folder, and arguments of its own to the compiled round
_MOST_ROUNDS, _BLOCK_INPUT_BYTES = 256, 2**22
_SERVER_COPIES = 6  # a trial's state before and after, both stacked too, and its running sums
_WORK_PER_FROZEN = 120  # bytes of all lanes for each frozen weight, past which more gain little


class Sizing:
    """Sizes for one program on some devices."""

    def __init__(self, program: Program, shapes: Shapes, devices: Devices) -> None:
        self._program, self._shapes, self._devices = program, shapes, devices
        self._model = devices.backend.step_model
        self._route = program.routes[program.main]
        self._frozen_bytes = trees.nbytes(program.task.frozen)

    def check_fits(self, cohort: int) -> None:
        """Refuses a cohort that is too large for what a round holds of all its clients at once."""
        algorithm, allowed = self._program.algorithm, _COHORT_SHARE * self._devices.memory
        if (needed := trees.nbytes(self._shapes.initial.server)) > allowed:
            raise UsageError(
                f"The server of {algorithm.name} holds {needed / 1e9:.1f} GB, of which a round "
                f"makes copies, and {allowed / 1e9:.1f} GB fit. Choose a smaller model, or if it "
                "holds many models, fewer nodes or a lower max_staleness."
            )
        held = {"client states": self._shapes.initial.client}
        if algorithm.needs_each:
            held["updates"] = self._shapes.upload.message
        for what, one in held.items():
            if (needed := cohort * trees.nbytes(one)) > allowed:
                raise UsageError(
                    f"{algorithm.name} holds all {cohort} {what} of a cohort at once: "
                    f"{needed / 1e9:.1f} GB, where {allowed / 1e9:.1f} GB fit. Lower "
                    "clients_per_round."
                )

    @property
    def chunk_bytes(self) -> float:
        """The memory that a chunk's step may take, beside the clients' state and frozen weights."""
        devices, clients = self._devices, self._program.population.num_clients
        state = clients * trees.nbytes(self._shapes.initial.client)
        resident = state <= devices.state_bytes and not devices.backend.uses_host_memory
        held = state * resident + self._frozen_bytes
        return devices.backend.chunk_share * (devices.memory - held)

    def widest(self, program: Program) -> int:
        """The most lanes that fit with the largest microbatch of `program`, on the same model."""
        growth = max(route.microbatch for route in program.routes) / self._route.microbatch
        return max(1, int(self.chunk_bytes / (self.lane_bytes * max(growth, 1))))

    def narrowed(self, chunking: Chunking, program: Program) -> Chunking:
        """As much of a chunking as fits with the microbatches of `program`."""
        room = self.widest(program)
        width = min(chunking.chunk_size, room)
        return Chunking(width, min(chunking.streams, room // width))

    def trials(self, cohort: int) -> int:
        """The most trials to vmap at once: as many as fit, if that is faster than taking turns."""
        if not self._vectorizes:
            return 1
        initial, program = self._shapes.initial, self._program
        held = _SERVER_COPIES * trees.nbytes(initial.server)
        held += (program.population.num_clients + 2 * cohort) * trees.nbytes(initial.client)
        held += len(program.example_split or ()) * trees.nbytes(initial.example)
        if program.algorithm.needs_each:
            held += cohort * trees.nbytes(self._shapes.upload.message)
        fit = int(_COHORT_SHARE * self._devices.memory / (1 + held))
        return max(1, min(_MOST_TRIALS, self.widest(program), fit))

    def rounds(self, capacity: Capacity, slots: int, series: int, trials: int) -> int:
        """The most rounds of a block, whose inputs and state are copied whatever its length.

        Args:
            capacity: Of each round.
            slots: The length of its lane table.
            series: The distinct plans of a round.
            trials: Those that run side by side.
        """
        initial, columns = self._shapes.initial, len(BatchPlan._fields) * len(self._program.routes)
        inputs = 4 * series * (capacity.order + slots * columns + 4 * capacity.examples)
        state = slots * trees.nbytes(initial.client)
        state += capacity.examples * trees.nbytes(initial.example)
        by_state = self._devices.backend.block_state_bytes // (1 + trials * state)
        return max(1, min(_MOST_ROUNDS, _BLOCK_INPUT_BYTES // inputs, by_state))

    def chunking(self, cohort: int, chunk_size: int = 0, trials: int = 1) -> Chunking:
        """The chunking in which a typical cohort is estimated to finish soonest.

        Wider chunks share the overhead of an iteration, and one reading of the frozen weights.
        Narrower ones waste less on padded steps. Streams divide the work, and each has an overhead
        of its own.
        """
        model, devices, lane = self._model, self._devices, self.lane_bytes * trials
        lanes = max(self.widest(self._program), self._sharing)
        everyone, room = self._route.everyone, max(1, lanes // trials)
        work = everyone.steps * -(-everyone.batch // self._route.microbatch)
        share = math.ceil(cohort / devices.count)
        typical = np.quantile(work, 1 - (np.arange(share) + 0.5) / share)

        tiny = lane <= model.tiny_lane
        overhead = model.tiny_overhead if tiny else model.overhead
        overhead += model.product_overhead * _count_products(self._step) + self._frozen_bytes

        def estimate(chunking: Chunking) -> float:
            chunks = typical[:: chunking.chunk_size] * (overhead + chunking.chunk_size * lane)
            host = (chunking.streams + _UNFUSED * (chunking.streams > 1)) * _STREAM_OVERHEAD
            return max(chunks[0], chunks.sum() / chunking.streams) + host

        if chunk_size or not self._vectorizes:
            widths = [min(chunk_size or 1, share)]
        else:
            even = {math.ceil(share / chunks) for chunks in range(1, share + 1)}
            widths = sorted(width for width in even if width <= room)
        most = devices.streams if trials == 1 else 1
        choices = (
            Chunking(width, streams, tiny)
            for width in widths
            for streams in range(1, max(1, min(most, room // width)) + 1)
        )
        best = min(choices, key=estimate)
        return best._replace(
            inner_steps=self._inner_steps(share, best, overhead + best.chunk_size * lane)
        )

    def _inner_steps(self, share: int, chunking: Chunking, step_time: float) -> int:
        """The inner loop length with the least cost in waits and in steps past a chunk's last."""
        if not self._model.wait:
            return 1
        steps = self._route.everyone.steps
        if steps.min() == steps.max():
            return max(1, int(steps[0]))
        longest = np.quantile(steps, 1 - (np.arange(0, share, chunking.chunk_size) + 0.5) / share)
        return max(1, int(math.sqrt(2 * longest.mean() * self._model.wait / step_time)))

    @cached_property
    def _vectorizes(self) -> bool:
        """Whether steps side by side can be faster than one after another."""
        if self._route.short_sizes:  # under `vmap`, each step would run at every size
            return False
        convolves = any(one.primitive is jax.lax.conv_general_dilated_p for one in self._step)
        small = self.lane_bytes <= self._model.largest_lane or self._sharing > 1
        return small and (self._model.batches_convolutions or not convolves)

    @cached_property
    def _sharing(self) -> int:
        """The lanes that gain by sharing their products with frozen weights, and that fit.

        It is 0 unless those weights outweigh a client's own. `widest` counts every intermediate
        value of a step, which in a deep model is several times those that are in use at once.
        """
        if self._frozen_bytes <= trees.nbytes(self._shapes.costs.carries[-1]):
            return 0
        fit = int(self.chunk_bytes / (1 + _live_bytes(self._traced)))
        entries = trees.size(self._program.task.frozen)
        return min(fit, _WORK_PER_FROZEN * entries // self.lane_bytes)

    @cached_property
    def _traced(self) -> Jaxpr:
        step, *args = self._shapes.costs.step(self._program.main, self._route.microbatch)
        traced = jax.make_jaxpr(step)(*args).jaxpr
        return jaxprs.edit(traced, jaxprs.without_widened) if self._frozen_bytes else traced

    @cached_property
    def _step(self) -> list[JaxprEqn]:
        return list(jaxprs.equations(self._traced))

    @cached_property
    def lane_bytes(self) -> int:
        """The bytes of every intermediate value in one client's step, patches included."""
        workspace = sum(map(self._devices.backend.workspace_bytes, self._step))
        return 1 + workspace + sum(trees.nbytes(jaxprs.abstract(one.outvars)) for one in self._step)


def _live_bytes(jaxpr: Jaxpr) -> int:
    """The most bytes of intermediate values that are in use at once, in the program's own order."""
    sizes = {var: trees.nbytes(jaxprs.abstract([var])) for one in jaxpr.eqns for var in one.outvars}
    live, most = set(jaxprs.variables(jaxpr.outvars)), 0
    for equation in reversed(jaxpr.eqns):
        live.update(jaxprs.variables(equation.invars), equation.outvars)
        inner = max(map(_live_bytes, jaxprs_in_params(equation.params)), default=0)
        most = max(most, inner + sum(sizes.get(var, 0) for var in live))
        live.difference_update(equation.outvars)
    return most


def _count_products(equations: list[JaxprEqn]) -> int:
    """The products and convolutions that run, given the equations of a program at every depth."""
    count = sum(one.primitive in _PRODUCTS for one in equations)
    for loop in (one for one in equations if one.primitive is jax.lax.scan_p):
        inner = [one for body in jaxprs_in_params(loop.params) for one in jaxprs.equations(body)]
        count += (loop.params["length"] - 1) * sum(one.primitive in _PRODUCTS for one in inner)
    return count
