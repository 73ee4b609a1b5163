"""Times whole processes of `fedjax-sim`, in turn with those of another checkout if one is given.

    python -m benchmarks.whole_jobs [--other=CHECKOUT] [--turns=5] [JOB ...]

Each job first runs once untimed, which fills a cache of its own with compiled programs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = {
    "default": "train --dataset=synthetic",
    "long": "train --dataset=synthetic --rounds=20000 --eval_every=0 --noreport",
}


def seconds(job: str, checkout: Path, cache: Path, *more: str) -> float:
    """The wall time of one process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fedjax_sim", *JOBS[job].split(), "--out=run", *more]
        env = os.environ | {"PYTHONPATH": str(checkout.resolve()), "FEDJAX_SIM_CACHE": str(cache)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--other", type=Path)
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [given.other])]
    with tempfile.TemporaryDirectory() as root:
        sides = [(checkout, Path(root, str(at))) for at, checkout in enumerate(checkouts)]
        for job in given.jobs:
            for side in sides:
                seconds(job, *side, "--rounds=100")
            turns = [[seconds(job, *side) for side in sides] for _ in range(given.turns)]
            line = f"{job:8} {statistics.median(turn[0] for turn in turns):6.2f} s"
            if given.other:
                ratios = [other / ours for ours, other in turns]
                line += f"   other {statistics.median(turn[1] for turn in turns):6.2f} s"
                line += f"   ratio {statistics.median(ratios):.2f}"
                line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
            print(line, flush=True)


if __name__ == "__main__":
    main()
