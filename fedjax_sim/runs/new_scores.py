"""Scores a saved model on labelled data that its run never saw."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_sim.algos.fedavg import fedavg
from fedjax_sim.core.errors import UsageError, check_kind
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.training import Training
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.data.loading import make_config
from fedjax_sim.data.new_data import match_coding, read_new_data
from fedjax_sim.engine.simulation import Simulation

_log = logging.getLogger(__name__)


def new_examples(
    source: Any, reference: FederatedData, settings: Mapping[str, Any]
) -> FederatedData:
    """The examples to score, coded as `reference` is, and all in the split "train".

    Args:
        source: A path or a FederatedData. Of split data, only the test examples are taken.
        reference: Stands for the training data.
        settings: Those of `load_data` that read a path.
    """
    wanted = "a path, or a FederatedData as from FederatedData.from_arrays(x, y)"
    check_kind("data", source, str | os.PathLike | FederatedData, wanted)
    if not isinstance(source, FederatedData):
        data = read_new_data(source, reference, make_config(**settings))
        for note in data.notes:
            _log.warning(note)
    else:
        data = _test_examples(match_coding(source, reference))
    return data


def _test_examples(data: FederatedData) -> FederatedData:
    ids, split = data.client_ids, data.splits.get("test")
    if split is None or not len(split):
        if data.server_test is not None:
            ids, count = ids[:1], len(data.server_test["y"])
            split = Split(data.server_test, np.array([0, count]))
        elif len(data.splits) > 1:
            raise UsageError("The given data is split, and has no test examples to score.")
        else:
            split = data.splits["train"]
    present = split.sizes > 0
    scored = Split(split.fields, np.unique(split.offsets))
    return replace(data, client_ids=ids[present], splits={"train": scored}, groups=None)


def score_model(
    task: Task, model: Model, data: FederatedData, precision: str | None
) -> dict[str, float]:
    """The task's metrics on what `new_examples` gave, as "test_accuracy" and so on."""
    data, untrained = replace(data, has_clients=True), Training(client_lr=1.0)
    task = task.with_frozen({k: v for k, v in model.buffers.items() if k in task.frozen})
    simulation = Simulation(
        task, data, fedavg(), untrained, clients_per_round=1, precision=precision
    )
    scores = simulation.evaluate(simulation.init(model), "train")
    return {"test" + key.removeprefix("train"): value for key, value in scores.items()}
