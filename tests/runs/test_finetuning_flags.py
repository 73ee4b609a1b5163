"""Fine-tuning in evaluation, from the settings to the run folder."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.data.finetuning import set_aside
from fedjax_sim.runs.settings.config import RunConfig
from tests import support
from tests.support import examples, gradient, matrix, softmax_loss_and_gradient


@pytest.mark.slow
def test_unseen_clients_are_scored_before_and_after_fine_tuning_as_in_numpy(tmp_path, capsys):
    settings = {"num_clients": 8, "num_features": 5, "split": "0.5,0.5", "split_by": "client"}
    flags = settings | {"rounds": 2, "client_lr": 0.01, "lr_decay": 0.5, "out": tmp_path}
    flags |= {"finetune_steps": 3, "finetune_lr": 0.05, "finetune_batch_size": 0}
    flags |= {"finetune_fraction": 0.3, "data_seed": 4}
    assert execute(["train", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    printed = capsys.readouterr()
    assert "4 held-out clients set" in printed.err
    assert "finetuned_test_accuracy" in printed.out

    data = set_aside(fs.load_data(**settings, data_seed=4), 0.3, seed=4)
    unseen, w = np.flatnonzero(data.splits["test"].sizes), matrix(np.load(tmp_path / "params.npz"))
    expected = {"test": [], "finetuned_test": []}
    for client in unseen:
        tuned = w
        for _ in range(3):
            tuned = tuned - 0.05 * gradient(tuned, *examples(data, client, "finetune"))
        for phase, model in zip(expected, (w, tuned), strict=True):
            loss, _ = softmax_loss_and_gradient(model, *examples(data, client, "test"))
            expected[phase].append(loss)

    summary = json.loads((tmp_path / "summary.json").read_text())
    table = pq.read_table(tmp_path / "clients").to_pylist()
    for phase, losses in expected.items():
        rows = [row for row in table if row["phase"] == phase]
        assert [row["client"] for row in rows] == data.client_ids[unseen].tolist()
        assert [row["loss"] for row in rows] == pytest.approx(losses, rel=1e-4)
        mean = np.average(losses, weights=data.splits["test"].sizes[unseen])
        assert summary[f"{phase}_loss"] == pytest.approx(mean, rel=1e-4)
    trained = {row["client"] for row in table if row["phase"] == "training"}
    assert trained.isdisjoint(data.client_ids[unseen])
    assert summary["num_examples"] == fs.load_data(**settings, data_seed=4).num_examples


def test_fine_tuning_takes_the_runs_settings_unless_told_otherwise():
    run = {"client_lr": 0.3, "batch_size": 7, "local_epochs": 2, "client_momentum": 0.5}
    config = RunConfig.from_settings(run | {"lr_decay": 0.9, "finetune_steps": 4})
    wanted = fs.Training(client_lr=0.3, batch_size=7, local_steps=4, client_momentum=0.5)
    assert config.options.finetuning(config.training) == wanted
    assert RunConfig.from_settings(run | {"finetune_steps": 0}).options.finetuning(wanted) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune_lr": 0.1}, "finetune_lr has no effect without finetune_steps"),
        ({"finetune_steps": -1}, "finetune_steps must be a whole number"),
        ({"finetune_steps": 1, "finetune_lr": 0}, "finetune_lr must be a finite number above 0"),
        ({"finetune_steps": 1, "finetune_fraction": 0.5}, "this data has no such clients"),
        ({"finetune_steps": 1, "data": None, "num_clients": 3, "split": "1"}, "a val or test"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_nothing_written(settings, message, tmp_path):
    with pytest.raises(fs.UsageError, match=message):
        fs.train(**{"data": support.federation(), "out": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()
