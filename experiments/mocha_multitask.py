"""MOCHA against a linear SVM for each client, and against one on the pooled data.

Smith et al., "Federated Multi-Task Learning", NeurIPS 2017. The data is a MATLAB file in the
authors' layout, with cell arrays X and Y: --data=multitask=FILE. Each method chooses its penalty
on validation data, anew for each split.
"""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from scipy.sparse import issparse

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

_UNREADABLE = (OSError, ValueError, IndexError, NotImplementedError, MatReadError, zlib.error)


def read_tasks(lab: Lab) -> fs.FederatedData:
    path = lab.path("multitask")
    if path is None:
        raise fs.UsageError("Give --data=multitask=FILE, such as data/small.mat of gingsmith/fmtl.")
    files = sorted(path.glob("*.mat")) if path.is_dir() else [path]
    if len(files) != 1:
        raise fs.UsageError(f"{path} has {len(files)} .mat files. Give --data=multitask=FILE.")
    try:
        cells = loadmat(file := files[0])
    except _UNREADABLE as error:
        raise fs.UsageError(f"Cannot read {file}: {error}. Save it with MATLAB's -v7.") from None
    xs, ys = (cells.get(name, np.empty(0)) for name in "XY")
    if not (xs.dtype == ys.dtype == object and xs.size == ys.size > 0):
        raise fs.UsageError(f"{file} needs cell arrays X and Y, each with a cell for every task.")
    xs, ys = ([a.toarray() if issparse(a) else a for a in one.ravel()] for one in (xs, ys))
    numeric = all(y.dtype.kind in "biuf" for y in ys)
    if not (numeric and any(all(np.isin(y, (no, 1)).all() for y in ys) for no in (-1, 0))):
        raise fs.UsageError(f"The labels Y in {file} must be -1 and 1, or 0 and 1.")
    clients = {i: {"x": xs[i], "y": y.ravel() > 0} for i, y in enumerate(ys)}
    return fs.FederatedData.from_clients(clients)


def pooled(data: fs.FederatedData) -> fs.FederatedData:
    """The same splits, on one client."""
    splits = {name: replace(s, offsets=s.offsets[[0, -1]]) for name, s in data.splits.items()}
    return replace(data, client_ids=np.array(["all"]), splits=splits)


def error(data: fs.FederatedData, predictions: np.ndarray) -> float:
    """The paper's measure: the mean over clients of their test error, in percent."""
    test = data.splits["test"]
    wrong = np.add.reduceat((predictions != test.fields["y"]).astype(int), test.offsets[:-1])
    return float(100 * np.mean(wrong / test.sizes))


def errors(lab: Lab, tasks: fs.FederatedData, seed: int) -> dict[str, float]:
    data = fs.rearrange(tasks, split="0.6,0.15,0.25", data_seed=seed)
    penalties = [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 10.0]
    shared: dict[str, Any] = {
        "task": "binary",
        "model": "logreg",
        "grid": {"lambda": lab.pick(smoke=[0.01, 0.1], cpu=penalties, paper=penalties)},
        "seeds": [0],
        "rank_by": "accuracy_client_mean",
        "rounds": lab.pick(smoke=20, cpu=500, paper=1000),
        "eval_every": 0,
    }
    # Without blocks the clients' covariance is never learned, which leaves independent SVMs.
    blocks = {"Local": None, "MOCHA": lab.pick(smoke=5, cpu=100, paper=100)}
    arms = {arm: {"algorithm": "mocha", "block": block} for arm, block in blocks.items()}
    apart = lab.sweep(f"split-{seed}", **shared, data=data, arms=arms)
    joint = lab.sweep(f"pooled-{seed}", **shared, data=pooled(data), arms={"Global": arms["Local"]})

    (svm,) = scores.runs_of(scores.final(joint, "Global"))
    x = data.splits["test"].fields["x"]
    commonest = np.bincount(data.splits["train"].fields["y"][:]).argmax()
    found = {
        "Commonest label": error(data, np.full(len(x), commonest)),
        "Global": error(data, svm.probabilities(x).argmax(axis=1)),
    }
    for arm in arms:
        found[arm] = 100 - scores.percent(scores.final(apart, arm), "test_accuracy_client_mean")[0]
    return found


def run(lab: Lab) -> Result:
    tasks = read_tasks(lab)
    splits = [errors(lab, tasks, seed) for seed in range(lab.pick(smoke=1, cpu=3, paper=10))]
    rows = []
    figure, (axes,) = panels(1)
    for method in splits[0]:
        each = [found[method] for found in splits]
        rows.append((method, np.mean(each), min(each), max(each), len(each)))
    for found in splits:
        axes.plot(list(found), list(found.values()), "o-", color="#0072B2", linewidth=0.7)
    axes.set(ylabel="Mean test error of the clients (%)")
    axes.set_title("A line for each split", fontsize="medium")
    return Result(("Method", "Error %", "Lowest", "Highest", "Splits"), rows, figure)


if __name__ == "__main__":
    main(run)
