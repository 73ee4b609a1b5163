"""fedjax_sim's `train` or `sweep` from start to end, with run folders and checkpoints."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedjax_sim as fs
from benchmarks.job import Job
from benchmarks.workloads import WORKLOADS
from fedjax_sim.records.reader import RunFolder


def train(job: Job, after_run: Callable[[], None], *options: str) -> float:
    """Runs the whole job once to compile it, and then once in each turn.

    The options are the trials of a sweep, or 1; the local epochs; the examples that are scored
    every 10 rounds; the rounds; and the turns. It returns the first trial's last training loss.
    """
    trials, epochs, scored, rounds, turns = map(int, options)
    sizes = np.diff(job.offsets)
    data = fs.FederatedData.from_arrays(job.x, job.y, np.repeat(np.arange(len(sizes)), sizes))
    if scored:
        data = replace(data, server_test={"x": job.x[:scored], "y": job.y[:scored]})
    sim = fs.Simulation(
        fs.make_task(WORKLOADS[job.workload].model, data),
        data,
        fs.fedavg(),
        fs.Training(client_lr=job.lr, batch_size=job.batch_size, local_epochs=epochs),
        clients_per_round=job.cohorts.shape[1],
    )
    settings = {"rounds": rounds, "eval_every": 10 if scored else 0, "report": False}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(1 + turns):
            out = Path(scratch, str(turn))
            if trials == 1:
                fs.train(sim, out=out, **settings)
            else:
                grid = {"client_lr": np.geomspace(job.lr, job.lr / 100, trials).tolist()}
                out = fs.sweep(sim, grid=grid, out=out, **settings).trials[0].folder
            after_run()
        return RunFolder(out).rounds()["train_loss"][-1].as_py()
