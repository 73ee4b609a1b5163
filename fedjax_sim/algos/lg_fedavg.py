"""LG-FedAvg."""

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.heads import HEAD, check_pattern, head_of
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.compose.personalizing import finetuning, personalized
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.task import Model


def lg_fedavg(*, head: str = HEAD, adapt_rounds: int = 5) -> Algorithm:
    """Personal bodies under a shared head. All of a model trains, and only its head travels.

    Liang et al., "Think Locally, Act Globally: Federated Learning with Local and Global
    Representations", arXiv:2001.01523.

    Args:
        head: A regular expression for the names of the head's arrays.
        adapt_rounds: A client that has never trained first fits its body for as long as it would
            train in so many rounds, each time that it is scored.

    >>> lg_fedavg().name
    'lg_fedavg'
    """
    check_pattern("head", head)

    def body(model: Model) -> set[str]:
        return (model.params | model.buffers).keys() - head_of("lg_fedavg", head, model)

    part = Part(name="lg_fedavg", personal=body)
    return compose(personalized(part, finetuning(adapt_rounds, only_personal=True)))
