"""Real sweeps and runs record what their tables must say: ties, seeds, partitions and models."""

import csv

import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from tests import support

SMALL = {"clients_per_round": 3, "batch_size": 8, "rounds": 2, "report": False}


def pooled():
    x = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    return fs.FederatedData.from_arrays(x, x[:, :3].argmax(axis=1))


def forgetful(*, strength=0.1):
    return fs.compose(fs.Part(name="forgetful", hparams={"strength": strength}))


@pytest.mark.slow
def test_a_number_that_no_hook_reads_gives_a_tie_with_that_reason(tmp_path):
    grid = {"strength": [0.1, 1, 10], "client_lr": [0.01, 0.1]}
    settings = SMALL | {"data": support.federation(), "algorithm": forgetful}
    fs.sweep(grid=grid, rank_by="loss", out=tmp_path, **settings)
    rows = fs.read_sweep(tmp_path).rows
    assert [row.rank for row in rows] == [1, 1, 1, 4, 4, 4]
    assert {row.tie for row in rows} == {"no hook of the algorithm reads strength"}
    assert rows[0].at_edge == ("client_lr",)


@pytest.mark.slow
def test_seeds_vary_the_partition_on_request_and_the_table_says_what_they_vary(tmp_path, capsys):
    flags = "sweep --num_clients=6 --split=0.6,0.2,0.2 --rounds=1 --grid=client_lr=0.01,0.1"
    flags = [*flags.split(), "--model=mlp", "--noreport", f"--out={tmp_path}", "--vary_partition"]
    assert execute([*flags, "--seeds=0,1"]) == 0
    assert execute([*flags, "--seeds=0,1,2"]) == 0
    (final,) = fs.read_sweep(tmp_path).final
    assert [trial.config["settings"]["data_seed"] for trial in final.trials] == [0, 1, 2]
    assert len({trial.config["data_fingerprint"] for trial in final.trials}) == 3
    covers = "cohorts and batches, the initial model, the partition and split"
    assert f"The deviation covers {covers}." in capsys.readouterr().out
    assert final.at_edge == ("client_lr",)
    assert covers in fs.Report(tmp_path).write(tmp_path / "table.tex").read_text()
    assert execute([*flags[:-1], "--seeds=0,1,2"]) == 2
    assert "vary_partition" in capsys.readouterr().err


@pytest.mark.slow
def test_seeds_of_an_nnx_instance_are_said_to_share_their_initial_model(tmp_path):
    model, data = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), fs.rearrange(pooled(), num_clients=5)
    fs.sweep(seeds=[0, 1], data=data, model=model, out=tmp_path, **SMALL)
    with (tmp_path / "results.csv").open() as file:
        assert [line["spread_covers"] for line in csv.DictReader(file)] == [
            "cohorts and batches, with one initial model and one partition and split"
        ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"data_seed": 1}, "Give no data_seed"), ({"data": support.federation()}, "has its clients")],
)
def test_varying_the_partition_is_refused_where_it_could_not_vary(tmp_path, settings, cause):
    with pytest.raises(fs.UsageError, match=cause):
        fs.sweep(seeds=[0, 1], vary_partition=True, out=tmp_path, **settings)


@pytest.mark.slow
def test_simulations_are_reported_with_their_partition_models_metric_and_test_set(tmp_path):
    source = pooled()
    x, y = (source.splits["train"].fields[name] for name in "xy")
    data = fs.rearrange(source, partition="dirichlet:1", num_clients=5).with_test_set("far", -x, y)
    errors = fs.Metric.of_means(lambda z, ex: z.argmax(-1) != ex.y, higher_is_better=False)
    task, summaries = fs.make_task("mlp", data, metrics={"misses": errors}), {}
    for name, algorithm in (("fedavg", fs.fedavg()), ("fedper", fs.fedper())):
        simulation = fs.Simulation(task, data, algorithm)
        summaries[name] = fs.train(simulation, rounds=2, out=tmp_path / name, report=False)
    report = fs.Report(*(tmp_path / name for name in summaries), metrics="misses,far_test_misses")
    table = report.write(tmp_path / "table.tex").read_text()
    assert r"Test misses $\downarrow$ & Misses on far $\downarrow$" in table
    for line, (name, summary) in zip(table.splitlines()[-4:-2], summaries.items(), strict=True):
        assert line.startswith({"fedavg": "fedavg (global)", "fedper": "fedper (personal)"}[name])
        assert f"{1 - summary['test_accuracy']:.3f}" in line
    assert f"{1 - summaries['fedavg']['far_test_accuracy']:.3f}" in table
    assert "dirichlet:1" in report.write(tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_plain_grid_is_ranked_by_a_named_test_set(tmp_path):
    """That set has the opposite inputs, so that the setting which learns more does worse on it."""
    x, y = (pooled().splits["train"].fields[name] for name in "xy")
    data = fs.rearrange(pooled(), num_clients=5).with_test_set("far", -x, y)
    settings = SMALL | {"data": data, "grid": {"client_lr": [0.5, 1e-6]}, "model": "mlp"}
    found = fs.sweep(rank_by="far_test_accuracy", out=tmp_path, **settings)
    assert [row.settings["client_lr"] for row in found.rows] == [1e-6, 0.5]
    assert found.rows[0].score("test_accuracy").mean < found.rows[1].score("test_accuracy").mean
