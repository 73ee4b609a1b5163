"""Small SCAFFOLD runs that share a compiled simulation, and ways to compare their folders."""

import gc
import resource
import sys
from functools import cache

import numpy as np
import pyarrow.parquet as pq

from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from fedjax_sim.engine.state import stores
from fedjax_sim.runs.run import Run
from fedjax_sim.runs.settings.build import make_simulation, with_training_defaults
from fedjax_sim.runs.settings.config import RunConfig
from tests import support

SETTINGS = {
    "dataset": "custom",
    "algorithm": "scaffold",
    "clients_per_round": 3,
    "batch_size": 4,
    "eval_every": 2,
    "diagnostics": "forgetting",
    "report": False,
}
STORES = ("device", "host", "disk")


class Interruption(Exception):
    pass


@cache
def simulation():
    return make_simulation(RunConfig.from_settings(SETTINGS), support.federation())


def job(out, rounds, variant=None, **settings):
    """A Run of the shared simulation, so `settings` must be such as leave that as it is."""
    config = RunConfig.from_settings(SETTINGS | settings | {"out": out, "rounds": rounds})
    config = with_training_defaults(config)
    return Run(variant or simulation(), config.options, config.settings())


def abandon(run, rounds):
    """Leaves the folder as a kill after so many rounds would, with all their rows on disk."""
    try:
        with run:
            while run.round < rounds:
                run.record(*run.simulation.step(run.state), 0.0)
            run.flush()
            raise Interruption
    except Interruption:
        pass


def use_store(kind, setattr):
    """Leaves no room in the stores that would be chosen before this one."""
    setattr(CpuBackend, "state_share", 0.05 if kind == "device" else 0)
    setattr(stores, "_HOST_SHARE", 0 if kind == "disk" else 0.1)


def contents(folder):
    """Every file's bytes and time of change."""
    found = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def checkpoints(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


def assert_same_params(folder, expected):
    ours, theirs = (np.load(one / "params.npz") for one in (folder, expected))
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


def assert_same_run(folder, expected):
    """The parameters, and every row by round and by client, are the same to the bit."""
    assert_same_params(folder, expected)
    assert (folder / "rounds.csv").read_text() == (expected / "rounds.csv").read_text()
    ours, theirs = (pq.read_table(one / "clients") for one in (folder, expected))
    order = [(name, "ascending") for name in ("round", "phase", "client")]
    assert ours.sort_by(order).to_pylist() == theirs.sort_by(order).to_pylist()


def results(summary):
    return {k: v for k, v in summary.items() if k != "out" and not k.endswith("_seconds")}


def train_alone(out, rounds, kind, most_bytes=None, **settings):
    """A whole process's work. From round 3 on, no file can grow beyond `most_bytes`."""

    def fill_disk(row):
        if most_bytes and row["round"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

    # Each process traces the round anew, which takes half as long so.
    gc.disable()
    use_store(kind, setattr)
    try:
        job(out, rounds, **settings).execute(fill_disk)
    except UsageError as error:
        sys.exit(2 if "File too large" in str(error) else 1)
