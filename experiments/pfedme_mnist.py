"""pFedMe's softmax regression on MNIST, in which each of 20 clients has two digits.

As published, a run's result is its best test accuracy in any round.
"""

from typing import Any

import numpy as np

import fedjax_sim as fs
from experiments import mnist, scores
from experiments.lab import Lab, Result, main, panels

CLIENTS = 20
PUBLISHED_BEST, PUBLISHED_AT_100 = 94.59, 93.28


def deal(y: np.ndarray) -> np.ndarray:
    """Each image's client, or -1, by the rule and the seed of the authors' generator.

    The counts of its first and second digits are shares of the numbers of zeros and of ones. Each
    share is up to half of what the earlier clients have left, so the last clients are tiny.
    """
    rng, counts, owners = np.random.RandomState(1), np.zeros((2, CLIENTS), int), np.full(len(y), -1)
    for which, own in enumerate(counts):
        for client in range(CLIENTS):
            left = np.sum(y == which) - own.sum()
            least, is_last = left // (CLIENTS + 1), client == CLIENTS - 1
            own[client] = left if is_last else rng.randint(least, max(left // 2, least + 1))
    for client, which in np.ndindex(CLIENTS, 2):
        free = np.flatnonzero((y == (client + which) % 10) & (owners < 0))
        if counts[which, client] < len(free):
            owners[free[: counts[which, client]]] = client
    return owners


def two_digits_each(lab: Lab, draw: int) -> fs.FederatedData:
    """Client u has the digits u and u + 1. Each pixel is standardized over all images."""
    x, y = mnist.all_images(lab)
    x = x.reshape(len(x), -1).astype(np.float32)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 0.001)
    if draw:  # other images in the same numbers
        order = np.random.default_rng(draw).permutation(len(y))
        x, y = x[order], y[order]
    owners = deal(y)
    data = fs.FederatedData.from_arrays(
        *(one[owners >= 0] for one in (x, y, owners)), num_classes=10
    )
    return fs.rearrange(data, split="0.75,0.25")


def train(lab: Lab, name: str, draw: int, **settings: Any) -> fs.LoadedRun:
    return lab.train(
        name,
        data=two_digits_each(lab, draw),
        model="experiments.models:torch_linear",
        algorithm=fs.pfedme(lambda_=15, lr_p=0.1, J=5, form="code"),
        client_lr=0.005,
        batch_size=20,
        local_steps=20,
        clients_per_round=5,
        **settings,
    )


def run(lab: Lab) -> Result:
    rows: list[tuple] = []
    length = lab.pick(smoke=4, cpu=800, paper=800)
    figure, (axes,) = panels(1)
    for seed in range(lab.pick(smoke=1, cpu=3, paper=10)):
        one = train(lab, f"seed-{seed}", 0, rounds=length, eval_every=1, seed=seed)
        rounds, accuracy = scores.curve(one, "test_accuracy")
        rows.append(
            (f"Seed {seed}", *100 * np.array([accuracy.max(), accuracy[:100][-1], accuracy[-1]]))
        )
        axes.plot(rounds, 100 * accuracy, marker="", linewidth=0.5)
    rows.append(("Mean", *np.array([row[1:] for row in rows]).mean(axis=0)))
    rows.append(("Published", PUBLISHED_BEST, PUBLISHED_AT_100, None))
    for draw in range(1, lab.pick(smoke=1, cpu=5, paper=10)):
        one = train(lab, f"draw-{draw}", draw, rounds=100, eval_every=0)
        rows.append((f"Draw {draw} of the images", None, 100 * one.summary["test_accuracy"], None))
    axes.axhline(PUBLISHED_BEST, color="grey", linestyle=":", marker="")
    axes.set(xlabel="Round", ylabel="Test accuracy (%)", ylim=(88, 96))
    return Result(("Run", "Best %", "Round 100 %", "Last round %"), rows, figure)


if __name__ == "__main__":
    main(run)
