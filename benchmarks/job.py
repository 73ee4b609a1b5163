"""All that a system needs to run a workload, in one file that needs only NumPy to read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

_PROBE = 500
_PARAM = "param:"


@dataclass(frozen=True)
class Job:
    """FedAvg with one local epoch of plain SGD; or, with `scores`, evaluation of every client."""

    workload: str
    architecture: str  # "lstm", "resnet", "gpt2" with adapters, or "stack": layers and ReLUs
    x: np.ndarray  # [examples, ...]: float32, with images as NHWC, or token ids
    y: np.ndarray  # [examples], or [examples, length] for the next tokens
    offsets: np.ndarray  # [clients + 1]
    cohorts: np.ndarray  # [rounds, cohort]
    lr: float
    batch_size: int
    scores: bool
    padding: int  # on each side of a stack's convolutions
    pooled: np.ndarray  # the names of a stack's layers that a 2 x 2 max pool follows
    params: dict[str, np.ndarray]  # initial, by fedjax_sim's names; kernels are HWIO or [in, out]

    def rows(self, client: int) -> slice:
        return slice(self.offsets[client], self.offsets[client + 1])

    @property
    def layers(self) -> list[str]:
        """A stack's layers, whose names sort in their order."""
        return sorted({name.split("/")[0] for name in self.params})

    @property
    def probe(self) -> np.ndarray:
        """The rows on which every system reports its final loss."""
        return np.linspace(0, len(self.y) - 1, _PROBE // self.y[0].size).astype(int)

    @property
    def steps(self) -> np.ndarray:
        """The real local steps in each round. In evaluation, `batch_size` examples count as one."""
        if self.scores:
            return np.full(len(self.cohorts), len(self.y) / self.batch_size)
        return np.ceil(np.diff(self.offsets)[self.cohorts] / self.batch_size).sum(axis=1)

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "params"}
        np.savez(path, **arrays, **{_PARAM + name: one for name, one in self.params.items()})

    @classmethod
    def load(cls, path: Path) -> "Job":
        arrays = dict(np.load(path))
        names = [name for name in arrays if name.startswith(_PARAM)]
        params = {name.removeprefix(_PARAM): arrays.pop(name) for name in names}
        return cls(params=params, **{k: v if v.ndim else v.item() for k, v in arrays.items()})
