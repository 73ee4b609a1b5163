"""The run of LEAF's main.py: its cohorts, its evaluations, its lines and its files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedjax_sim.algos.fedavg import fedavg
from fedjax_sim.algos.minibatch_sgd import minibatch_sgd
from fedjax_sim.core.errors import DivergedError, UsageError
from fedjax_sim.core.plan import Plan
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.engine.blocks import Block
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.trials import Horizon
from fedjax_sim.records.leaf_metrics import LeafFiles
from fedjax_sim.runs.leaf.config import LeafConfig
from fedjax_sim.runs.loop import run_rounds
from fedjax_sim.runs.model_files import arrays_of
from fedjax_sim.runs.tasks import make_task


def train(config: LeafConfig, data: FederatedData, say: Callable[[str], None]) -> None:
    """Trains, gives `say` the lines that LEAF prints, and writes the metrics and the model."""
    held_out = "val" if config.use_val_set else "test"
    if not len(data.splits.get(held_out, ())):
        advice = "Leave --use-val-set out." if config.use_val_set else "Check -t and --tf."
        raise UsageError(f"The data has no {held_out} examples. {advice}")
    sizes = data.splits["train"].sizes
    by_name = np.argsort(data.client_ids, kind="stable")
    candidates = by_name[sizes[by_name] > 0]
    count = min(config.clients_per_round, len(candidates))
    if config.minibatch is None:
        algorithm, steps = fedavg(), config.num_epochs * -(-sizes // config.batch_size)
    else:
        algorithm, steps = minibatch_sgd(f=min(config.minibatch, 1)), np.ones_like(sizes)
    simulation = Simulation(
        make_task(config.model_name, data),
        data,
        algorithm,
        config.training,
        clients_per_round=count,
        seed=config.seed,
    )
    files = LeafFiles(
        Path(config.metrics_dir).expanduser(),
        config.metrics_name,
        Path("checkpoints", config.dataset, f"{config.model.replace(':', '.')}.npz"),
        data.client_ids,
        data.groups,
        sizes + data.splits[held_out].sizes,
    )
    if files.earlier:
        say(f"An earlier run's files are now {', '.join(map(str, files.earlier))}")

    rounds, eval_every = config.schedule

    def step(states: list[State | None], horizon: Horizon) -> Block:
        round = run.state.round
        say(f"--- Round {round + 1} of {rounds}: Training {count} Clients ---")
        cohort = _cohort(candidates, count, config.seed, round)
        try:
            plan = Plan(cohort, steps[cohort], np.ones(count, bool))
            state, metrics = simulation.step(run.state, plan)
        except DivergedError as error:
            kept = f"The rounds before it are in {files.stat} and {files.sys}."
            raise DivergedError(f"{error} {kept}", error.round) from None
        return Block({0: [metrics]}, {0: state})

    say(f"Clients in Total: {data.num_clients}")
    say("--- Random Initialization ---")
    run = _LeafRun(simulation, simulation.init(), files, rounds, eval_every, held_out, say)
    run.evaluate()
    run_rounds([run], step)


@dataclass
class _LeafRun:
    """Records rounds for the run loop as LEAF does."""

    simulation: Simulation
    state: State
    files: LeafFiles
    rounds: int
    eval_every: int
    held_out: str
    say: Callable[[str], None]

    @property
    def done(self) -> bool:
        return self.state.round >= self.rounds

    def horizon(self, round: int) -> int:
        return 1  # LEAF prints a line before each round

    def record(self, state: State | None, metrics: Metrics, seconds: float) -> Metrics:
        assert state is not None
        self.state = state
        self.files.add_costs(state.round, metrics.by_client)
        if state.round % self.eval_every == 0 or self.done:
            self.evaluate()
        return metrics

    def finish(self, status: str) -> None:
        self.files.write_model(arrays_of(self.simulation.model(self.state)))
        self.say(f"Model saved in path: {self.files.checkpoint}")
        self.say(f"Metrics saved in: {self.files.stat} and {self.files.sys}")

    def evaluate(self) -> None:
        for split in ("train", self.held_out):
            scores = self.simulation.evaluate(self.state, split)
            self.files.add_scores(self.state.round, split, scores.by_client)
            for key in (f"{split}_accuracy", f"{split}_loss"):
                low, middle, high = (scores[f"{key}_p{level}"] for level in (10, 50, 90))
                # The last colon is missing in LEAF too, and its users' scripts read these lines.
                self.say(
                    f"{key}: {scores[key]:g}, 10th percentile: {low:g}, "
                    f"50th percentile: {middle:g}, 90th percentile {high:g}"
                )


def _cohort(candidates: np.ndarray, count: int, seed: int, round: int) -> np.ndarray:
    """LEAF seeds this draw with the round alone. Seed 0 does the same; others draw anew."""
    generator = np.random.RandomState([seed, round] if seed else round)
    return generator.choice(candidates, count, replace=False)
