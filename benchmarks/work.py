"""The arithmetic in a workload, and how fast this machine can do arithmetic at best."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from benchmarks.job import Job
from fedjax_sim.accounting.flops import count_flops
from fedjax_sim.engine.plan.layout import Lane


class Work(NamedTuple):
    flops: float  # of a mean real step, with its share of a client's beginning and end
    padding: float  # the share of the rows that fedjax_sim computes which are no real examples


def of_a_step(job: Job, sim: fs.Simulation) -> Work:
    """The work of the timed rounds."""
    if job.scores:
        fields = {"x": job.x[: job.batch_size], "y": job.y[: job.batch_size]}
        batch = fs.Batch.of(sim.task, [fs.Examples(fields, jax.random.key(0))])
        sim.evaluate(sim.init(), "train", clients=[0])  # which chooses the slices
        padded = -len(job.y) % sim.engine.global_scorer.slicing.most
        return Work(count_flops(batch.loss, sim.model(sim.init())), padded / (padded + len(job.y)))
    flops = real = computed = 0.0
    for round in range(1, len(job.cohorts)):
        layout = sim.engine.runner.prepare(sim.plan(round), sim.seed, round).layout
        (walk,), (by_slot,) = layout.batch_plans, Lane.read(layout.lanes.T).batch_plans
        flops += sim.engine.shapes.costs.flops([walk.steps], [walk.examples]).sum()
        real += walk.examples.sum()
        longest = by_slot.steps.reshape(-1, sim.chunk_size).max(axis=1)
        computed += longest.sum() * sim.chunk_size * job.batch_size
    return Work(flops / job.steps[1:].sum(), 1 - real / computed)


def product_rate() -> float:
    """The FLOP/s of a large float32 matrix product, at the best of a few tries."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    square, seconds = jnp.ones((side, side)), []
    for _ in range(8):
        started = time.perf_counter()
        jnp.matmul(square, square, precision="float32").block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / np.min(seconds)
