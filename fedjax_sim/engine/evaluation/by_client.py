"""Scores each client with a model of its own, and sums any scores up by client."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.algos.compose import descent
from fedjax_sim.core import statistics
from fedjax_sim.core.context import Client
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.plan import Plan
from fedjax_sim.core.task import Examples, Model, Task
from fedjax_sim.core.training import TRACED, Batches, Training
from fedjax_sim.core.trees import Tree
from fedjax_sim.data.federated import Split, offsets_of
from fedjax_sim.engine.batches import LARGEST_MICROBATCH
from fedjax_sim.engine.evaluation.global_model import Statistics, rows_within, score
from fedjax_sim.engine.evaluation.own_models import OwnModels, own_examples
from fedjax_sim.engine.metrics import Metrics
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.round import example_state
from fedjax_sim.engine.runner import Runner
from fedjax_sim.engine.scalars import RoundScalars
from fedjax_sim.engine.state.state import State
from fedjax_sim.engine.state.stores import Rows

_GROUP_BYTES = 2**28  # of client state read at once
_GROUP_CLIENTS = 2**12
_CLIENT_BATCH, _CLIENT_OUTPUTS = 32, 2**24  # the most examples and outputs of one step


class ClientScorer:
    """Scores each client with its own model, fine-tuned on request, as one more kind of round."""

    def __init__(
        self,
        program: Program,
        split: str,
        finetune: Training | None,
        make_runner: Callable[[Program], Runner],
        state_bytes: int,
    ) -> None:
        self._split, source = program.splits[split], "train"
        if finetune or program.algorithm.adaptation:
            whose = f"The clients of the {split} split have"
            source = own_examples(program, np.flatnonzero(self._split.sizes), whose)
        passes = partial(_scoring, program, split, source if finetune else None)
        self._models = OwnModels(program, source, passes, lambda *_: None, make_runner, finetune)
        self.program = self._models.program
        self._group = int(np.clip(_GROUP_BYTES // max(state_bytes, 1), 1, _GROUP_CLIENTS))

    def __call__(self, state: State, scalars: RoundScalars, chosen: np.ndarray) -> Statistics:
        """The statistics of the chosen clients' examples, client after client."""
        program, runner = self.program, self._models.runner

        def one_example() -> Tree:
            context = program.context(scalars, {})
            return score(program.task, program.task.init(context.key), context.sample)

        shapes = jax.eval_shape(one_example)
        blank = {name: np.zeros(one.shape, one.dtype) for name, one in shapes.items()}
        wanted = self._split.rows(chosen)
        found = {k: np.empty((len(wanted), *v.shape[1:]), v.dtype) for k, v in blank.items()}
        # By size, so that the clients of a chunk take like numbers of steps.
        everyone, plans = chosen[np.argsort(-self._split.sizes[chosen], kind="stable")], []
        for clients in np.split(everyone, range(self._group, len(everyone), self._group)):
            steps = program.routes[program.main].plan_batches(clients).steps
            plans.append(Plan(clients, steps, np.ones(len(clients), bool)))
        capacity = runner.arranger.capacity(plans, len(plans[0].clients))
        seed, round, *_ = scalars.counters.tolist()
        for plan in plans:
            cohort = runner.prepare(plan, seed, round, capacity).cohort
            rows = cohort.example_rows
            assert rows is not None
            unscored = Rows(blank, np.zeros(capacity.examples, np.int32))
            outcome = self._models.run(state, scalars, cohort, unscored)
            places = np.searchsorted(wanted, rows.index[rows.keep])
            for name, scores in example_state(outcome, cohort).items():
                found[name][places] = np.asarray(scores)[rows.keep]
        return found


def _scoring(
    program: Program, split: str, finetune_on: str | None, own: Callable[[Tree, Client], Model]
) -> tuple[Pass, ...]:
    """The passes that score a client's `own` model, after fine-tuning it on a split if given."""

    def step(model: Model, examples: Examples, client: Client) -> tuple[Model, Tree]:
        return model, score(client.task, model, examples)

    # A model that normalizes by the batch gets a client's whole set at once, as in LEAF.
    size = LARGEST_MICROBATCH
    if program.task.batch_statistics != "always":
        size = min(_CLIENT_BATCH, rows_within(_CLIENT_OUTPUTS, program))
    scoring = partial(
        Pass, step=step, split=split, batches=Batches(size=size), per_example=True, diagnostic=True
    )
    if finetune_on is None:
        return (scoring(begin=own),)
    return (
        Pass(
            begin=lambda c, at: descent.start(own(c, at), at), step=descent.step, split=finetune_on
        ),
        scoring(name="score", begin=lambda tuned, client: tuned.model),
    )


def form_of(training: Training) -> Training:
    """Fine-tuning settings without their traced numbers, so that one scorer serves all values."""
    numbers: dict[str, Any] = dict.fromkeys(training.hparams(0).keys() & TRACED, 1)
    if training.client_momentum == 0:  # which, unlike 1, goes with any optimizer
        numbers["client_momentum"] = 0
    return replace(training, **numbers)


def scored_clients(split: Split, clients: ArrayLike | None, name: str) -> np.ndarray:
    """Those of the clients that have examples in the split, in order."""
    if clients is None:
        return np.flatnonzero(split.sizes)
    chosen, count = np.unique(clients), len(split.sizes)
    if chosen.dtype.kind not in "iu" or ((chosen < 0) | (chosen >= count)).any():
        raise UsageError(f"clients must be indices from 0 to {count - 1}.")
    if not split.sizes[chosen].any():
        raise UsageError(f"None of these clients has examples in the {name} split.")
    return chosen[split.sizes[chosen] > 0]


def values(task: Task, name: str, found: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A metric's value for each group of examples."""
    shape = (len(offsets) - 1,)
    rule = (
        f"The metric {name!r} must give one value for each group of examples. In Metric.of_means, "
        f"finish is given an array [groups, ...], here {shape + found.shape[1:]}, and returns "
        "[groups]"
    )
    try:
        result = np.asarray(task.metrics[name].value(found, offsets))
    except (IndexError, TypeError) as error:
        raise UsageError(f"{rule}. It fails: {error}") from error
    if result.shape != shape:
        raise UsageError(f"{rule}, not {result.shape}.")
    return result


def example_losses(task: Task, evaluate: Callable[..., Metrics], clients: np.ndarray) -> list[Any]:
    """For each of these clients, the loss on each example that `evaluate` scores."""
    found = evaluate(clients=clients)
    each = found.by_example["loss"]
    losses = values(task, "loss", each, np.arange(len(each) + 1))
    return np.split(losses, offsets_of(found.by_client["num_examples"])[1:-1])


def overall(task: Task, found: Statistics, prefix: str) -> dict[str, float]:
    """Each metric on all the examples together."""
    return {
        f"{prefix}_{name}": float(
            values(task, name, found[name], np.array([0, len(found[name])]))[0]
        )
        for name in task.metrics
    }


def mean_over_models(task: Task, several: Iterable[Statistics], prefix: str) -> Metrics:
    """The mean of several models' scores on the same examples, and of each example's statistics."""
    scores, totals = [], dict[str, Any]()
    for found in several:
        scores.append(overall(task, found, prefix))
        totals = {name: np.add(totals.get(name, 0.0), found[name]) for name in found}
    means = {key: float(np.mean([one[key] for one in scores])) for key in scores[0]}
    return Metrics(means, {}, {name: total / len(scores) for name, total in totals.items()})


def by_client(
    task: Task, found: Statistics, split: Split, clients: np.ndarray, prefix: str
) -> Metrics:
    """Each metric on these clients' examples, for each of them, and as a distribution over them."""
    table = {"client": clients, "num_examples": split.sizes[clients]}
    offsets = offsets_of(table["num_examples"])
    summary = overall(task, found, prefix)
    for name in task.metrics:
        table[name] = values(task, name, found[name], offsets)
        summary |= statistics.describe(f"{prefix}_{name}", table[name], table["num_examples"])
    return Metrics(summary, table, found)
