"""Kills runs and sweeps at random moments, and compares each with an unbroken one, bit for bit.

    python -m benchmarks.soak [--kills=200] [--seed=0]

Each command is started again until it ends. A kill counts only if it hit a process that had written
to its folder, and left something to do. Some processes get SIGTERM instead, and are counted apart.
"""

import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from absl import flags

from fedjax_sim.cli.main import execute
from fedjax_sim.records import files

_CLIENTS = 60
_MOST_KILLS = 15  # of one command
_SHARED = "--dataset=custom --clients_per_round=4 --eval_every=5 --checkpoint_every=3 --noreport"
_PRIVATE = "--dp_clip=0.5 --dp_noise=1"
# Children inherit these imports. None of them starts a back end of JAX, which no fork survives.
_PRELOADED = [
    *("fedjax_sim.cli.main", "fedjax_sim.runs.train", "fedjax_sim.runs.sweep.sweep"),
    *("fedjax_sim.cli.train", "fedjax_sim.cli.sweep", "fedjax_sim.report.console"),
    *("orbax.checkpoint", "dp_accounting", "pyarrow.dataset", "flax.linen", "flax.nnx"),
]


class Case(NamedTuple):
    command: str
    rounds_per_kill: float  # about as far as a process gets
    memory_gb: float | None = None  # little enough to move the clients' state off the device


_SCAFFOLD, _RATES = "--algorithm=scaffold", "--grid=client_lr=0.03,0.1"
CASES = {
    "private sweep": Case(f"sweep {_PRIVATE} {_RATES},0.3", 4),
    "stateful sweep": Case(f"sweep {_SCAFFOLD} {_RATES} --seeds=0,1,2", 2),
    "disk-store sweep": Case(f"sweep {_SCAFFOLD} {_RATES}", 3, 1e-4),
    "private run": Case(f"train --algorithm=fedadam {_PRIVATE}", 6),
    "disk-store run": Case(f"train {_SCAFFOLD} --client_dropout=0.2", 6, 1e-4),
    "host-store run": Case("train --compress_top_k=0.5 --lr_decay=0.99", 6, 2e-4),
    "stateful run": Case(f"train {_SCAFFOLD} --keep_best=val_loss", 5),
}


def write_data(path: Path) -> None:
    """Uneven clients whose labels follow a linear rule. SCAFFOLD's state is 15 kB for all."""
    rng = np.random.default_rng(0)
    clients = np.arange(_CLIENTS).repeat(rng.integers(10, 30, _CLIENTS))
    x = rng.normal(size=(len(clients), 20)).astype(np.float32)
    np.savez(path, x=x, y=x[:, :3].argmax(axis=1), client=clients)


def results(folder: Path) -> dict[Any, Any]:
    """The models, rows and summary of every run under a folder, without the timings."""
    found: dict[Any, Any] = {}
    for run in (path.parent for path in folder.rglob(files.CONFIG)):
        summary, name = json.loads((run / files.SUMMARY).read_bytes()), run.relative_to(folder)
        order = [(column, "ascending") for column in ("round", "phase", "client")]
        timings = ("out", "compile_seconds", "train_seconds", "eval_seconds")
        found[name, files.SUMMARY] = {k: v for k, v in summary.items() if k not in timings}
        found[name, files.ROUNDS] = (run / files.ROUNDS).read_bytes()
        found[name, files.CLIENTS] = pq.read_table(run / files.CLIENTS).sort_by(order).to_pylist()
        with np.load(run / files.PARAMS) as arrays:
            found[name, files.PARAMS] = {k: v.tobytes() for k, v in arrays.items()}
    return found


def run_command(arguments: list[str], memory_gb: float | None, log: Path) -> None:
    """A child's whole work."""
    gc.disable()  # it is short-lived, and tracing takes half as long so
    if memory_gb:
        os.environ["FEDJAX_SIM_MEMORY_GB"] = str(memory_gb)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(execute(arguments))


class Soak:
    """Starts commands in processes of its own, and signals no other."""

    def __init__(self, root: Path, rng: random.Random) -> None:
        self._root, self._rng, self._log = root, rng, root / "log.txt"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self.counts: Counter[str] = Counter()
        write_data(root / "data.npz")

    def compare(self, name: str, kills: float) -> list[Any]:
        """Breaks one command about so often, and returns what differs from the unbroken one."""
        case, broken, whole = CASES[name], self._root / "broken", self._root / "whole"
        arguments = [*case.command.split(), *_SHARED.split(), "--split=0.6,0.2,0.2"]
        arguments += [f"--data={self._root / 'data.npz'}", f"--data_seed={self._rng.randrange(99)}"]
        arguments.append(f"--rounds={5 + round(kills * case.rounds_per_kill)}")
        while self._interrupt(self._start(case, arguments, broken), broken, name):
            pass
        if any(broken.rglob(files.CLIENT_STATE)) != name.startswith("disk"):
            raise RuntimeError(f"The {name} did not have the store that it is meant to test.")
        # The unbroken command needs the same secret noise. A sweep's trials need their sweep.json.
        for path in (*broken.rglob(files.DP_SECRET), *broken.glob("sweep.json")):
            (target := whole / path.relative_to(broken)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        self._join(self._start(case, arguments, whole), 0)
        ours, expected = results(broken), results(whole)
        if not (
            differences := [key for key in ours | expected if ours.get(key) != expected.get(key)]
        ):
            shutil.rmtree(broken)
            shutil.rmtree(whole)
        return differences

    def _start(self, case: Case, arguments: list[str], out: Path) -> BaseProcess:
        given = ([*arguments, f"--out={out}"], case.memory_gb, self._log)
        process = self._context.Process(target=run_command, args=given, daemon=True)
        self._before = _times(out, files.CONFIG), _times(out, f"{files.CHECKPOINTS}/0*")
        process.start()
        return process

    def _interrupt(self, process: BaseProcess, folder: Path, name: str) -> bool:
        """Signals a process at a random moment of its work. Returns whether it had not ended."""

        def wait_for_change(pattern: str, before: set[Any]) -> float:
            return _wait(process, lambda: bool(_times(folder, pattern) - before))

        rng, checkpoints = self._rng, f"{files.CHECKPOINTS}/0*"
        if rng.random() < 0.15:  # while it takes the folder back to its last checkpoint
            wait_for_change(files.CONFIG, self._before[0])
            time.sleep(rng.uniform(0, 0.02))
        else:  # anywhere in the cycle of rounds, evaluations and saves, however long that takes
            wait_for_change(checkpoints, self._before[1])
            cycle = wait_for_change(checkpoints, _times(folder, checkpoints))
            time.sleep(rng.uniform(0, 2 * min(cycle, 0.5)))
        is_gentle = rng.random() < 0.1
        (process.terminate if is_gentle else process.kill)()
        if self._join(process, 0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM) == 0:
            return False
        if _is_unfinished(folder):
            self.counts.update(["SIGTERM"] if is_gentle else ["kills", name])
            self.counts["kills during a write"] += not is_gentle and any(folder.rglob(".draft-*"))
        return True

    def _join(self, process: BaseProcess, *allowed: int) -> int | None:
        process.join()
        if process.exitcode not in allowed:
            raise RuntimeError(f"Status {process.exitcode}:\n{self._log.read_text()}")
        return process.exitcode


def _times(folder: Path, pattern: str) -> set[Any]:
    """The matching paths of a run or of a sweep's trials, each with its time of change."""
    try:
        paths = (*folder.glob(pattern), *folder.glob(f"trials/*/{pattern}"))
        return {(path, path.stat().st_mtime_ns) for path in paths}
    except FileNotFoundError:  # one was removed meanwhile
        return _times(folder, pattern)


def _wait(process: BaseProcess, condition: Callable[[], bool]) -> float:
    """The seconds until a condition held, or the process ended."""
    started = time.monotonic()
    while process.is_alive() and not condition():
        time.sleep(0.02)
    return time.monotonic() - started


def _is_unfinished(folder: Path) -> bool:
    summaries = [path.with_name(files.SUMMARY) for path in folder.rglob(files.CONFIG)]
    return any(not path.exists() or b'"stopped"' in path.read_bytes() for path in summaries)


def main() -> None:
    kills = flags.DEFINE_integer("kills", 200, "How many kills must land.")
    seed = flags.DEFINE_integer("seed", 0, "Draws the splits of the data, and the moments.")
    flags.FLAGS(sys.argv)
    root = Path(tempfile.mkdtemp(prefix="fedjax-sim-soak-"))
    os.environ["FEDJAX_SIM_CACHE"] = str(root / "cache")  # so the compile cache is soaked too
    soak = Soak(root, random.Random(seed.value))
    while soak.counts["kills"] < kills.value:
        name = min(CASES, key=soak.counts.__getitem__)
        if differences := soak.compare(name, min(kills.value / len(CASES), _MOST_KILLS)):
            sys.exit(f"The {name} differs in {differences}. Both folders are in {root}.")
        soak.counts["commands"] += 1
        print(f"The {name} is identical. {soak.counts['kills']} kills so far.", flush=True)
    shutil.rmtree(root)
    print(*(f"{count:5} {what}" for what, count in sorted(soak.counts.items())), sep="\n")


if __name__ == "__main__":
    main()
