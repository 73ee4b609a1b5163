"""What one client's round costs, worked out from an algorithm's own hooks.

The hooks are traced for a single client on unpadded batches, so the figures do not depend on
padding, chunks, devices or fast paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np

from fedjax_sim.accounting.flops import Memory, count_flops, measure_memory
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm, Aside
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.task import Examples
from fedjax_sim.core.training import Batches
from fedjax_sim.core.trees import Tree

_FITTED_SIZES = (8, 16)


@dataclass(frozen=True)
class ClientCosts:
    """The costs of an algorithm on a task. Unknown FLOPs are NaN.

    Attributes:
        algorithm: What is costed.
        client: An abstract client, with its broadcast and its state.
        example_state: The abstract state of one example.
        carries: The abstract carry before the first pass, which is None, and that of each pass.
        message: The abstract message of an upload, as it is sent.
    """

    algorithm: Algorithm
    client: Client
    example_state: Tree
    carries: Sequence[Tree]
    message: Tree

    @cached_property
    def bytes_down(self) -> int:
        return 0 if self.algorithm.pooled else trees.nbytes(_sent(self.client.down))

    @cached_property
    def bytes_up(self) -> int:
        return 0 if self.algorithm.pooled else trees.nbytes(_sent(self.message))

    def flops(self, steps: Sequence[np.ndarray], examples: Sequence[np.ndarray]) -> np.ndarray:
        """Each client's FLOPs, from the steps and the real examples it took in each pass."""
        total = np.full(len(steps[0]), self._fixed_flops)
        for (a, b), taken, seen in zip(self._step_flops, steps, examples, strict=True):
            total += a * taken + b * seen
        return np.round(total)

    @cached_property
    def flops_of_a_loss(self) -> float:
        """The FLOPs that one more example adds to the model's loss."""

        def loss(model: Tree, examples: Examples, client: Client) -> jax.Array:
            return Batch.of(client.task, [examples]).loss(model)

        model = jax.eval_shape(self.client.task.init, self.client.key)
        cheap, dear = (
            count_flops(loss, model, *self.step(self.algorithm.main, rows)[2:])
            for rows in _FITTED_SIZES
        )
        return round((dear - cheap) / (_FITTED_SIZES[1] - _FITTED_SIZES[0]), 0)

    def step_memory(self, rows: int) -> Memory:
        """The memory of one compiled training step on `rows` examples."""
        return measure_memory(*self.step(self.algorithm.main, rows))

    def step(self, position: int, rows: int) -> tuple[Callable[..., Tree], Tree, Examples, Client]:
        """A step of the pass at this position, and its abstract arguments for `rows` examples."""
        one, sample = self.algorithm.passes[position], self.client.sample

        def batched(leaf: Tree, drop: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *leaf.shape[drop:]), leaf.dtype)

        examples = replace(sample, fields=jax.tree.map(partial(batched, drop=1), sample.fields))
        if one.per_example:
            state = jax.tree.map(partial(batched, drop=0), self.example_state)
            examples = replace(examples, state=state)
        return partial(_take_step, one), self.carries[position + 1], examples, self.client

    @cached_property
    def _fixed_flops(self) -> float:
        def end(carry: Tree, client: Client) -> Tree:
            upload = self.algorithm.end(carry, client)
            return _sent(upload.message), upload.state  # and not the diagnostics

        return count_flops(end, self.carries[-1], self.client) + sum(
            count_flops(one.begin, carry, self.client)
            for one, carry in zip(self.algorithm.passes, self.carries, strict=False)
            if not one.diagnostic
        )

    @cached_property
    def _step_flops(self) -> list[tuple[float, float]]:
        """For each pass, the a and b for which a step of n real examples costs a + b n."""
        return [self._fit(position, one) for position, one in enumerate(self.algorithm.passes)]

    def _fit(self, position: int, one: Pass) -> tuple[float, float]:
        if one.diagnostic:
            return 0.0, 0.0
        # Such a step may be written for one example.
        if isinstance(one.batches, Batches) and one.batches.size == 1:
            return count_flops(*self.step(position, 1)), 0.0
        small, large = _FITTED_SIZES
        cheap, dear = (count_flops(*self.step(position, rows)) for rows in _FITTED_SIZES)
        slope = (dear - cheap) / (large - small)
        return cheap - slope * small, slope


def _sent(message: Tree) -> Tree:
    def aside(node: Tree) -> bool:
        return isinstance(node, Aside)

    return jax.tree.map(lambda node: None if aside(node) else node, message, is_leaf=aside)


def _take_step(one: Pass, carry: Tree, examples: Examples, client: Client) -> Tree:
    return one.step(
        carry, examples if one.per_example else Batch.of(client.task, [examples]), client
    )
