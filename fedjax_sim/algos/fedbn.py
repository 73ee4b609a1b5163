"""FedBN."""

import jax

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.compose.personalizing import finetuning, personalized
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params


def fedbn(*, adapt_rounds: int = 1) -> Algorithm:
    """FedAvg in which BatchNorm's scales, offsets and running statistics stay on each client.

    A BatchNorm is a layer that keeps a running "mean" and "var". Without one this is FedAvg.

    Li, Jiang, Zhang, Kamp and Dou, "FedBN: Federated Learning on Non-IID Features via Local Batch
    Normalization", ICLR 2021.

    Args:
        adapt_rounds: A client that has never trained first fits its BatchNorm for as long as it
            would train in so many rounds, each time that it is scored.

    >>> fedbn().name
    'fedbn'
    """

    def check(params: Params, context: Context) -> None:
        model = jax.eval_shape(context.task.init, context.key)
        if context.task.batch_statistics != "never" and not _norms(model):
            raise UsageError(
                "fedbn finds BatchNorm by its running mean and var, and this model takes a batch's "
                "statistics without keeping those. Name its layers with fedper's personal."
            )

    part = Part(name="fedbn", personal=_norms, init_server=check)
    return compose(personalized(part, finetuning(adapt_rounds, only_personal=True)))


def _norms(model: Model) -> set[str]:
    """The names of the arrays of all BatchNorm layers."""
    layers = {name.removesuffix("mean") for name in model.buffers if name.endswith("mean")}
    layers = {layer for layer in layers if layer + "var" in model.buffers}
    names = model.params | model.buffers
    return {name for name in names if name[: name.rfind("/") + 1] in layers}
