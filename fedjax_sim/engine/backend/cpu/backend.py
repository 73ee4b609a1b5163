"""The choices for a CPU."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
from jax.extend.core import JaxprEqn

from fedjax_sim.engine.backend import pooling
from fedjax_sim.engine.backend.base import Backend, Blockwise, StepModel
from fedjax_sim.engine.backend.cpu import (
    blockwise,
    convolutions,
    gradients,
    products,
    spectral,
    streams,
)
from fedjax_sim.engine.backend.rewriting import rewritten, rewritten_by_trace

_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # where the processor has such vectors
_TINY_OPTIONS = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 256,
}


class CpuBackend(Backend):
    """One stream for each core, and kernels that suit small batches and the caches."""

    rules = (
        convolutions.skip_padding,
        convolutions.channels_last,
        pooling.strided_slices,
        products.outer_products,
        products.explicit_transpose,
        products.row_blocks,
        products.batch_as_columns,
    )
    step_model = StepModel(
        overhead=6e4,
        largest_lane=1e5,
        batches_convolutions=False,
        tiny_lane=2e4,
        # From JAX 0.12 on, a loop of tiny steps runs as one kernel.
        tiny_overhead=2e3 if jax.__version_info__ >= (0, 12) else 6e4,
    )
    chunk_share = 0.1
    split_share = 0.04  # a copy saves little over the mapped file
    state_share = 0.05
    block_state_bytes = 2**22
    uses_host_memory = True
    has_reduced_precision = False
    brief_options: ClassVar[dict[str, Any]] = {"xla_backend_optimization_level": 1}
    slice_inputs = 2**16  # which fit in the caches
    slice_outputs = 2**24
    fixed_slices = True
    history_block = 64

    def compiler_options(self, *, tiny: bool) -> dict[str, Any]:
        return dict(_TINY_OPTIONS if tiny else _OPTIONS)

    def accelerate_training(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return rewritten_by_trace(
            step, lambda jaxpr: (gradients.fourier_transforms(jaxpr), *self.rules)
        )

    def count_streams(self) -> int:
        return streams.available()

    def launch(self, stream: int, compiled: Callable[..., Any], *args: Any) -> Any:
        return streams.launch(stream, compiled, *args)

    def blockwise_forward(self, equations: Sequence[JaxprEqn]) -> Blockwise | None:
        if not (blockwise.is_worthwhile(equations) and all(map(spectral.is_stable, equations))):
            return None
        rules = (spectral.fourier_transforms, *self.rules)
        return lambda forward, blocks: blockwise.map_blocks(rewritten(forward, rules), blocks)
