"""FedRep."""

from functools import partial

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.heads import HEAD, check_pattern, head_of
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.algos.compose.personalizing import finetuning, personalized
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.settings import check_whole
from fedjax_sim.core.training import Batches


def fedrep(*, head_epochs: int = 1, head: str = HEAD, adapt_rounds: int = 5) -> Algorithm:
    """A shared body under personal heads. A client trains its head alone, and then the body alone.

    Collins, Hassani, Mokhtari and Shakkottai, "Exploiting Shared Representations for Personalized
    Federated Learning", ICML 2021.

    Args:
        head_epochs: E_h, the epochs for the head. The body has the run's epochs or steps.
        head: A regular expression for the names of the head's arrays.
        adapt_rounds: A client that has never trained first fits its head for as long as it would
            train in so many rounds, each time that it is scored.

    >>> [one.name for one in fedrep().passes]
    ['personal', 'train']
    """
    check_whole("head_epochs", head_epochs)
    check_pattern("head", head)
    part = Part(
        name="fedrep",
        personal=partial(head_of, "fedrep", head),
        personal_batches=lambda training: Batches(size=training.batch_size, epochs=head_epochs),
    )
    return compose(personalized(part, finetuning(adapt_rounds, only_personal=True)))
