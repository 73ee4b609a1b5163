"""fedjax_sim with one of its choices for a GPU made otherwise."""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import fedjax_sim as fs
from benchmarks.job import Job
from benchmarks.systems import ours
from fedjax_sim.engine.backend.gpu.backend import GpuBackend


def train(job: Job, after_round: Callable[[], None], choice: str) -> float:
    match choice.split("="):
        case ["convolutions", form]:
            change = patch.object(GpuBackend, "convolution_form", form)
        case ["inner_loops", "false"]:
            change = patch.object(GpuBackend, "step_model", GpuBackend.step_model._replace(wait=0))
        case ["precision", name]:
            change = patch.object(fs, "Simulation", partial(fs.Simulation, precision=name))
        case ["deterministic", "false"]:
            change = patch.object(fs, "Simulation", partial(fs.Simulation, deterministic=False))
        case _:
            raise ValueError(f"There is no choice {choice}.")
    with change:
        return ours.train(job, after_round)
