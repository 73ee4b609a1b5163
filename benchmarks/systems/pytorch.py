"""A hand-written PyTorch loop: one model, reused by one client after another."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.job import BATCH_SIZE, Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(job: Job) -> nn.Sequential:
    """The job's model with its initial weights, for NCHW input."""
    modules: list[nn.Module] = []
    channels = 0
    for (kernel, bias), pooled in zip(job.layers, job.pooled, strict=True):
        weight = torch.tensor(kernel)
        if kernel.ndim == 4:
            layer = nn.Conv2d(*kernel.shape[2:], kernel.shape[0], padding=job.padding)
            weight, channels = weight.permute(3, 2, 0, 1), kernel.shape[3]
        else:
            layer = nn.Linear(*kernel.shape)
            if channels:  # PyTorch flattens channels first
                weight = weight.reshape(-1, channels, len(bias)).transpose(0, 1)
                modules.append(nn.Flatten())
            weight, channels = weight.reshape(kernel.shape).T, 0
        layer.load_state_dict({"weight": weight, "bias": torch.tensor(bias)})
        modules += [layer, *([nn.MaxPool2d(2)] if pooled else []), nn.ReLU()]
    # Channels-last weights are the faster layout for these convolutions.
    return nn.Sequential(*modules[:-1]).to(DEVICE, memory_format=torch.channels_last)


def tensors(job: Job) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.from_numpy(job.x)
    x = x.permute(0, 3, 1, 2) if job.layers[0][0].ndim == 4 else x.flatten(1)
    return x.contiguous().to(DEVICE), torch.from_numpy(job.y).to(DEVICE)


def probe_loss(job: Job, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    with torch.no_grad():
        return nn.functional.cross_entropy(model(x[job.probe]), y[job.probe]).item()


def train(job: Job, after_round: Callable[[], None]) -> float:
    model, (x, y) = build(job), tensors(job)
    params = list(model.parameters())
    optimizer = torch.optim.SGD(params, lr=job.lr)
    server = [param.detach().clone() for param in params]
    for cohort in job.cohorts:
        total, examples = [torch.zeros_like(param) for param in params], 0
        for client in cohort:
            with torch.no_grad():
                torch._foreach_copy_(params, server)
            own_x, own_y = x[job.rows(client)], y[job.rows(client)]
            for rows in torch.randperm(len(own_y), device=DEVICE).split(BATCH_SIZE):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(own_x[rows]), own_y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(total, params, alpha=len(own_y))
            examples += len(own_y)
        server = [summed.div_(examples) for summed in total]
        server[-1].sum().item()  # waits for a GPU
        after_round()
    with torch.no_grad():
        torch._foreach_copy_(params, server)
    return probe_loss(job, model, x, y)
