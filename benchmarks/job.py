"""All that a system needs to run a workload, in one file that needs only NumPy to read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

BATCH_SIZE = 10
_PROBE = 1000


@dataclass(frozen=True)
class Job:
    """FedAvg with one local epoch of plain SGD. ReLU follows every layer but the last."""

    workload: str
    x: np.ndarray  # float32 [examples, ...], images as NHWC
    y: np.ndarray  # [examples]
    offsets: np.ndarray  # [clients + 1]
    cohorts: np.ndarray  # [rounds, cohort]
    lr: float
    padding: int  # on each side of a convolution
    pooled: np.ndarray  # bool [layers]: whether a 2 x 2 max pool follows
    layers: list[tuple[np.ndarray, np.ndarray]]  # initial (kernel, bias); HWIO or [in, out]

    def rows(self, client: int) -> slice:
        return slice(self.offsets[client], self.offsets[client + 1])

    @property
    def probe(self) -> np.ndarray:
        """The rows on which every system reports its final loss."""
        return np.linspace(0, len(self.y) - 1, _PROBE).astype(int)

    @property
    def steps(self) -> np.ndarray:
        """The real local steps in each round."""
        return np.ceil(np.diff(self.offsets)[self.cohorts] / BATCH_SIZE).sum(axis=1)

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "layers"}
        np.savez(path, *(array for layer in self.layers for array in layer), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Job":
        arrays = dict(np.load(path))
        layers = [
            (arrays.pop(f"arr_{2 * i}"), arrays.pop(f"arr_{2 * i + 1}"))
            for i in range(len(arrays["pooled"]))
        ]
        return cls(layers=layers, **{k: v if v.ndim else v.item() for k, v in arrays.items()})
