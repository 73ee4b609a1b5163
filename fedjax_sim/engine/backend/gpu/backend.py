"""The choices for a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from jax.extend.core import JaxprEqn

from fedjax_sim.engine.backend.base import Backend, StepModel
from fedjax_sim.engine.backend.gpu import convolutions
from fedjax_sim.engine.backend.rewriting import rewritten


class GpuBackend(Backend):
    """Wide chunks, loops that the host seldom waits for, and two forms of clients' convolutions.

    Attributes:
        convolution_form: For convolutions in which each lane has a kernel of its own.
    """

    convolution_form: convolutions.Form = "by_layer"
    # Assumed, and not measured: 3 TB/s, a few microseconds a kernel, and twenty for a wait.
    step_model = StepModel(overhead=1e8, product_overhead=3e7, wait=6e7)
    deterministic_options: ClassVar[dict[str, Any]] = {"xla_gpu_deterministic_ops": True}

    def prepare_program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return rewritten(function, [partial(convolutions.grouped, self.convolution_form)])

    def workspace_bytes(self, equation: JaxprEqn) -> int:
        return convolutions.patch_bytes(self.convolution_form, equation)
