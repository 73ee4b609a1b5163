"""pFedMe's softmax regression on MNIST, in which each of 20 clients has two digits.

As published, a run's result is its best test accuracy in any round.
"""

import numpy as np

import fedjax_sim as fs
from experiments import mnist, scores
from experiments.lab import Lab, Result, main, panels

CLIENTS = 20
# By whose model is scored, the published best accuracy and that in round 100.
FORMS = {"code": ("The local model y", 94.59, 93.28), "paper": ("theta", None, None)}


def two_digits_each(lab: Lab) -> fs.FederatedData:
    """Client u has unequal shares of the digits u and u + 1. Each pixel is standardized."""
    x, y = mnist.all_images(lab)
    x = x.reshape(len(x), -1).astype(np.float32)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 0.001)
    rng, owners = np.random.default_rng(0), np.empty(len(y), int)
    for digit in range(10):
        holders = [u for u in range(CLIENTS) if digit in (u % 10, (u + 1) % 10)]
        owners[y == digit] = rng.choice(holders, np.sum(y == digit), p=rng.dirichlet([5] * 4))
    return fs.rearrange(fs.FederatedData.from_arrays(x, y, owners), split="0.75,0.25")


def run(lab: Lab) -> Result:
    data, rounds = two_digits_each(lab), lab.pick(smoke=4, cpu=800, paper=800)
    task, rows = fs.make_task("logreg", data), []
    figure, (axes,) = panels(1)
    for form, (name, *published) in FORMS.items():
        runs = [
            lab.train(
                f"{form}-seed{seed}",
                data=data,
                model=task,
                algorithm=fs.pfedme(lambda_=15, lr_p=0.1, J=5, form=form),
                client_lr=0.005,
                batch_size=20,
                local_steps=20,
                clients_per_round=5,
                rounds=rounds,
                eval_every=lab.pick(smoke=1, cpu=5, paper=1),
                seed=seed,
            )
            for seed in range(lab.pick(smoke=1, cpu=3, paper=10))
        ]
        at, _ = scores.curve(runs[0], "test_accuracy")
        curves = 100 * np.array([scores.curve(one, "test_accuracy")[1] for one in runs])
        best, early = curves.max(axis=1), np.interp(100, at, curves.mean(axis=0))
        deviation = best.std(ddof=1) if len(best) > 1 else None
        rows.append((name, best.mean(), deviation, published[0], early, published[1]))
        axes.plot(at, curves.mean(axis=0), label=name, marker="")
    axes.set(xlabel="Round", ylabel="Test accuracy (%)")
    axes.legend()
    columns = "Scored model", "Best %", "Deviation", "Published", "Round 100 %", "Published then"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
