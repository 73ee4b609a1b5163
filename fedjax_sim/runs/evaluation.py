"""A run's evaluation: its splits, its sample of clients, fine-tuning and diagnostics."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core import keys, statistics
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.training import Training
from fedjax_sim.data.federated import Fields, offsets_of
from fedjax_sim.engine.evaluation.by_client import form_of
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.records import scores
from fedjax_sim.records.writer import BY_GROUP, FINETUNED
from fedjax_sim.runs.constant_guess import Scored
from fedjax_sim.runs.diagnostics import SERVER, Diagnostics
from fedjax_sim.runs.settings.options import RunOptions


class Evaluation(NamedTuple):
    scores: dict[str, Any]  # the columns of rounds.csv
    by_client: dict[str, dict[str, np.ndarray]]  # a table for each phase
    by_example: dict[str, Scored]  # for each prefix whose scores are the run's result


class Scoring:
    """Evaluates states as a run's settings say."""

    def __init__(self, options: RunOptions, simulation: Simulation) -> None:
        self._options, self._simulation = options, simulation
        self._finetuning = options.finetuning(simulation.training_in_force)
        self.diagnostics = Diagnostics(options.diagnostic_names, simulation)
        splits = simulation.data.splits
        held_out = [split for split in ("val", "test") if len(splits.get(split, ()))]
        self._samples: dict[str, np.ndarray | None] = dict.fromkeys(held_out or ["train"])
        self._owners: np.ndarray | None = None  # whose own models the server's test sets score
        if options.eval_clients is not None:
            # Drawn as the data's own choices are, so that runs of any seed score the same clients.
            generator = keys.generator(options.data_seed, 0, "evaluation")
            order = generator.permutation(simulation.data.num_clients)
            first = {
                split: order[splits[split].sizes[order] > 0][: options.eval_clients]
                for split in ("train", *held_out)
            }
            self._samples, self._owners = {s: first[s] for s in self._samples}, first["train"]
        if self._finetuning and not held_out:
            raise UsageError("finetune_steps needs a val or test split to score. Set --split.")
        if self._finetuning or simulation.algorithm.adaptation:
            for split in held_out:  # now, since it refuses clients with nothing to fine-tune on
                simulation.engine.client_scorer(
                    split, self._finetuning and form_of(self._finetuning)
                )
        if options.keep_best is not None:
            self._check_ranks(options.keep_best)

    def __call__(self, state: State) -> Evaluation:
        simulation, result = self._simulation, Evaluation({}, {}, {})
        for split in self._samples:
            self._score(result, state, split)
            if self._finetuning:
                self._score(result, state, split, self._finetuning)
            if simulation.algorithm.client_model and simulation.shared_arrays == "all":
                found = simulation.evaluate(
                    state, split, clients=self._samples[split], global_model=True
                )
                names = (f"{split}_{name}" for name in simulation.task.metrics)
                result.scores.update({scores.GLOBAL_MODEL + name: found[name] for name in names})
        if simulation.data.server_test is not None:
            found = simulation.evaluate_server(state, clients=self._owners)
            result.scores.update(found, **self.diagnostics.of_evaluation(SERVER, found, SERVER))
            self._keep(result, scores.GLOBAL_TEST, simulation.data.server_test, found)
        for name, fields in simulation.data.test_sets.items():
            found = simulation.evaluate_server(state, name, clients=self._owners)
            result.scores.update(found)
            self._keep(result, f"{name}_test", fields, found)
        result.scores.update(self.diagnostics.of_model(state))
        result.scores.update(simulation.diagnose(state))
        return result

    def beats(self, score: float, best: float | None) -> bool:
        """Whether a value of the score `keep_best` is better than the best so far."""
        if best is None or not math.isfinite(score):
            return math.isfinite(score)
        metrics = self._simulation.task.metrics
        declared = {name: metric.higher_is_better for name, metric in metrics.items()}
        higher = scores.higher_is_better(str(self._options.keep_best), declared)
        return score > best if higher else score < best

    def _score(
        self, result: Evaluation, state: State, split: str, finetuning: Training | None = None
    ) -> None:
        clients = self._samples[split]
        found = self._simulation.evaluate(state, split, finetune=finetuning, clients=clients)
        phase = FINETUNED + split if finetuning else split
        name = scores.prefix_of(phase)
        result.by_client[phase] = found.by_client
        if parts := self._by_group(found, split):
            result.by_client[phase + BY_GROUP] = parts
        result.scores.update({name + key.removeprefix(split): v for key, v in found.items()})
        result.scores.update(self.diagnostics.of_evaluation(split, found, name))
        if finetuning or not self._finetuning:
            source = self._simulation.data.splits[split]
            rows = None if clients is None else source.rows(found.by_client["client"])
            result.by_example[name] = Scored(source.fields, rows, found.by_example)

    def _keep(self, result: Evaluation, prefix: str, fields: Fields, found: Metrics) -> None:
        """Keeps the statistics on a server's test set, if the global model is the run's result."""
        if not (self._simulation.algorithm.client_model or self._finetuning):
            result.by_example[prefix] = Scored(fields, None, found.by_example)

    def _by_group(self, found: Metrics, split: str) -> dict[str, np.ndarray]:
        """Each client's scores in each of its groups, where clients are in more than one."""
        data = self._simulation.data
        names, source = data.preprocessing.group_names, data.splits[split]
        if data.groups is not None or names is None or "group" not in source.fields:
            return {}
        clients = found.by_client["client"]
        owners = np.repeat(clients, source.sizes[clients])
        pairs = owners * len(names) + source.fields["group"][source.rows(clients)]
        order = np.argsort(pairs, kind="stable")
        pairs, sizes = np.unique(pairs, return_counts=True)
        owners, groups = np.divmod(pairs, len(names))
        table = {"client": owners, "group": np.array(names)[groups], "num_examples": sizes}
        for name, metric in self._simulation.task.metrics.items():
            table[name] = metric.value(found.by_example[name][order], offsets_of(sizes))
        return table

    def _check_ranks(self, key: str) -> None:
        if "val" not in self._samples:
            raise UsageError(
                "keep_best chooses by validation data, and there is none. Give --split three "
                "fractions."
            )
        phases = ("val", FINETUNED + "val") if self._finetuning else ("val",)
        names = [f"{phase}_{name}" for phase in phases for name in self._simulation.task.metrics]
        if not any(key in statistics.describe(name, np.ones(1), np.ones(1)) for name in names):
            check_choice("validation score for keep_best", key, names)
