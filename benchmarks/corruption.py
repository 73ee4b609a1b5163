"""Damages run folders and stores at random, and checks that no damage goes unnoticed.

    python -m benchmarks.corruption [--corruptions=200] [--seed=0]

Each damaged copy is read, and a run is also resumed. Every such use must be refused or warned
about by name, or give exactly what the sound folder gives.
"""

import logging
import logging.handlers
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

import fedjax_sim as fs
from benchmarks.soak import results, write_data
from fedjax_sim.data.store import save_store
from fedjax_sim.engine.state.stores import all_rows
from fedjax_sim.records import files
from fedjax_sim.runs.folder.checkpoints import Checkpoints

_CORRUPTIONS = flags.DEFINE_integer("corruptions", 200, "How many files to damage, one at a time.")
_SEED = flags.DEFINE_integer("seed", 0, "Draws the files and their damage.")
_OPTIONS: dict[str, Any] = {"eval_every": 2, "checkpoint_every": 2, "report": False}
_VERDICTS = ("unnoticed", "refused", "warned of", "harmless")  # the first that a use earns counts


class Target(NamedTuple):
    """A sound folder, and the ways to use a copy of it."""

    folder: Path
    uses: list[Callable[[Path], Any]]


class Stop(Exception):
    pass


def damage(path: Path, rng: random.Random) -> str:
    """Changes a file in one of the ways that disks and copies do, and says how."""
    old = path.read_bytes()
    at = rng.randrange(len(old))
    changed = {
        "one flipped bit": old[:at] + bytes([old[at] ^ 1 << rng.randrange(8)]) + old[at + 1 :],
        "eight random bytes": (old[:at] + rng.randbytes(8) + old[at + 8 :])[: len(old)],
        "zeros to the end": old[:at].ljust(len(old), b"\0"),
        "cut short": old[:at],
        "removed": None,
    }
    how = rng.choice([name for name, new in changed.items() if new != old])
    path.unlink()
    if (new := changed[how]) is not None:
        path.write_bytes(new)
    return how


def run_target(folder: Path, simulation: fs.Simulation, *, ends: bool) -> Target:
    """A run of four rounds. Unless it `ends`, it is stopped on its way to six."""

    def stop(row: Any) -> None:
        if row["round"] == 4 and not ends:
            raise Stop

    def read(copy: Path) -> Any:
        run = fs.load_run(copy, simulation=simulation)
        earlier = fs.load_run(copy, simulation=simulation, checkpoint=2)
        models = [
            {k: np.asarray(v).tobytes() for k, v in one.model().params.items()}
            for one in (run, earlier)
        ]
        tables = (run.rounds().to_pylist(), run.clients().to_pylist())
        return run.config, run.summary, run.preprocessing.to_dict(), tables, models

    def restore_earlier(copy: Path) -> Any:
        state = Checkpoints(copy).restore(2, simulation)
        arrays = jax.tree.leaves((state.server, all_rows(state.clients)))
        return [np.asarray(array).tobytes() for array in arrays]

    def resume(copy: Path) -> Any:
        fs.train(simulation, out=copy, rounds=6, **_OPTIONS)
        return results(copy)

    with suppress(Stop):
        fs.train(simulation, out=folder, rounds=4 if ends else 6, callback=stop, **_OPTIONS)
    return Target(folder, [read, restore_earlier, resume])


def read_store(folder: Path) -> Any:
    data = fs.load_data("custom", folder)
    rows = [split.source_rows.tolist() for split in data.splits.values()]
    contents = fs.FederatedData.fingerprint.func(data)  # hashed anew, not as the store states it
    return contents, data.fingerprint, rows, data.preprocessing, data.label_names, data.notes


def make_targets(root: Path) -> dict[str, Target]:
    write_data(root / "data.npz")
    data = fs.load_data("custom", root / "data.npz", cache=False)
    save_store(data, root / "store")
    task, private = fs.make_task("logreg", data), fs.privacy(clip=0.5, noise=1, rate=0.1)
    stateful = fs.Simulation(task, data, fs.scaffold(), clients_per_round=3)
    targets = {
        "store": Target(root / "store", [read_store]),
        "stateful run": run_target(root / "stateful", stateful, ends=True),
        "private run": run_target(root / "private", fs.Simulation(task, data, private), ends=False),
    }
    os.environ["FEDJAX_SIM_MEMORY_GB"] = "1e-4"  # a checkpoint's rows then stay on disk
    targets["disk-store run"] = run_target(root / "disk", stateful, ends=True)
    del os.environ["FEDJAX_SIM_MEMORY_GB"]
    assert (root / "disk" / files.CLIENT_STATE).exists()
    return targets


def verdict(use: Callable[[Path], Any], copy: Path, expected: Any, name: str) -> str:
    """What became of one use of a copy in which the file `name` is damaged."""
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("fedjax_sim").handlers = [log]
    try:
        found = use(copy)
    except fs.UsageError as error:
        if str(copy) not in str(error):
            raise
        return "refused"
    if any(name in record.getMessage() for record in log.buffer):
        return "warned of"
    return "harmless" if found == expected else "unnoticed"


def main() -> None:
    flags.FLAGS(sys.argv)
    rng, counts = random.Random(_SEED.value), Counter[str]()
    logging.getLogger("fedjax_sim").propagate = False
    with tempfile.TemporaryDirectory(prefix="fedjax-sim-corruption-") as scratch:
        root = Path(scratch)
        targets, expected = make_targets(root), {}
        for name, target in targets.items():
            copy = shutil.copytree(target.folder, root / "sound" / name)
            expected[name] = [use(copy) for use in target.uses]
        for number in range(_CORRUPTIONS.value):
            target = targets[name := list(targets)[number % len(targets)]]
            copy = shutil.copytree(target.folder, root / str(number))
            held = sorted(
                path for path in copy.rglob("*") if path.is_file() and path.stat().st_size
            )
            how = damage(path := rng.choice(held), rng)
            pairs = zip(target.uses, expected[name], strict=True)
            try:
                found = {verdict(use, copy, sound, path.name) for use, sound in pairs}
            except Exception as error:
                error.add_note(f"In the {name}, {path.relative_to(copy)} was damaged: {how}.")
                raise
            counts[worst := min(found, key=_VERDICTS.index)] += 1
            if worst != "refused":
                print(f"{worst}: {path.relative_to(copy)} of the {name}, {how}", flush=True)
            shutil.rmtree(copy)
    print(*(f"{counts[one]:5} {one}" for one in _VERDICTS), sep="\n")
    sys.exit(bool(counts["unnoticed"]))


if __name__ == "__main__":
    main()
