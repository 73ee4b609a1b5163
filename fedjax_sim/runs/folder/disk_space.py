"""How much disk a run's checkpoints and clients' state may take, known before its first round."""

import logging
import shutil
from pathlib import Path

import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state import stores
from fedjax_sim.engine.state.state import State
from fedjax_sim.records import files
from fedjax_sim.runs.settings.options import RunOptions

_WORTH_SAYING = 1e9  # bytes

_log = logging.getLogger(__name__)


def check_space(options: RunOptions, simulation: Simulation, state: State, folder: Path) -> None:
    """Says what a run that goes on from `state` may need, and refuses one that cannot fit."""
    initial, on_disk = simulation.engine.shapes.initial, stores.on_disk(state.clients) is not None
    row = trees.nbytes(initial.client)
    # The server's state, the examples', and the global model once more as params.npz.
    fixed = 2 * trees.nbytes(state.server) + state.examples.count * trees.nbytes(initial.example)
    copies = options.keep_checkpoints + (options.keep_best is not None) + 1  # one is being written
    population, visits = simulation.data.num_clients, options.rounds * simulation.clients_per_round
    rows = min(visits, copies * population) if on_disk else copies * min(visits, population)
    most = rows * row + (copies + 1) * fixed
    if most < _WORTH_SAYING and not on_disk:
        return
    free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free
    if on_disk and most > free:
        room = free + sum(p.stat().st_size for p in (folder / files.CLIENT_STATE).glob("*/*"))
        if (round := _first_round_without_room(simulation, state, options.rounds, room // row)) > 0:
            raise UsageError(
                f"The clients' state, {_size(row)} for each, would fill the disk of {folder} by "
                f"round {round}. The run may need {_size(most)}, and {_size(free)} are free. "
                "Choose another out, or fewer rounds or clients_per_round."
            )
    _log.warning(
        f"This run may need {_size(most)} of disk in {folder}, for its checkpoints and its "
        f"clients' state of {_size(row)} each. {_size(free)} are free."
    )


def _first_round_without_room(simulation: Simulation, state: State, rounds: int, rows: int) -> int:
    """The round in which more than so many different clients have delivered, or 0 if none."""
    seen, count = np.zeros(simulation.data.num_clients, bool), 0
    for round in range(state.round, rounds if rows < len(seen) else 0):
        plan = simulation.plan(round)
        delivered = plan.clients[plan.delivered]
        count += int(np.count_nonzero(~seen[delivered]))
        seen[delivered] = True
        if count > rows:
            return round + 1
    return 0


def _size(count: float) -> str:
    """
    >>> _size(26_414_840), _size(26.9e9)
    ('26.4 MB', '26.9 GB')
    """
    units = [(scale, name) for scale, name in ((1e9, "GB"), (1e6, "MB")) if count >= scale]
    scale, name = units[0] if units else (1e3, "kB")
    return f"{count / scale:,.1f} {name}"
