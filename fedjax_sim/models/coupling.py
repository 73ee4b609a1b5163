"""Finds out whether the rows of a batch affect one another in a user's model or loss.

The test is numeric, so it holds for any way of computing: one row is kept, the others are drawn
anew, and the kept row's results must stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.task import Examples, Model
from fedjax_sim.core.trees import Tree

_ROWS = 7  # a prime, which is seldom the length of another axis
_REAL = 4  # rows before the padding
_MIDDLE = 2  # a row that has others on both sides, for models that look only one way
_SAME_SHAPE, _OTHER_SHAPE = 1e-5, 5e-2  # tolerances; another shape may round otherwise in bfloat16


class Coupling(NamedTuple):
    """How the results for one row of a batch depend on the rest."""

    rows: bool  # they depend on other real rows
    padding: bool  # they, or the batch's own results, depend on the padding


def probe(
    function: Callable[[Any, Examples], tuple[Tree, Tree]],
    argument: Any,
    sample: Examples,
    vocab_size: int | None = None,
) -> Coupling:
    """Tests a function of a batch on random examples.

    Args:
        function: (argument, examples) -> (arrays with a row for each example, other arrays).
        argument: Its first argument, such as a model.
        sample: Gives the names, shapes and types of the fields.
        vocab_size: The number of ids, if `x` holds token ids.
    """
    rng, index = np.random.default_rng(0), np.arange(_ROWS)
    first, second = (_random_fields(sample, vocab_size, rng) for _ in range(2))

    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})  # it compiles sooner
    def both(argument: Any, fields: Any, mask: jax.Array, key: jax.Array) -> Any:
        real = {name: column[:_REAL] for name, column in fields.items()}
        padded = function(argument, Examples(fields, key, mask))
        return padded, function(argument, Examples(real, key))

    def run(kept: np.ndarray, mask: np.ndarray, seed: int = 0) -> Any:
        fields = {k: np.where(kept, first[k].T, second[k].T).T for k in first}
        return jax.device_get(both(argument, fields, mask, jax.random.key(seed)))

    def of_real(found: tuple[Tree, Tree]) -> Tree:
        return jax.tree.map(lambda rows: rows[:_REAL], found[0]), found[1]

    everyone, real = index >= 0, index < _REAL
    middles = [
        jax.tree.map(lambda rows: rows[_MIDDLE], run(kept, everyone)[0][0])
        for kept in (everyone, index == _MIDDLE)
    ]
    padded, unpadded = run(everyone, real)
    reads_padding = _differ(of_real(padded), of_real(run(real, real)[0]), _SAME_SHAPE)
    # The mere number of rows may matter too. Dropout's draws can change with it, to no harm.
    if not reads_padding and not _differ(padded, run(everyone, real, 1)[0], _SAME_SHAPE):
        reads_padding = _differ(of_real(padded), unpadded, _OTHER_SHAPE)
    return Coupling(_differ(middles[0], middles[1], _SAME_SHAPE), reads_padding)


def without_zeros(model: Model) -> Model:
    """`model` with noise in parameters that start at zero, since they would hide their inputs."""
    rng = np.random.default_rng(0)

    def filled(array: jax.Array) -> Any:
        is_zero = not np.asarray(array).any()
        return rng.normal(0, 0.1, array.shape).astype(array.dtype) if is_zero else array

    return model._replace(params=jax.tree.map(filled, model.params))


def _random_fields(
    sample: Examples, vocab_size: int | None, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Values that any model can take: floats from 0 to 1, token ids, and the labels 0 and 1."""
    fields = {}
    for name, column in sample.fields.items():
        values = rng.random((_ROWS, *column.shape[1:]))
        if not jnp.issubdtype(column.dtype, jnp.floating):
            values *= vocab_size if name == "x" and vocab_size else 2
        fields[name] = values.astype(column.dtype)
    return fields


def _differ(first: Tree, second: Tree, tolerance: float) -> bool:
    """Whether any leaf differs by more than this share of its largest finite entry."""
    for pair in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        a, b = (np.nan_to_num(np.asarray(leaf, float), posinf=0, neginf=0) for leaf in pair)
        if a.shape != b.shape or (abs(a - b) > tolerance * abs(a).max(initial=0) + 1e-6).any():
            return True
    return False
