"""FFA-LoRA."""

from fedjax_sim.algos.compose.adapted import a_factors
from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm


def ffa_lora() -> Algorithm:
    """FedAvg on adapters whose A stays frozen at its first draw. Only B and the head travel.

    An adapter's product is then linear in what is averaged, so the mean of the clients' B gives
    exactly the mean of their layers, and privacy's noise is never multiplied by noise. B alone must
    move further than both factors would, so the default is Adam at 0.01, ten times LoRA's usual.

    Sun, Li, Li and Ding, "Improving LoRA in Privacy-preserving Federated Learning", ICLR 2024.

    >>> ffa_lora().name
    'ffa_lora'
    """
    part = Part(
        name="ffa_lora",
        freeze=lambda params, _: a_factors("ffa_lora", params),
        defaults={"client_optimizer": "adam", "client_lr": 0.01},
    )
    return compose(part)
