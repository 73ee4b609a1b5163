"""Measures what each optimization of the CPU back end buys: `python -m benchmarks.kernels`.

Each optimization is timed on the workload that it is meant for. One simulation has every
optimization, and each other simulation lacks a single one. They run the same rounds and take turns.
The gain is the time without the optimization divided by the time with it, turn by turn.
"""

import argparse
import platform
import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np

import fedjax_sim as fs
from benchmarks.workloads import WORKLOADS
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine.backend import pooling
from fedjax_sim.engine.backend.cpu import blockwise, convolutions, gradients, products, spectral
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from fedjax_sim.engine.backend.rewriting import Rule
from fedjax_sim.engine.factors import training as factors

Patch = Callable[[], AbstractContextManager[Any]]

# These limits make a turn take about half a second to a second.
_MOST_CLIENTS = {"resnet": 2, "evaluation": 200}
_ROUNDS_PER_TURN = {"logreg": 100, "mlp": 5}  # and 1 for the other workloads


class Optimization(NamedTuple):
    """The workload that an optimization is meant for, and a patch that turns it off."""

    workload: str
    turned_off: Patch


def _replacing(owner: Any, name: str, value: Any) -> Patch:
    return lambda: patch.object(owner, name, value)


def _without_rule(rule: Rule) -> Patch:
    rules = list(CpuBackend.rules)
    rules.remove(rule)
    return _replacing(CpuBackend, "rules", tuple(rules))


def _with_options(usual: dict[str, Any], for_tiny_steps: dict[str, Any]) -> Patch:
    def compiler_options(self: CpuBackend, *, tiny: bool) -> dict[str, Any]:
        return for_tiny_steps if tiny else usual

    return _replacing(CpuBackend, "compiler_options", compiler_options)


def _all_layers_on_slices(forward: Callable[[Tree], Tree], blocks: Tree) -> Tree:
    """Runs the whole model on two blocks at a time, which is the size of an ordinary slice."""
    slices = jax.tree.map(lambda a: a.reshape(len(a) // 2, -1, *a.shape[2:]), blocks)
    outputs = jax.lax.map(forward, slices)
    return jax.tree.map(lambda a: a.reshape(2 * len(a), -1, *a.shape[2:]), outputs)


_USUAL, _TINY = (CpuBackend().compiler_options(tiny=tiny) for tiny in (False, True))
OPTIMIZATIONS = {
    "channels_last": Optimization("cnn3", _without_rule(convolutions.channels_last)),
    "skip_padding": Optimization("resnet", _without_rule(convolutions.skip_padding)),
    "pooling": Optimization("cnn3", _without_rule(pooling.strided_slices)),
    "outer_products": Optimization("mlp", _without_rule(products.outer_products)),
    "explicit_transpose": Optimization("logreg", _without_rule(products.explicit_transpose)),
    "row_blocks": Optimization("cnn3", _without_rule(products.row_blocks)),
    "batch_as_columns": Optimization("cnn3", _without_rule(products.batch_as_columns)),
    "factors": Optimization("cnn3", _replacing(factors, "LARGE_MATRIX", np.inf)),
    "fourier_gradients": Optimization("cnn3", _replacing(gradients, "_FEWEST_TAPS", np.inf)),
    "blockwise": Optimization(
        "evaluation", _replacing(blockwise, "map_blocks", _all_layers_on_slices)
    ),
    "fourier_transforms": Optimization(
        "evaluation", _replacing(spectral, "fourier_transforms", lambda equation: None)
    ),
    "streams": Optimization("mlp", _replacing(CpuBackend, "count_streams", lambda self: 1)),
    "wide_vectors": Optimization("mlp", _with_options({}, _TINY)),
    "tiny_step_options": Optimization("logreg", _with_options(_USUAL, _USUAL)),
}


def _load(name: str, folder: Path | None) -> fs.FederatedData:
    """A workload's data. The server's test set holds the same examples as the clients."""
    x, y, sizes = WORKLOADS[name].arrays(folder)
    sizes = sizes[: _MOST_CLIENTS.get(name)]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    data = fs.FederatedData.from_arrays(x[: len(owners)], y[: len(owners)], owners)
    return replace(data, server_test=data.splits["train"].fields)


def _make_timer(name: str, data: fs.FederatedData, patched: Patch) -> Callable[[], float]:
    """A function that runs a workload's next turn under a patch, and returns the turn's seconds."""
    workload = WORKLOADS[name]
    with patched():
        simulation = fs.Simulation(
            fs.make_task(workload.model, data),
            data,
            fs.fedavg(),
            fs.Training(client_lr=workload.lr, batch_size=workload.batch_size),
            clients_per_round=min(workload.cohort, data.num_clients),
        )
        state = simulation.init()

    def run_turn() -> float:
        nonlocal state
        with patched():  # any turn may trace
            started = time.perf_counter()
            for _ in range(_ROUNDS_PER_TURN.get(name, 1)):
                if workload.scores:
                    simulation.evaluate_server(state)
                else:
                    state, _ = simulation.step(state)
            jax.block_until_ready(state.server)
            return time.perf_counter() - started

    run_turn()  # compiles
    return run_turn


def measure(name: str, patches: Sequence[Patch], folder: Path | None, turns: int) -> np.ndarray:
    """[patches, turns]: the seconds of each turn of the workload `name` under each patch."""
    data = _load(name, folder)
    timers = [_make_timer(name, data, patched) for patched in patches]
    seconds = np.zeros((len(timers), turns))
    for turn in range(turns):
        for at in np.roll(np.arange(len(timers)), turn):  # so that no simulation always goes first
            seconds[at, turn] = timers[at]()
    return seconds


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds femnist/ and mnist/; or data is generated")
    parser.add_argument("--only", nargs="+", choices=OPTIMIZATIONS, default=list(OPTIMIZATIONS))
    parser.add_argument("--workload", choices=WORKLOADS, help="replaces each optimization's own")
    parser.add_argument("--turns", type=int, default=7)
    flags = parser.parse_args()
    if flags.turns < 1:
        parser.error("--turns must be at least 1")
    by_workload: dict[str, list[str]] = {}
    for name in flags.only:
        by_workload.setdefault(flags.workload or OPTIMIZATIONS[name].workload, []).append(name)

    jax.config.update("jax_platforms", "cpu")
    cores = CpuBackend().count_streams()
    print(f"{_processor()}, {cores} cores, JAX {jax.__version__}, {flags.turns} turns\n")
    print("| Optimization | Workload | Seconds a turn | Median gain | Quartiles |")
    print("|---|---|--:|--:|--:|")
    for workload, names in by_workload.items():
        patches = [nullcontext, *(OPTIMIZATIONS[name].turned_off for name in names)]
        with_all, *without = measure(workload, patches, flags.data, flags.turns)
        for name, seconds in zip(names, without, strict=True):
            low, median, high = np.quantile(seconds / with_all, [0.25, 0.5, 0.75])
            print(
                f"| `{name}` | `{workload}` | {np.median(with_all):.2f} "
                f"| {median:.2f} | {low:.2f} to {high:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
