"""FedRS."""

from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.class_counts import class_counts
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import zero_to_one
from fedjax_sim.core.schedules import Schedule


def fedrs(*, alpha: float | Schedule = 0.5) -> Algorithm:
    """FedAvg with a restricted softmax: in training, a client scales its absent classes' logits.

    Li and Zhan, "FedRS: Federated Learning with Restricted Softmax for Label Distribution Non-IID
    Data", KDD 2021.

    Args:
        alpha: The factor on the logit of a class of which the client has no example. 1 is FedAvg.

    >>> dict(fedrs(alpha=0.9).hparams)
    {'alpha': 0.9}
    """

    def restricted(logits: jax.Array, local: Local) -> jax.Array:
        return logits * jnp.where(local.survey > 0, 1, local.hparams["alpha"])

    part = Part(
        name="fedrs",
        hparams={"alpha": alpha},
        hparam_checks={"alpha": zero_to_one},
        survey=partial(class_counts, "fedrs"),
        outputs=restricted,
    )
    return compose(part)
