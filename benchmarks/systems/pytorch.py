"""A hand-written PyTorch loop: one model, reused by one client after another."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchmarks.job import Job
from benchmarks.systems.torch_models import DEVICE, build

_SCORED_AT_ONCE = {"cpu": 256, "cuda": 4096}


def tensors(job: Job) -> tuple[torch.Tensor, torch.Tensor]:
    x, convolves = torch.from_numpy(job.x), any(one.ndim == 4 for one in job.params.values())
    x = x.permute(0, 3, 1, 2) if convolves else x.flatten(1)
    return x.contiguous().to(DEVICE), torch.from_numpy(job.y).to(DEVICE)


def _loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())


def probe_loss(job: Job, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    with torch.no_grad():
        return _loss(model(x[job.probe]), y[job.probe]).item()


@torch.inference_mode()
def _losses_and_hits(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> np.ndarray:
    logits = torch.cat([model(rows) for rows in x.split(_SCORED_AT_ONCE[DEVICE])])
    losses = nn.functional.cross_entropy(logits, y, reduction="none")
    return torch.stack([losses, logits.argmax(1) == y], 1).cpu().numpy()


def train(job: Job, after_round: Callable[[], None], epochs: str = "1", scored: str = "0") -> float:
    """`scored` examples are evaluated every 10 rounds."""
    model, (x, y) = build(job), tensors(job)
    torch.manual_seed(0)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(params, lr=job.lr)
    server = [param.detach().clone() for param in params]
    for round, cohort in enumerate(job.cohorts):
        total, examples = [torch.zeros_like(param) for param in params], 0
        for client in cohort:
            with torch.no_grad():
                torch._foreach_copy_(params, server)
            own_x, own_y = x[job.rows(client)], y[job.rows(client)]
            orders = [torch.randperm(len(own_y), device=DEVICE) for _ in range(int(epochs))]
            for rows in (batch for order in orders for batch in order.split(job.batch_size)):
                optimizer.zero_grad()
                _loss(model(own_x[rows]), own_y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(total, params, alpha=len(own_y))
            examples += len(own_y)
        server = [summed.div_(examples) for summed in total]
        if int(scored) and round % 10 == 0:
            with torch.no_grad():
                torch._foreach_copy_(params, server)
            _losses_and_hits(model, x[: int(scored)], y[: int(scored)])
        server[-1].sum().item()  # waits for a GPU
        after_round()
    with torch.no_grad():
        torch._foreach_copy_(params, server)
    return probe_loss(job, model, x, y)


def score(job: Job, after_round: Callable[[], None]) -> float:
    """Loss and accuracy by client, from large batches that take no notice of clients."""
    model, (x, y) = build(job), tensors(job)
    for _ in job.cohorts:
        by_client = np.add.reduceat(_losses_and_hits(model, x, y), job.offsets[:-1])
        after_round()
    return float(by_client[:, 0].sum() / len(y))
