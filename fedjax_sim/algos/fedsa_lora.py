"""FedSA-LoRA."""

from fedjax_sim.algos.compose.adapted import A_NAMES, a_factors
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.context import Context
from fedjax_sim.core.task import Params


def fedsa_lora() -> Algorithm:
    """FedAvg on each adapter's A. Its B, and the head, stay on the client.

    Each client is evaluated with its own model. One that has never taken part has B = 0, and so
    the base model with the initial head.

    Guo et al., "Selective Aggregation for Low-Rank Adaptation in Federated Learning", ICLR 2025.

    >>> fedsa_lora().client_model is not None
    True
    """

    def check(shared: Params, context: Context) -> None:
        a_factors("fedsa_lora", shared)

    part = Part(
        name="fedsa_lora",
        forbids={"freeze": "A is all that it shares, and each client has a B of its own"},
        personal=f"^(?!.*{A_NAMES})",
        init_server=check,
    )
    return compose(part)
