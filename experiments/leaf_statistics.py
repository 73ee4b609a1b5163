"""LEAF's Table 1: the clients and examples of each data set. Sets that --data lacks are skipped."""

import numpy as np
from matplotlib.figure import Figure

import fedjax_sim as fs
from experiments.lab import Lab, Result, main

# Clients and examples.
PUBLISHED = {
    "synthetic": (1_000, 107_553),
    "femnist": (3_550, 805_263),
    "shakespeare": (1_129, 4_226_158),
    "sent140": (660_120, 1_600_498),
    "celeba": (9_343, 200_288),
    "reddit": (1_660_820, 56_587_343),
}


def client_sizes(lab: Lab, name: str) -> np.ndarray:
    source = {"dataset": name} if name == "synthetic" else lab.source(name)
    data = fs.load_data(**source, split="1")
    if name != "reddit":
        return data.sizes
    # LEAF counts comments, and an example here is ten tokens of one.
    train = data.splits["train"]
    assert data.vocabulary is not None
    opens = np.equal(train.fields["x"][:][:, 0], data.vocabulary.index("<bos>"))
    return np.add.reduceat(opens.astype(int), train.offsets[:-1])


def run(lab: Lab) -> Result:
    found = {n: client_sizes(lab, n) for n in PUBLISHED if n == "synthetic" or lab.has(n)}
    rows = [
        (name, len(sizes), int(sizes.sum()), sizes.mean(), sizes.std(), *PUBLISHED[name])
        for name, sizes in found.items()
    ]
    figure = Figure(figsize=(2.7 * len(found), 2.8), layout="constrained")
    for place, (name, sizes) in enumerate(found.items(), 1):
        axes = figure.add_subplot(1, len(found), place)
        edges = np.unique(np.geomspace(1, sizes.max() + 1, 30).round())
        axes.hist(sizes, edges.tolist())
        axes.set(title=name, xscale="log", xlabel="Examples of a client", ylabel="Clients")
    columns = "Data set", "Clients", "Examples", "Mean", "Deviation"
    return Result((*columns, "Published clients", "Published examples"), rows, figure)


if __name__ == "__main__":
    main(run)
