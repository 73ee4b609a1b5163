"""How FCFL weighs its clients' gradients: a smooth maximum, and two linear programs."""

import jax
import jax.numpy as jnp
import numpy as np


def smooth_max_weights(values: jax.Array, temperature: jax.Array | float) -> jax.Array:
    """The gradient of t * ln(sum(exp(values / t))), which is within t * ln(N) of the maximum."""
    return jax.nn.softmax((values - values.max()) / temperature)


def min_max_weight(gram: jax.Array, feasible: jax.Array | bool) -> jax.Array:
    """Stage 1, in closed form: the a in [0, 1] of the direction d = a * gl + (1 - a) * gg.

    Within the budgets it maximizes d . gl. Otherwise it maximizes d . gg, subject to d . gl >= 0.

    Args:
        gram: The dot products of gl and gg, [2, 2].
        feasible: Whether every client is within its budget.

    >>> float(min_max_weight(jnp.array([[3.0, -1.0], [-1.0, 1.0]]), feasible=False))
    0.25
    """
    ll, lg, gg = gram[0, 0], gram[0, 1], gram[1, 1]
    orthogonal = -lg / jnp.where(lg < 0, ll - lg, 1)
    return jnp.where(feasible, ll >= lg, jnp.where(lg < 0, orthogonal, gg < lg))


def pareto_weights(vectors: np.ndarray) -> np.ndarray:
    """Stage 2, on the host in float64: the convex weights of d = sum(alpha_k * G_k).

    It maximizes d . mean(G_1, ..., G_N), subject to d . G_k >= 0 for all N + 1 vectors.

    Args:
        vectors: The N clients' loss gradients, then the disparity's, [N + 1, parameters].

    >>> pareto_weights(np.array([[2.0, 0.0], [-1.0, 1.0], [0.0, 0.0]])).round(3).tolist()
    [0.5, 0.5, 0.0]
    """
    from scipy.optimize import linprog  # a slow import, which no other method should wait for

    rows, count = np.asarray(vectors, np.float64), len(vectors)
    if not np.isfinite(rows).all():  # so that the run reports that it has diverged
        return np.full(count, np.nan, vectors.dtype)
    # The solver's tolerances are absolute, and gradients vanish as training converges.
    rows = rows / (np.linalg.norm(rows, axis=1).max() or 1)
    gram = rows @ rows.T
    gains, lengths = gram[:-1].mean(axis=0), np.sqrt(gram.diagonal())
    found = linprog(
        -gains / (np.abs(gains).max() or 1),
        A_ub=-gram / np.where(lengths > 0, lengths, 1)[:, None],
        b_ub=np.zeros(count),
        A_eq=np.ones((1, count)),
        b_eq=[1],
    )
    # The shortest vector of the hull always qualifies. So the solver fails only by rounding, where
    # that vector is all that is left and is next to zero, and then standing still is right.
    return np.asarray(found.x if found.success else np.zeros(count), vectors.dtype)
