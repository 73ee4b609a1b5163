"""Which examples a client takes at each step of a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_sim.core import keys
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.task import Examples
from fedjax_sim.core.training import Batches, PoissonBatches
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Split

LARGEST_MICROBATCH = 1024
_WHOLE_SET_MICROBATCH = (8, 256)
# A client gets so many shuffles, and as many more as so many examples make. Later epochs repeat
# those in turn, so that memory does not grow with the epochs.
_SHUFFLES, _SHUFFLED_EXAMPLES = 128, 2**15
_MOST_EXAMPLES = 2**31 - 1  # in one client's pass; the device counts in int32


class BatchPlan(NamedTuple):
    """The batches of one client in one pass. The fields are integers, or arrays over clients."""

    first: Any  # its first row in the split
    size: Any  # its examples in the split, or 1 if it has none
    drawn: Any  # examples in an epoch
    batch: Any  # examples in a full batch
    steps: Any
    order: Any = 0  # where its shuffled epochs begin in the cohort's order table
    state: Any = 0  # where its examples begin in the cohort's table of example state

    @property
    def steps_per_epoch(self) -> Any:
        return (self.drawn + self.batch - 1) // self.batch

    @property
    def shuffles(self) -> np.ndarray:
        """On the host, how many shuffled epochs the order table holds for it."""
        begun = (self.steps + self.steps_per_epoch - 1) // self.steps_per_epoch
        return np.minimum(begun, self._most_shuffles)

    def order_of(self, epoch: Any) -> Any:
        """Where an epoch's shuffle begins in the order table."""
        return self.order + epoch % self._most_shuffles * self.size

    def following(self, step: Any, steps: int) -> Any:
        """The step that is so many later in the same epoch, counted around its end."""
        position = step % self.steps_per_epoch
        return step - position + (position + steps) % self.steps_per_epoch

    @property
    def _most_shuffles(self) -> Any:
        return _SHUFFLES + _SHUFFLED_EXAMPLES // self.size

    @property
    def examples(self) -> Any:
        """The real examples in all its steps."""
        whole, rest = divmod(self.steps, self.steps_per_epoch)
        return whole * self.drawn + rest * self.batch


@dataclass(frozen=True, eq=False)
class Route:
    """A pass, with the split that it reads and the batch settings that it has in a simulation."""

    pass_: Pass
    split: Split
    batches: Batches
    couples_examples: bool  # the model takes statistics over a batch
    reads_padding: bool = False  # the task must be given a short batch at its own size

    @property
    def shuffled(self) -> bool:
        return bool(self.batches.size or self.batches.fraction) and not self.is_poisson

    @property
    def is_poisson(self) -> bool:
        return isinstance(self.batches, PoissonBatches)

    def poisson_rows(self, plan: BatchPlan, client: Client, step: Any) -> tuple[Any, Any]:
        """The positions of a Poisson batch among the client's examples, padded; and its size."""
        key = keys.derive(client.secret_key, "batch", client.index, step)
        positions = jnp.arange(self.largest_set)
        # In whole numbers, so that the chance is not rounded up.
        taken = jax.random.randint(key, positions.shape, 0, plan.size, jnp.int32) < plan.batch
        taken &= positions < plan.size
        return jnp.flatnonzero(taken, size=len(positions)), taken.sum(dtype=jnp.int32)

    def plan_batches(self, clients: np.ndarray) -> BatchPlan:
        """The batches of these clients when no step budget cuts them short."""
        batches, offsets = self.batches, self.split.offsets
        held = offsets[clients + 1] - offsets[clients]
        drawn = size = np.maximum(held, 1)
        if batches.fraction is not None:
            drawn = np.maximum(np.floor(batches.fraction * size).astype(np.int64), 1)
        batch = np.minimum(drawn, batches.size) if batches.size else drawn
        plan = BatchPlan(offsets[clients], size, drawn, batch, 0)
        steps = batches.epochs * plan.steps_per_epoch if batches.steps is None else batches.steps
        # Poisson batches have no epochs, and are counted at their expected size.
        plan = plan._replace(drawn=batch) if self.is_poisson else plan
        return plan._replace(steps=np.where(held > 0, steps, 0))

    @cached_property
    def everyone(self) -> BatchPlan:
        """The batches of all clients that have examples in the split."""
        plan = self.plan_batches(np.flatnonzero(self.split.sizes))
        if (most := int(plan.examples.max(initial=0))) > _MOST_EXAMPLES:
            raise UsageError(
                f"A client would go through {most:,} examples in one round, and the limit is "
                f"{_MOST_EXAMPLES:,}. Choose fewer epochs or steps."
            )
        return plan

    @cached_property
    def short_sizes(self) -> tuple[int, ...]:
        """The sizes below `microbatch` that occur and must not be padded, in ascending order."""
        if not self.reads_padding or self.is_poisson:  # whose examples are taken one by one
            return ()
        batches = np.concatenate([self.everyone.batch, self.everyone.drawn % self.everyone.batch])
        return tuple(size for size in np.unique(batches % self.microbatch).tolist() if size)

    def unpadded(self, batch: Batch) -> Batch:
        """`batch`, which runs a short microbatch at its own size if padding would do harm."""
        if not self.short_sizes:
            return batch
        sizes = (*self.short_sizes, self.microbatch)

        def cut(function: Callable[[Examples], Tree], size: int, examples: Examples) -> Tree:
            rows = {name: column[:size] for name, column in examples.fields.items()}
            return function(Examples(rows, examples.key))

        def at_own_size(function: Callable[[Examples], Tree], examples: Examples) -> Tree:
            branches = [partial(cut, function, size) for size in sizes]
            return lax.switch((np.array(sizes) < examples.count).sum(), branches, examples)

        return batch.around(at_own_size)

    @cached_property
    def largest_set(self) -> int:
        return int(self.split.sizes.max())

    @cached_property
    def largest_batch(self) -> int:
        return int(self.everyone.batch.max())

    @cached_property
    def microbatch(self) -> int:
        """The rows that the model sees at once. It depends on the data, and never on chunks."""
        if self.pass_.per_example:
            return self.largest_batch
        if self.batches.size or self.couples_examples:
            return min(self.largest_batch, LARGEST_MICROBATCH)
        # Whole sets differ in size, and a microbatch near the typical one wastes the least.
        typical = 2 ** int(np.ceil(np.log2(np.median(self.everyone.batch))))
        return min(self.largest_batch, int(np.clip(typical, *_WHOLE_SET_MICROBATCH)))
