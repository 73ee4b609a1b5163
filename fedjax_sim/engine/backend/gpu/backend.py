"""The choices for a GPU."""

from typing import Any

from fedjax_sim.engine.backend import pooling
from fedjax_sim.engine.backend.base import Backend
from fedjax_sim.engine.backend.gpu import convolutions


class GpuBackend(Backend):
    """Convolutions as batched matrix products, and operations that are deterministic."""

    rules = (convolutions.patch_products, pooling.strided_slices)

    def compiler_options(self, *, tiny: bool) -> dict[str, Any]:
        return {"xla_gpu_deterministic_ops": True}  # or a rerun would differ in its last bits
