"""Chooses how many clients run side by side, from shapes, backend and total memory alone."""

import math
from typing import NamedTuple

import jax
import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.core import jaxprs, trees
from fedjax_sim.engine.devices import Devices
from fedjax_sim.engine.walks import Route


class Backend(NamedTuple):
    """A rough model of a step's time, in units of the time that one byte of a lane's work takes."""

    overhead: float  # of one iteration, whatever its width
    largest_lane: float  # bytes above which `vmap` only slows a step down
    memory_share: float  # of the device that a chunk may fill


_CPU = Backend(overhead=2e5, largest_lane=1e6, memory_share=0.1)
_ACCELERATOR = Backend(overhead=5e8, largest_lane=math.inf, memory_share=0.4)


def choose_chunk_size(costs: ClientCosts, route: Route, cohort: int, devices: Devices) -> int:
    """The width at which a typical cohort is estimated to finish soonest.

    Wider chunks share the overhead of an iteration. Narrower ones waste less on padded steps.
    """
    backend = _CPU if devices.platform == "cpu" else _ACCELERATOR
    step, *args = costs.training_step(route.microbatch)
    traced = jax.make_jaxpr(step)(*args).jaxpr
    equations = list(jaxprs.equations(traced))
    lane = 1 + sum(trees.nbytes(jaxprs.abstract(one.outvars)) for one in equations)
    convolves = any(one.primitive.name == "conv_general_dilated" for one in equations)
    if lane > backend.largest_lane or (convolves and backend is _CPU):
        return 1
    share = math.ceil(cohort / devices.count)
    widest = max(1, min(share, int(backend.memory_share * devices.memory / lane)))
    everyone = route.everyone
    work = everyone.steps * -(-everyone.batch // route.microbatch)
    typical = np.quantile(work, 1 - (np.arange(share) + 0.5) / share)

    def estimate(width: int) -> float:
        return typical[::width].sum() * (backend.overhead + width * lane)

    even_widths = {math.ceil(share / chunks) for chunks in range(1, share + 1)}
    return min(sorted(width for width in even_widths if width <= widest), key=estimate)
