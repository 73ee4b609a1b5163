"""FedAsync."""

from fedjax_sim.algos.compose.part import Local, Part, equal_weight
from fedjax_sim.algos.structures.buffering import buffered
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.hparams import non_negative, zero_to_one
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Params


def fedasync(
    *,
    alpha: float | Schedule = 0.6,
    rho: float | Schedule = 0.005,
    concurrency: int | None = None,
    max_staleness: int | None = None,
    staleness: str = "polynomial",
    e: float | Schedule | None = None,
    b: float | Schedule | None = None,
    c: float | Schedule | None = None,
) -> Algorithm:
    """Mixes each client's model y into the server's as soon as it arrives.

        a = alpha * s(tau)
        w = (1 - a) * w + a * y

    With a `clients_per_round` above its default of 1, a step is the mean of so many such moves.

    Xie, Koyejo and Gupta, "Asynchronous Federated Optimization", arXiv:1903.03934.

    Args:
        alpha: The share of a fresh model.
        rho: A client's loss has the penalty (rho / 2) |y - the model that it downloaded|^2.
        concurrency: The clients at work at once. By default 10, or everyone if there are fewer.
        max_staleness, staleness, e, b, c: As for `fedbuff`.

    >>> dict(fedasync(staleness="hinge").hparams)
    {'alpha': 0.6, 'rho': 0.005, 'b': 6.0, 'c': 10.0}
    """

    def pull(params: Params, local: Local) -> Params:
        return trees.scale(local.hparams["rho"], trees.sub(params, local.params))

    part = Part(
        name="fedasync",
        hparams={"alpha": alpha, "rho": rho},
        hparam_checks={"alpha": zero_to_one, "rho": non_negative},
        forbids=dict.fromkeys(("start", "delta"), "it mixes the clients' trained models"),
        correction=pull,
        weight=equal_weight,
    )
    return buffered(
        part,
        concurrency=concurrency,
        usual=(10, 1),
        max_staleness=max_staleness,
        staleness=staleness,
        shape={"e": e, "b": b, "c": c},
        mixing="alpha",
    )
