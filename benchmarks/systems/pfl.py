"""pfl-research with its PyTorch backend."""

from collections.abc import Callable
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks.job import Job
from benchmarks.systems.pytorch import probe_loss, tensors
from benchmarks.systems.torch_models import build


def train(job: Job, after_round: Callable[[], None]) -> float:
    module, (x, y) = build(job), tensors(job)
    torch.manual_seed(0)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {"examples": Weighted.from_unweighted(len(y))}
    clients = iter(job.cohorts.ravel())

    def dataset(client: int) -> Dataset:
        own_x, own_y = x[job.rows(client)], y[job.rows(client)]
        order = torch.randperm(len(own_y), device=x.device)
        return Dataset((own_x[order], own_y[order]), user_id=str(client))

    class AfterRound(TrainingProcessCallback):
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
            next(module.parameters()).flatten()[0].item()  # waits for a GPU
            after_round()
            return False, Metrics()

    data = FederatedDataset(dataset, lambda: next(clients))
    rounds, cohort = job.cohorts.shape
    FederatedAveraging().run(
        # It evaluates in its first round whatever the frequency; that round is the warm-up.
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds + 1,
            train_cohort_size=cohort,
            val_cohort_size=0,
        ),
        SimulatedBackend(data, data, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=job.lr, local_batch_size=job.batch_size
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[AfterRound()],
        send_metrics_to_platform=False,
    )
    return probe_loss(job, module, x, y)
