"""Statistics of a population: LEAF's table of client sizes, and each client's label counts."""

from dataclasses import dataclass

import numpy as np

from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.parts import FINETUNE, PUBLIC

# The last edge and the width of the bins that LEAF's stats.sh prints.
_LEAF_BINS = {
    "femnist": (500, 20),
    "shakespeare": (20_000, 2_000),
    "celeba": (38, 2),
    "sent140": (15, 1),
}
_MAX_LABEL_CELLS = 100_000_000


@dataclass(frozen=True, eq=False)
class Statistics:
    """A population's statistics, over all its splits together.

    Attributes:
        sizes: Each client's number of examples, [clients].
        mean, std, skewness: Those of `sizes`, as of a whole population, which is how LEAF has them.
        label_counts: Each client's examples of each class, [clients, classes]. None where an
            example has no single class, or where the table would pass 100 million cells.
    """

    num_clients: int
    num_examples: int
    sizes: np.ndarray
    mean: float
    std: float
    skewness: float
    label_counts: np.ndarray | None

    def histogram(self, dataset: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The left edges of LEAF's bins for this data set, and the number of clients in each.

        The last bin takes all the larger clients, which LEAF leaves out.
        """
        last, width = _LEAF_BINS.get(dataset, (200, 20))
        edges = np.arange(0, last + 1, width)
        return edges, np.bincount(np.minimum(self.sizes, last) // width, minlength=len(edges))


def describe(data: FederatedData) -> Statistics:
    """Counts the examples of each client. Load with `split="1"` to count before any is dropped."""
    sizes = data.sizes
    mean, std = float(sizes.mean()), float(sizes.std())
    skewness = float(np.mean(((sizes - mean) / std) ** 3)) if std else 0.0
    return Statistics(
        data.num_clients, data.num_examples, sizes, mean, std, skewness, _label_counts(data)
    )


def _label_counts(data: FederatedData) -> np.ndarray | None:
    if data.num_classes is None or len(data.splits["train"].fields["y"].shape) > 1:
        return None
    cells = data.num_clients * data.num_classes
    if cells > _MAX_LABEL_CELLS:
        return None
    counts = np.zeros((data.num_clients, data.num_classes), np.int64)
    for name, split in data.splits.items():
        firsts = np.repeat(np.arange(0, cells, data.num_classes), split.sizes)
        in_split = np.bincount(firsts + split.fields["y"][:], minlength=cells).reshape(counts.shape)
        if name == FINETUNE:  # it repeats the training examples of a client that has any
            in_split[data.splits["train"].sizes > 0] = 0
        counts += in_split * (name != PUBLIC)
    return counts
