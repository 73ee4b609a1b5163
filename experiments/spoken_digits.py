"""FedAvg on spoken digits with a client for each speaker: on new takes, and on a new speaker."""

import itertools
from collections.abc import Iterator

import numpy as np

import fedjax_sim as fs
from experiments.lab import Lab, Result, main, panels


def run(lab: Lab) -> Result:
    source = lab.source("spoken_digits")
    shared = {"rounds": lab.pick(smoke=8, cpu=None, paper=None), "eval_every": 0}
    rows = []
    for seed in range(lab.pick(smoke=1, cpu=3, paper=5)):
        one = lab.train(f"takes-{seed}", **source | shared, seed=seed)
        rows.append(("takes 0 to 4", f"seed {seed}", 100 * one.summary["test_accuracy"]))
    for speaker, data in sorted(_each_held_out(fs.load_data(**source, split="1"))):
        one = lab.train(f"without-{speaker}", dataset="spoken_digits", data=data, **shared)
        rows.append(("a held-out speaker", speaker, 100 * one.summary["test_accuracy"]))

    figure, (axes,) = panels(1)
    for test, group in itertools.groupby(rows, key=lambda row: row[0]):
        _, names, accuracies = zip(*group, strict=True)
        axes.bar(names, accuracies, label=test)
    axes.set(ylabel="Test accuracy (%)", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=2)
    return Result(("Test", "Run", "Accuracy %"), rows, figure)


def _each_held_out(whole: fs.FederatedData) -> Iterator[tuple[str, fs.FederatedData]]:
    """Each speaker with the split that tests on that one. A split by client draws its clients."""
    share, remaining = 1 / whole.num_clients, set(whole.client_ids.tolist())
    for seed in itertools.count():
        data = fs.rearrange(whole, split=(1 - share, share), split_by="client", data_seed=seed)
        speaker = str(data.client_ids[np.argmax(data.splits["test"].sizes)])
        if speaker in remaining:
            remaining.remove(speaker)
            yield speaker, data
        if not remaining:
            return


if __name__ == "__main__":
    main(run)
