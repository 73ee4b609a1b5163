"""Times a sweep of learning rates against the same runs one after another, in one process.

    python -m benchmarks.sweep [--rates=32] [--rounds=1000] [--eval_every=10]

The solo runs get every advantage that a loop could give them: they share the loaded data and one
compiled program. Both sides write the same run folders, and neither writes a report. Each side is
warmed up by a short run first, and the sweep is timed whole, with its checks and its table.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fedjax_sim as fs
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records import files
from fedjax_sim.runs.run import Run
from fedjax_sim.runs.settings.build import make_simulation, make_variant
from fedjax_sim.runs.settings.config import RunConfig


def one_by_one(base: Simulation, rates: list[float], folder: Path, **settings: Any) -> list[Path]:
    folders = [folder / str(index) for index in range(len(rates))]
    for rate, out in zip(rates, folders, strict=True):
        config = RunConfig.from_settings(settings | {"client_lr": rate, "out": out})
        Run(make_variant(config, base), config.options, config.settings()).execute()
    return folders


def as_sweep(rates: list[float], folder: Path, **settings: Any) -> list[Path]:
    found = fs.sweep(out=folder, grid={"client_lr": rates}, **settings)
    return [trial.folder for trial in found.trials]


def accuracies(folders: list[Path]) -> np.ndarray:
    summaries = [json.loads((folder / files.SUMMARY).read_bytes()) for folder in folders]
    assert all(summary["status"] == "finished" for summary in summaries)
    return np.array([summary["test_accuracy"] for summary in summaries])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rates", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--eval_every", type=int, default=10)
    given = parser.parse_args()
    rates = np.geomspace(0.001, 1, given.rates).tolist()
    settings = {"clients_per_round": 10, "eval_every": given.eval_every, "report": False}

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        base = make_simulation(RunConfig.from_settings(settings))
        one_by_one(base, rates[:1], root / "warm", rounds=given.rounds, **settings)
        as_sweep(rates, root / "warm-sweep", rounds=2, **settings)

        started, compiled = time.perf_counter(), base.compile_seconds
        solo = one_by_one(base, rates, root / "solo", rounds=given.rounds, **settings)
        between = time.perf_counter()
        swept = as_sweep(rates, root / "sweep", rounds=given.rounds, **settings)
        ended = time.perf_counter()
        difference = np.abs(accuracies(solo) - accuracies(swept)).max()

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    print(f"One after another  {between - started:6.1f} s", end=" ")
    print(f"(compiling: {base.compile_seconds - compiled:.1f} s)")
    print(f"Sweep              {ended - between:6.1f} s")
    print(f"Ratio              {(between - started) / (ended - between):6.2f}")
    print(f"Largest difference in test accuracy: {difference:.2g}")


if __name__ == "__main__":
    main()
