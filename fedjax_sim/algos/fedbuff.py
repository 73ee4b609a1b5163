"""FedBuff."""

from fedjax_sim.algos.compose.part import Part, equal_weight
from fedjax_sim.algos.structures.buffering import buffered
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.schedules import Schedule


def fedbuff(
    *,
    concurrency: int | None = None,
    max_staleness: int | None = None,
    staleness: str = "polynomial",
    e: float | Schedule | None = None,
    b: float | Schedule | None = None,
    c: float | Schedule | None = None,
) -> Algorithm:
    """Keeps clients at work all the time, and steps whenever Q = `clients_per_round` have arrived.

        w += server_lr * sum(s(tau_i) * delta_i) / Q

    An update's staleness tau is the number of the server's steps since its client's download.

    Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022.

    Args:
        concurrency: The clients at work at once. By default 30, or everyone if there are fewer.
        max_staleness: A staler update is dropped when it arrives. By default none is.
        staleness: The weight s. "constant" is 1, "polynomial" is (1 + tau)^-e, and "hinge" is 1 up
            to b and then 1 / (c * (tau - b) + 1).
        e, b, c: By default 0.5, 6 and 10.

    >>> dict(fedbuff(concurrency=100).hparams)
    {'e': 0.5}
    """
    return buffered(
        Part(name="fedbuff", weight=equal_weight),
        concurrency=concurrency,
        usual=(30, 10),
        max_staleness=max_staleness,
        staleness=staleness,
        shape={"e": e, "b": b, "c": c},
    )
