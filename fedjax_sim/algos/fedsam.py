"""FedSAM and its adaptive form."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core import jaxprs, trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Gradient
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Model, Params

TINY = 1e-16


def fedsam(*, rho: float | Schedule = 0.1, eta: float | Schedule | None = None) -> Algorithm:
    """Sharpness-aware local steps: y -= lr * g(y + e), with e = rho * g(y) / |g(y)|.

    Both gradients are on the same batch, so a step costs twice FedAvg's. The logged loss and the
    batch statistics are those at the unperturbed y.

    Qu et al., "Generalized Federated Learning via Sharpness Aware Minimization", ICML 2022;
    Caldarola, Camoriano and Ciccone, "Improving Generalization in Federated Learning by Seeking
    Flat Minima", ECCV 2022.

    Args:
        rho: The size of the perturbation.
        eta: Turns on the adaptive form (ASAM), e = rho * t * t * g / |t * g|, where t is 1 for
            parameters whose names end in "bias" and abs(y) + eta for the others. Caldarola et al.
            use 0.2, with rho 0.7.

    >>> dict(fedsam(rho=0.7, eta=0.2).hparams)
    {'rho': 0.7, 'eta': 0.2}
    """

    def stretch(grads: Params, y: Params, local: Local) -> Params:
        """t * grads."""
        if eta is None:
            return grads
        t = jax.tree.map(lambda leaf: jnp.abs(leaf) + local.hparams["eta"], y)
        return {name: g if name.endswith("bias") else t[name] * g for name, g in grads.items()}

    def gradient(gradient_at: Callable[[Model], Gradient], model: Model, local: Local) -> Gradient:
        first, y = gradient_at(model), model.params
        ascent = stretch(first.grads, y, local)
        norm = trees.norm(ascent)
        length = local.hparams["rho"] / (norm + TINY)
        # e is zero for a zero gradient either way, but a slope of rho / TINY would soon overflow.
        length = jaxprs.uncosted(length, jnp.where(norm > 0, length, 0))
        e = trees.scale(length, stretch(ascent, y, local))
        return first._replace(grads=gradient_at(model._replace(params=trees.add(y, e))).grads)

    part = Part(
        name="fedsam",
        hparams={"rho": rho} if eta is None else {"rho": rho, "eta": eta},
        hparam_checks={"rho": non_negative, "eta": non_negative},
        gradient=gradient,
    )
    return compose(part)
