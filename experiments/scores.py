"""Takes numbers out of runs and sweeps."""

from typing import Any

import numpy as np

import fedjax_sim as fs


def curve(run: fs.LoadedRun, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The rounds in which a run logged a column, and its values in those."""
    table = run.rounds(["round", column]).drop_null()
    return table["round"].to_numpy(), table[column].to_numpy()


def first_round(run: fs.LoadedRun, column: str, target: float) -> int | None:
    """The first round in which a column met the target."""
    if column not in run.rounds().column_names:
        return None
    rounds, values = curve(run, column)
    return next(iter(rounds[values >= target].tolist()), None)


def runs_of(row: Any) -> list[fs.LoadedRun]:
    """The runs of a sweep's row, one for each seed that finished."""
    return [fs.load_run(trial.folder) for trial in row.trials if trial.status == "finished"]


def mean_curve(row: Any, column: str) -> tuple[np.ndarray, np.ndarray]:
    """`curve`, averaged over the seeds of a sweep's row. It is empty if none finished."""
    curves = [curve(run, column) for run in runs_of(row)]
    if not curves:
        return np.empty(0), np.empty(0)
    return curves[0][0], np.mean([values for _, values in curves], axis=0)


def by_client(run: fs.LoadedRun, column: str, phase: str = "test") -> np.ndarray:
    """Each client's value in a run's last evaluation."""
    return run.clients([column], phase=phase, rounds=[run.summary["rounds"]])[column].to_numpy()


def percent(row: Any, score: str = "test_accuracy") -> tuple[float, float]:
    """The mean of a score over the seeds of a sweep's row, and its standard deviation."""
    mean, deviation = row.score(score)
    return 100 * mean, 100 * deviation


def final(sweep: Any, arm: str, **condition: Any) -> Any:
    """An arm's result in a sweep."""
    for row in sweep.final:
        if row.arm == arm and row.condition == condition:
            return row
    raise fs.UsageError(f"Every setting of {arm} diverged in {sweep.folder}. Lower its rates.")


def commonest_label_accuracy(data: fs.FederatedData) -> float:
    """The test accuracy, in percent, if each client guesses its commonest training label."""
    train, test = data.splits["train"], data.splits["test"]
    hits = sum(
        np.sum(test.client(i)["y"] == np.bincount(train.client(i)["y"]).argmax())
        for i in range(data.num_clients)
    )
    return float(100 * hits / len(test))
