"""The algorithms by name."""

from collections.abc import Callable

from fedjax_sim.algos.fedavg import fedavg
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.algos.fedprox import fedprox
from fedjax_sim.algos.fedsgd import fedsgd
from fedjax_sim.algos.scaffold import scaffold
from fedjax_sim.core.algorithm import Algorithm

_FACTORIES: tuple[Callable[..., Algorithm], ...] = (fedavg, fedsgd, fedprox, scaffold, fedper)
ALGORITHMS = {factory.__name__: factory for factory in _FACTORIES}
