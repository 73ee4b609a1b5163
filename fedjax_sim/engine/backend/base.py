"""Backend: the choices that depend on the platform."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend import pooling
from fedjax_sim.engine.backend.rewriting import Rule, rewritten

Blockwise = Callable[[Callable[[Tree], Tree], Tree], Tree]
"""(forward, blocks of rows) -> what `jax.vmap(forward)(blocks)` gives, to rounding."""


class Backend:
    """The choices for a platform with no tuning of its own, such as a TPU.

    None of them changes a result by more than rounding.

    Attributes:
        rules: The kernel rewrites, in the order in which they are tried.
    """

    rules: tuple[Rule, ...] = (pooling.strided_slices,)

    def compiler_options(self, *, tiny: bool) -> dict[str, Any]:
        """XLA's options. `tiny` marks a loop whose steps are too small for threads or libraries."""
        return {}

    def accelerate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with this platform's kernel rewrites. It is no longer differentiable."""
        return rewritten(function, self.rules)

    def count_streams(self) -> int:
        """The number of compiled calls that one device can run at the same time."""
        return 1

    def launch(self, stream: int, compiled: Callable[..., Any], *args: Any) -> Any:
        """Dispatches a compiled call on the stream with this number."""
        return compiled(*args)

    def pack(self, carry: Tree, batch_size: int) -> Tree:
        """A client's carry in the memory layout that suits local steps on batches of this size."""
        return carry

    def unpack(self, carry: Tree) -> Tree:
        """Undoes `pack`."""
        return carry

    def packed_step(self, step: Callable[..., Tree]) -> Callable[..., Tree]:
        """A local step that takes and returns a packed carry."""
        return step

    def blockwise_forward(self, equations: Sequence[JaxprEqn]) -> Blockwise | None:
        """A faster way to evaluate the model that has these equations, if there is one."""
        return None
