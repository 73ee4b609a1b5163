"""Federated averaging as an Algorithm, changed by some Parts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedjax_sim.algos.compose import combining
from fedjax_sim.algos.compose.composite import Composite
from fedjax_sim.algos.compose.on_client import ClientHooks
from fedjax_sim.algos.compose.on_server import ServerHooks
from fedjax_sim.algos.compose.part import Part
from fedjax_sim.core.algorithm import Algorithm, check_addend
from fedjax_sim.core.errors import check_kind
from fedjax_sim.core.passes import Poll
from fedjax_sim.core.plan import uniform
from fedjax_sim.core.schedules import Schedule


@dataclass(frozen=True, kw_only=True, eq=False)
class Composed(Composite):
    """Federated averaging with some parts. `a + b` has the parts of both."""

    parts: tuple[Part, ...]

    def rebuild(self, hparams: Mapping[str, float | Schedule]) -> Algorithm:
        return compose(*combining.with_hparams(self.parts, hparams))

    def __add__(self, other: Algorithm) -> Algorithm:
        check_addend(other)
        if not isinstance(other, Composed):
            return other + self
        self.check_addable()
        other.check_addable()
        return replace(compose(*self.parts, *other.parts), name=f"{self.name}+{other.name}")


def compose(*parts: Part) -> Algorithm:
    """Federated averaging, changed as the parts say.

    Raises:
        UsageError: Two of the parts cannot be combined. The message gives the reason.
    """
    for part in parts:
        check_kind("Each argument of compose", part, Part, "a Part; algorithms combine with +")
    combining.check(parts)
    client, server = ClientHooks(parts), ServerHooks(parts)
    own_models = any(part.personal or part.client_model or part.adaptation for part in parts)
    return Composed(
        name="+".join(part.name for part in parts) or "fedavg",
        parts=parts,
        init_server=server.init_server,
        init_client=server.init_client,
        broadcast=server.broadcast,
        passes=client.passes(),
        end=client.end,
        update=server.update,
        global_model=server.global_model,
        client_model=server.client_model if own_models else None,
        adaptation=server.adaptation(),
        poll=Poll(client.report, server.answer) if any(part.poll for part in parts) else None,
        unsent_bytes=server.owner("unsent_bytes").unsent_bytes,
        full_participation=any(part.full_participation for part in parts),
        hparams=combining.hparams(parts),
        hparam_checks=combining.hparam_checks(parts),
        defaults=combining.defaults(parts),
        rate_factor=math.prod(part.rate_factor for part in parts),
        needs=frozenset().union(*(part.needs for part in parts)),
        needs_each=any(part.needs_each for part in parts),
        sampler=server.owner("sampler").sampler or uniform,
    )
