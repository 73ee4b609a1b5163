"""FedLC."""

from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.class_counts import class_counts
from fedjax_sim.algos.compose.part import Local, Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.schedules import Schedule


def fedlc(*, tau: float | Schedule = 1.0) -> Algorithm:
    """FedAvg on calibrated logits: z_c - tau * max(n_c, 1e-8)^(-1/4), in training only.

    n_c is the client's own number of examples in class c. So a class that it lacks is hardly pushed
    down by its training.

    Zhang et al., "Federated Learning with Label Distribution Skew via Logits Calibration",
    ICML 2022.

    Args:
        tau: The strength of the calibration. 0 is FedAvg.

    >>> dict(fedlc(tau=0.5).hparams)
    {'tau': 0.5}
    """

    def calibrated(logits: jax.Array, local: Local) -> jax.Array:
        return logits - local.hparams["tau"] * jnp.maximum(local.survey, 1e-8) ** -0.25

    part = Part(
        name="fedlc",
        hparams={"tau": tau},
        hparam_checks={"tau": non_negative},
        survey=partial(class_counts, "fedlc"),
        outputs=calibrated,
    )
    return compose(part)
