"""Backend: the choices that depend on the platform."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from jax.extend.core import JaxprEqn

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend import pooling
from fedjax_sim.engine.backend.rewriting import Rule, rewritten

Blockwise = Callable[[Callable[[Tree], Tree], Tree], Tree]
"""(forward, blocks of rows) -> what `jax.vmap(forward)(blocks)` gives, to rounding."""


class StepModel(NamedTuple):
    """A rough model of a step's time, in units of the time that one byte of a lane's work takes."""

    overhead: float  # of one iteration, whatever its width
    product_overhead: float = 0  # more, for each product or convolution with the kernels around it
    wait: float = 0  # of the host for the device, after each iteration of a loop of unknown length
    largest_lane: float = math.inf  # bytes above which `vmap` only slows a step down
    batches_convolutions: bool = True  # whether `vmap` can speed up a step that has any
    tiny_lane: float = 0  # bytes below which a call of a library takes longer than its work
    tiny_overhead: float = 0  # `overhead` for such a step


class Backend:
    """The choices for a platform with no tuning of its own, such as a TPU.

    None of them changes a result by more than rounding.

    Attributes:
        rules: The kernel rewrites, in the order in which they are tried.
        history_block: A client's factors are read in blocks of about so many rows, as far as they
            are filled. None reads all of their room in one product.
        step_model: Decides how many clients run side by side.
        chunk_share: Of a device's memory, for the intermediate values of a chunk's step.
        split_share: Of a device's memory, for one split of the data.
        state_share: Of a device's memory, for the whole population's client state.
        block_state_bytes: Of the client state that a block of rounds may copy out and back.
        uses_host_memory: The devices divide the host's memory, and read its arrays in place.
        has_reduced_precision: The hardware can multiply float32 numbers with fewer bits.
        deterministic_options: XLA's options with which a rerun gives the same bits.
        brief_options: XLA's options for a function whose compile time outweighs its running time.
        slice_inputs: The input numbers that are scored in one call.
        slice_outputs: The most outputs of such a call, unless one example has more.
        fixed_slices: Several models that are scored at once each get a slice of full size.
    """

    rules: tuple[Rule, ...] = (pooling.strided_slices,)
    history_block: int | None = None
    step_model = StepModel(overhead=5e8)
    chunk_share = 0.4
    split_share = 0.25
    state_share = 0.25
    block_state_bytes = 2**28
    uses_host_memory = False
    has_reduced_precision = True
    deterministic_options: ClassVar[dict[str, Any]] = {}
    brief_options: ClassVar[dict[str, Any]] = {}
    slice_inputs = 2**20
    slice_outputs = 2**29
    fixed_slices = False

    def compiler_options(self, *, tiny: bool) -> dict[str, Any]:
        """XLA's options. `tiny` marks a loop whose steps are too small for threads or libraries."""
        return {}

    def prepare_program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A whole program, with the rewrites that must come after every `vmap`."""
        return function

    def workspace_bytes(self, equation: JaxprEqn) -> int:
        """The memory that those rewrites add to an operation, for each lane."""
        return 0

    def accelerate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with this platform's kernel rewrites. It is no longer differentiable."""
        return rewritten(function, self.rules)

    def accelerate_training(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`accelerate` for a step of local training in float32."""
        return self.accelerate(step)

    def count_streams(self) -> int:
        """The number of compiled calls that one device can run at the same time."""
        return 1

    def launch(self, stream: int, compiled: Callable[..., Any], *args: Any) -> Any:
        """Dispatches a compiled call on the stream with this number."""
        return compiled(*args)

    def blockwise_forward(self, equations: Sequence[JaxprEqn]) -> Blockwise | None:
        """A faster way to evaluate the model that has these equations, if there is one."""
        return None
