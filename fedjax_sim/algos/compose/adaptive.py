"""The adaptive server step that FedAdagrad, FedAdam and FedYogi share.

optax's optimizers of these names differ from it in their start, bias correction and epsilon.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core import numerics, trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hparams import positive, zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.trees import Tree

DEFAULT_B2 = {"paper": 0.99, "code": 0.999}


class Moments(NamedTuple):
    """The optimizer's state: averages of the update (m) and of its square (v)."""

    m: Tree
    v: Tree
    t: jax.Array  # the steps taken; a round without a delivered update does not count


def adaptive(
    name: str,
    accumulate: Callable[[jax.Array, jax.Array, Mapping[str, jax.Array]], jax.Array],
    form: str,
    **hparams: float | Schedule,
) -> Algorithm:
    """FedAvg with the server step w += server_lr * m / (sqrt(v) + tau).

    Args:
        name: The method's name.
        accumulate: (v, D^2, hparams) -> the next v.
        form: "paper" or "code".
        hparams: b1, tau, and b2 if v decays.
    """
    check_choice("form", form, DEFAULT_B2)

    def optimizer(context: Context) -> optax.GradientTransformation:
        now = context.hparams
        b1, tau = now["b1"], now["tau"]

        def init(params: Tree) -> Moments:
            start = tau**2 if form == "paper" else 0
            v = jax.tree.map(lambda leaf: jnp.full_like(leaf, start), params)
            return Moments(trees.zeros_like(params), v, jnp.zeros((), int))

        def update(minus_d: Tree, state: Moments, params: Tree = None) -> tuple[Tree, Moments]:
            m = jax.tree.map(lambda m, d: b1 * m - (1 - b1) * d, state.m, minus_d)
            v = jax.tree.map(lambda v, d: accumulate(v, d**2, now), state.v, minus_d)
            rate, t = now["server_lr"], state.t + 1
            if form == "code" and "b2" in hparams:
                rate *= jnp.sqrt(1 - now["b2"] ** t) / (1 - b1**t)
            step = jax.tree.map(lambda m, v: rate * m / (numerics.sqrt(v) + tau), m, v)
            return step, Moments(m, v, t)

        return optax.GradientTransformation(init, update)

    part = Part(
        name=name,
        hparams=hparams,
        hparam_checks={"b1": _check_decay, "b2": _check_decay, "tau": positive},
        defaults={"server_lr": 0.01},  # a step moves every weight by about this much
        server_optimizer=optimizer,
    )
    return compose(part)


def default_b2(b2: float | Schedule | None, form: str) -> float | Schedule:
    """`b2`, or the default of `form` if `b2` is None."""
    check_choice("form", form, DEFAULT_B2)
    return DEFAULT_B2[form] if b2 is None else b2


def _check_decay(name: str, value: float | Schedule) -> None:
    zero_to_one(name, value)
    if value == 1:
        raise UsageError(f"{name} must be below 1, or its average would never move.")
