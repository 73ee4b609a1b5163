"""Times fedjax_sim beside its peers on the same data, cohorts and initial model.

Each system has a process of its own. They take turns, so that a slow minute hits all alike.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from absl import app, flags, logging

from benchmarks import work
from benchmarks.workloads import WORKLOADS, make_job

_WORKLOADS = flags.DEFINE_list(
    "workloads", None, f"From {list(WORKLOADS)}. By default all, and on a CPU all but cifar."
)
_SYSTEMS = flags.DEFINE_list("systems", "ours,pytorch,pfl,fedjax", "ours:N fixes the chunk size.")
_PEERS_PYTHON = flags.DEFINE_string("peers_python", sys.executable, "A Python with the peers.")
_OTHER = flags.DEFINE_string("other", None, "Another checkout of fedjax_sim, to time as `other`.")
_DATA = flags.DEFINE_string("data", None, "Holds femnist/, mnist/ and shakespeare/.")
_TURNS = flags.DEFINE_integer("turns", 5, "Timed turns of each system.", lower_bound=1)

_LIKE_LOSS = 0.15  # batches are shuffled differently, so the losses are alike and not equal


class Result(NamedTuple):
    step_ms: np.ndarray  # in each turn
    first_round_seconds: float
    peak_bytes: float
    loss: float


def measure(name: str) -> tuple[dict[str, Result], work.Work, float]:
    """Each system's result, the work of a step, and the median FLOP/s of a large product."""
    rounds, turns = WORKLOADS[name].rounds_per_turn, _TURNS.value
    job, simulation = make_job(name, Path(_DATA.value) if _DATA.value else None, turns)
    asked, rates = _SYSTEMS.value, []
    if job.scores or job.architecture == "gpt2":
        asked = [system for system in asked if system.partition(":")[0] in ("ours", "pytorch")]
    asked = [*asked, *(f"ours:{algorithm}" for algorithm in WORKLOADS[name].also)]
    if _OTHER.value:
        asked += [system.replace("ours", "other") for system in asked if system.startswith("ours")]
    systems = sorted(asked, key=lambda system: not system.startswith("ours"))
    answers: dict[str, list[dict[str, float]]] = {system: [] for system in systems}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        job.save(path := Path(folder, "job.npz"))
        workers = {system: stack.enter_context(_start(system, path, rounds)) for system in answers}
        for turn in range(turns + 3):  # ready, warm-up, the timed turns, the loss
            for system, worker in workers.items():
                if turn:
                    print(file=worker.stdin, flush=True)
                if not (line := worker.stdout.readline()):
                    sys.exit(f"{system} failed on {name}; its error is above.")
                answers[system].append(json.loads(line))
            rates.append(work.product_rate())
    steps = job.steps[1:].reshape(turns, rounds).sum(axis=1)
    results = {
        system: Result(
            1e3 * np.array([turn["seconds"] for turn in timed]) / steps,
            first["seconds"],
            timed[-1]["peak_bytes"],
            last["loss"],
        )
        for system, (_, first, *timed, last) in answers.items()
    }
    return results, work.of_a_step(job, simulation), float(np.median(rates))


def _start(system: str, job: Path, rounds: int) -> subprocess.Popen[str]:
    checkout = _OTHER.value if system.startswith("other") else None
    system = system.replace("other", "ours")
    return subprocess.Popen(
        [
            sys.executable if system.startswith("ours") else _PEERS_PYTHON.value,
            *("-m", "benchmarks.worker", system, str(job), str(rounds)),
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=checkout,  # `python -m` looks there first
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},  # so that compiling is timed
    )


def report(name: str, results: dict[str, Result], step: work.Work, rate: float) -> None:
    first = next(iter(results.values()))
    print(f"\n{name}: {step.flops / 1e6:,.3f} MFLOP a step, {step.padding:.0%} of our rows padding")
    print(f"A large matrix product reaches {rate / 1e9:,.0f} GFLOP/s, of which 'share' is taken.")
    print(f"{'':13} ms a step  (least to most)     ratio  share  first round  peak memory    loss")
    ratios = {}
    for system, one in results.items():
        ratios[system], median = np.median(one.step_ms / first.step_ms), np.median(one.step_ms)
        spread = f"({one.step_ms.min():.3g} to {one.step_ms.max():.3g})"
        unlike = not abs(one.loss - first.loss) <= _LIKE_LOSS * first.loss
        other_method = system.partition(":")[2].isalpha()
        print(
            f"{system:13} {median:9.3g}  {spread:20} {ratios[system]:5.2f}"
            f"{1e3 * step.flops / median / rate:6.0%}{one.first_round_seconds:11.1f} s"
            f"{one.peak_bytes / 1e9:10.2f} GB{one.loss:8.3f}"
            + ("  UNLIKE LOSS" if unlike and not other_method else "")
        )
    if peers := [system for system in results if not system.startswith(("ours", "other"))]:
        fastest = min(peers, key=ratios.__getitem__)
        print(f"{ratios[fastest]:.2f} times the speed of the fastest peer, {fastest}", flush=True)


def main(arguments: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if unknown := [*arguments[1:], *set(_WORKLOADS.value or ()) - set(WORKLOADS)]:
        raise app.UsageError(f"Unknown: {', '.join(unknown)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share a GPU
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    usual = [name for name in WORKLOADS if name != "cifar" or jax.default_backend() != "cpu"]
    for name in _WORKLOADS.value or usual:
        report(name, *measure(name))


if __name__ == "__main__":
    app.run(main)
