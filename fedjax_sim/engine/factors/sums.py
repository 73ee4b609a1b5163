"""A matrix that is held as a linear combination, and is computed only if an operation needs it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.engine.factors import history
from fedjax_sim.engine.factors.history import Factors, Filled


@dataclass(eq=False)
class Product:
    """A matrix that is given by factors.

    Attributes:
        factors, filled: As in `history`.
        compute: Gives the matrix, if that is not left to `history.add_to`.
        computed: The matrix, once some operation has needed it.
    """

    factors: Factors
    filled: Filled
    compute: Callable[[], jax.Array] | None = None
    computed: jax.Array | None = None

    def whole(self) -> jax.Array:
        if self.computed is None:
            self.computed = (self.compute or self._from_factors)()
        return self.computed

    def _from_factors(self) -> jax.Array:
        return history.add_to(jnp.zeros(self.factors.shape, jnp.float32), self.factors, self.filled)


class Term(NamedTuple):
    """A scalar times a matrix or its transpose."""

    scale: Any
    source: Any  # an array or a Product
    transposed: bool = False

    @property
    def factors(self) -> Factors:
        """The term's factors, if its source is a Product."""
        factors = self.source.factors.scaled(self.scale)
        return factors.transposed() if self.transposed else factors

    def whole(self) -> jax.Array:
        matrix = self.source.whole() if isinstance(self.source, Product) else self.source
        return self.scale * (matrix.T if self.transposed else matrix)

    def multiply(self, x: jax.Array, precision: Any) -> jax.Array:
        """x [k, m] times this term [m, n]."""
        if isinstance(self.source, Product):
            return history.multiply(x, self.factors, self.source.filled, precision)
        summed = ((1,), (int(self.transposed),))
        return self.scale * lax.dot_general(x, self.source, (summed, ((), ())), precision)


@dataclass(frozen=True, eq=False)
class Sum:
    """A sum of terms, no two of which have the same source in the same orientation."""

    shape: tuple[int, ...]
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, value: Any) -> "Sum":
        """A matrix as a Sum, unless it is one already."""
        return value if isinstance(value, Sum) else cls(value.shape, (Term(1.0, value),))

    def __add__(self, other: "Sum") -> "Sum":
        # By identity, so that the shared matrix cancels in "trained - received".
        merged = {(id(term.source), term.transposed): term for term in self.terms}
        for term in other.terms:
            like = merged.get(key := (id(term.source), term.transposed))
            merged[key] = term._replace(scale=like.scale + term.scale) if like else term
        return Sum(self.shape, tuple(merged.values()))

    def scaled(self, change: Callable[[Any], Any]) -> "Sum":
        """The sum with a linear function applied to each term's scalar."""
        return Sum(self.shape, tuple(one._replace(scale=change(one.scale)) for one in self.terms))

    def transposed(self) -> "Sum":
        terms = tuple(one._replace(transposed=not one.transposed) for one in self.terms)
        return Sum(self.shape[::-1], terms)

    def multiply(self, x: jax.Array, precision: Any) -> jax.Array:
        """x [k, m] times this matrix [m, n], term by term."""
        return reduce(operator.add, (term.multiply(x, precision) for term in self.terms))


def whole(value: Any) -> Any:
    """A Sum as an array. Anything else is returned as it is."""
    if not isinstance(value, Sum):
        return value
    return reduce(operator.add, (term.whole() for term in value.terms))
