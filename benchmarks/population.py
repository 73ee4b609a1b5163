"""Times rounds on a generated population of Reddit's size, and measures a whole run's memory.

It needs 8 GB of disk while it generates the data, and Linux for the memory figure.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from absl import app, flags, logging

import fedjax_sim as fs
from fedjax_sim.data.federated import Split, offsets_of
from fedjax_sim.data.store import is_store, save_store
from fedjax_sim.engine.backend.device_data import DeviceData
from fedjax_sim.runs.run import Run
from fedjax_sim.runs.settings.config import RunConfig
from fedjax_sim.runs.train import make_run

_FOLDER = flags.DEFINE_string("folder", None, "Keeps the generated data for the next time.")
_TURNS = flags.DEFINE_integer("turns", 45, "Timed turns of each case.", lower_bound=1)

REDDIT, FEW = 1_660_820, 10_000
_MEAN, _DEVIATION = 34.07, 62.9  # of the examples of a Reddit user in LEAF
_FEATURES, _CLASSES, _BLOCK = 16, 5, 2**20
_CLIENTS_PER_TURN = 100_000
_SETTINGS = {"dataset": "custom", "model": "logreg", "batch_size": 10, "eval_every": 0}


class Case(NamedTuple):
    clients: int
    cohort: int
    against: int  # the case with which it is compared
    streamed: bool = False  # by force, as if the data were too large to be read in place


_CASES = (
    Case(FEW, 1000, against=0),
    Case(REDDIT, 1000, against=0),
    Case(REDDIT, 10_000, against=1),
    Case(REDDIT, 1000, against=0, streamed=True),
)


def generate(clients: int, folder: Path) -> None:
    """Log-normal sizes with Reddit's mean and deviation; a tenth of the examples are for tests."""
    rng = np.random.default_rng(0)
    variance = np.log1p((_DEVIATION / _MEAN) ** 2)
    drawn = rng.lognormal(np.log(_MEAN) - variance / 2, np.sqrt(variance), clients)
    sizes = np.maximum(np.round(drawn), 1).astype(np.int64)
    rule = rng.standard_normal((_FEATURES, _CLASSES), np.float32)
    held_out = np.round(sizes / 10).astype(np.int64)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        splits = {}
        for name, own in (("train", sizes - held_out), ("test", held_out)):
            x = np.memmap(Path(scratch, name), np.float32, "w+", shape=(own.sum(), _FEATURES))
            y = np.empty(len(x), np.uint8)
            for first in range(0, len(x), _BLOCK):
                block = rng.standard_normal(dtype=np.float32, out=x[first : first + _BLOCK])
                y[first : first + _BLOCK] = (block @ rule).argmax(axis=1)
            splits[name] = Split({"x": x, "y": y}, offsets_of(own))
        names = np.arange(clients).astype("U7")
        save_store(fs.FederatedData(names, splits, num_classes=_CLASSES), folder)


def peak_memory(store: Path, out: Path) -> float:
    """The most bytes, mapped files aside, of 200 rounds and an evaluation of every client."""
    settings = _SETTINGS | {"data": store, "out": out, "rounds": 200, "clients_per_round": 1000}
    command = [sys.executable, "-m", "fedjax_sim", "train"]
    with subprocess.Popen(command + [f"--{k}={v}" for k, v in settings.items()]) as child:
        peak = 0
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.01)
    if child.returncode:
        sys.exit("The run failed.")
    return 1024 * peak


def round_seconds(stores: dict[int, Path], out: Path) -> np.ndarray:
    """[turns, cases], with logging. The cases take turns, after one turn each to warm up."""
    with ExitStack() as stack:
        runs = []
        for at, case in enumerate(_CASES):
            own = {"data": stores[case.clients], "clients_per_round": case.cohort, "rounds": 10**6}
            own |= {"out": out / str(at), "report": False}
            nothing_fits = patch.object(DeviceData, "fits", return_value=False)
            with nothing_fits if case.streamed else nullcontext():
                runs.append(stack.enter_context(make_run(RunConfig.from_settings(_SETTINGS | own))))
        return np.array([[_turn(run) for run in runs] for _ in range(_TURNS.value + 1)])[1:]


def _turn(run: Run) -> float:
    rounds, started = _CLIENTS_PER_TURN // run.simulation.clients_per_round, time.perf_counter()
    for _ in range(rounds):
        run.record(*run.simulation.step(run.state), 0.0)
    run.flush()  # more often than a run does, so that every turn pays for it
    return (time.perf_counter() - started) / rounds


def main(arguments: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(_FOLDER.value or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        stores = {clients: folder / f"clients-{clients}" for clients in (FEW, REDDIT)}
        for clients, store in stores.items():
            if not is_store(store):
                generate(clients, store)
        peak = peak_memory(stores[REDDIT], Path(scratch, "whole"))
        seconds = round_seconds(stores, Path(scratch))
    print(f"\nPeak memory with {REDDIT:,} clients, mapped files aside: {peak / 1e9:.2f} GB")
    print("row   clients  cohort  ms a round")
    for at, case in enumerate(_CASES):
        ratio = np.median(seconds[:, at] / seconds[:, case.against])
        print(
            f"{at + 1:3} {case.clients:9,} {case.cohort:7,} {1e3 * np.median(seconds[:, at]):11.1f}"
            f"  {ratio:.2f} times row {case.against + 1}{', streamed by force' * case.streamed}"
        )


if __name__ == "__main__":
    app.run(main)
