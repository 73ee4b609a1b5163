"""Compiles each workload for an H100, without one, and prints what a local step does there.

    python -m benchmarks.traffic [--workloads=cnn35,lstm] [--chunk_size=35] [--kernels=20]

It needs the `jax[cuda13]` wheels, as in `.venv-cuda` after `make test-gpu-compile`. A step is that
of all clients in a chunk. Its traffic is the sum of its kernels' operands and results, so it takes
no account of caches. Scratch is that of the whole clients' phase. None of this is a timing.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import jax

import fedjax_sim as fs
from benchmarks import hlo
from benchmarks.cross_compile import H100, Built, targeting
from benchmarks.workloads import WORKLOADS, simulation
from fedjax_sim.engine.plan.layout import Lane


class Step(NamedTuple):
    """A chunk's local step, as compiled."""

    kernels: list[hlo.Kernel]  # of one iteration of the loop over steps
    steps: int  # in that iteration, after which the host waits for the device
    scratch: int

    @property
    def launches(self) -> float:
        return sum(one.launches for one in self.kernels) / self.steps

    @property
    def traffic(self) -> float:
        return sum(one.traffic for one in self.kernels) / self.steps


def compiled_step(sim: fs.Simulation, programs: list[Built]) -> Step:
    """The step in the clients' phase among the programs of `sim`."""
    phase = next(one.compiled for one in programs if one.name == "ClientsPhase")
    module = hlo.Module(phase.as_text())

    def heaviest(loops: list[hlo.Instruction]) -> hlo.Instruction:
        return max(loops, key=lambda loop: sum(one.traffic for one in module.iteration(loop)))

    over_chunks = heaviest(module.loops(module.entry))
    over_steps = heaviest(module.loops(*over_chunks.called("body")))
    # A pass that keeps factors takes its steps one by one, whatever `inner_steps` is.
    length, inner = sim.engine.chunking.inner_steps, module.loops(*over_steps.called("body"))
    steps = length if [loop.trips for loop in inner] == [length] else 1
    return Step(module.iteration(over_steps), steps, phase.memory_analysis().temp_size_in_bytes)


def allowed_scratch(sim: fs.Simulation) -> int:
    """The bytes that sizing reckoned with for a chunk."""
    return sim.chunk_size * sim.engine.sizing.lane_bytes


def _padding(sim: fs.Simulation, length: int) -> float:
    """The share of the lanes' steps in the first round that are no client's."""
    layout = sim.engine.runner.prepare(sim.plan(0), sim.seed, 0).layout
    steps = Lane.read(layout.lanes.T).batch_plans[0].steps.reshape(-1, sim.chunk_size)
    return 1 - steps.sum() / (sim.chunk_size * length * -(-steps.max(axis=1) // length)).sum()


def _print_kernels(step: Step, count: int) -> None:
    for one, launches, traffic in sorted(step.kernels, key=lambda kernel: -kernel.traffic)[:count]:
        source = re.search(r'op_name="([^"]*)"', one.attributes)
        print(
            f"  {traffic / step.steps / 1e6:9.1f} MB {launches / step.steps:4.0f} x {one.name:32}",
            re.sub(r"\{.*?\}", "", one.shape)[:60],
            source[1][-60:] if source else "",
        )


def main() -> None:
    trained = [name for name, workload in WORKLOADS.items() if not workload.scores]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default=",".join(trained), help="with commas")
    parser.add_argument("--data", type=Path, help="holds femnist/, mnist/ and shakespeare/")
    parser.add_argument("--chunk_size", type=int, default=0, help="0 leaves it to sizing")
    parser.add_argument("--kernels", type=int, default=0, help="lists so many of the heaviest")
    parser.add_argument("--dump", type=Path, help="a folder for the optimized programs")
    given = parser.parse_args()
    if unknown := set(given.workloads.split(",")) - set(trained):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(trained)}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    print(f"JAX {jax.__version__}, compiled for an H100")
    print("workload   cohort  chunk  padding  steps a wait  kernels  traffic GB  scratch  allowed")
    for name in given.workloads.split(","):
        with targeting(H100) as programs:
            sim = simulation(name, WORKLOADS[name].arrays(given.data), given.chunk_size)
            sim.step(sim.init())
        step = compiled_step(sim, programs)
        print(
            f"{name:10} {sim.clients_per_round:6} {sim.chunk_size:6} "
            f"{_padding(sim, step.steps):8.0%} {step.steps:13} {step.launches:8.0f} "
            f"{step.traffic / 1e9:11.3g} {step.scratch / 1e9:8.3g} "
            f"{allowed_scratch(sim) / 1e9:8.3g}",
            flush=True,
        )
        _print_kernels(step, given.kernels)
        if given.dump:
            given.dump.mkdir(parents=True, exist_ok=True)
            for one in (one for one in programs if one.compiled):
                (given.dump / f"{name}.{one.name}.hlo").write_text(one.compiled.as_text())


if __name__ == "__main__":
    main()
