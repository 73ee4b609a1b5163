"""FedBABU."""

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.heads import HEAD, check_pattern, head_of
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.compose.personalizing import finetuning
from fedjax_sim.core import keys
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Model, Params


def fedbabu(*, head: str = HEAD, adapt_rounds: int = 10) -> Algorithm:
    """FedAvg on the body, under one common head that never trains and never travels.

    Every client fine-tunes the whole model before it is scored. A head of zeros would give the body
    no gradient, so a random one takes its place.

    Oh, Kim and Yun, "FedBABU: Toward Enhanced Representation for Federated Image Classification",
    ICLR 2022.

    Args:
        head: A regular expression for the names of the head's arrays.
        adapt_rounds: Fine-tuning lasts as long as a client's training in so many rounds.

    >>> fedbabu().adaptation is not None
    True
    """
    check_pattern("head", head)

    def freeze(params: Params, context: Context) -> Params:
        def nonzero(name: str) -> jax.Array:
            if (given := params[name]).ndim < 2:
                return given
            draw = jax.nn.initializers.lecun_normal()
            drawn = draw(keys.derive(context.key, name), given.shape, given.dtype)
            return jnp.where(given.any(), given, drawn)

        return {name: nonzero(name) for name in sorted(head_of("fedbabu", head, Model(params, {})))}

    adaptation = finetuning(adapt_rounds, only_personal=False)
    return compose(Part(name="fedbabu", freeze=freeze, adaptation=adaptation))
