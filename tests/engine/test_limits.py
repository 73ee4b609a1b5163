"""Counts past a stated limit are refused at once, and below it memory stays bounded."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.data.federated import Split
from fedjax_sim.engine import batches
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from tests import support
from tests.engine.test_layout import arranged, program_of


@pytest.mark.parametrize(
    "flag",
    [
        "local_epochs=1000000000",
        "local_steps=1000000000",
        "finetune_steps=1000000000",
        "num_classes=1000000",
        "num_classes=400000",
    ],
)
def test_a_huge_count_is_refused_and_nothing_is_written(flag, tmp_path, capsys):
    assert execute(["train", f"--{flag}", f"--out={tmp_path / 'run'}"]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_more_examples_in_a_round_than_a_device_can_count_are_refused():
    with pytest.raises(fs.UsageError, match="3,000,000,000 examples in one round"):
        _ = program_of([30_000], fs.Training(local_epochs=100_000)).routes[0].everyone


def test_the_table_of_shuffles_does_not_grow_with_the_epochs():
    first, second = (
        arranged([300, 40], fs.Training(local_epochs=epochs), 1, 1).order
        for epochs in (1000, 100_000)
    )
    np.testing.assert_array_equal(first, second)


def test_later_epochs_take_the_shuffles_in_turn(monkeypatch):
    monkeypatch.setattr(batches, "_SHUFFLES", 2)
    monkeypatch.setattr(batches, "_SHUFFLED_EXAMPLES", 0)
    training = fs.Training(client_lr=0.1, batch_size=4, local_epochs=5)
    sim = support.simulate(fs.fedavg(), training=training, clients_per_round=1)
    round = next(r for r in range(99) if sim.plan(r).steps[0] > 10)
    (client,), first = sim.plan(round).clients, replace(sim.init(), round=round)
    w, fresh = support.matrix(sim.model(first).params), support.batches(sim, round, client)
    for step in range(len(fresh)):
        w = w - 0.1 * support.softmax_loss_and_gradient(w, *fresh[step % (len(fresh) // 5 * 2)])[1]
    support.assert_close(support.matrix(sim.model(sim.step(first)[0]).params), w)


def test_evaluation_takes_fewer_rows_at_a_time_where_each_is_large(monkeypatch):
    data = replace(support.federation(), num_classes=20_000)

    def scored(gigabytes):
        monkeypatch.setenv("FEDJAX_SIM_MEMORY_GB", str(gigabytes))
        sim = support.simulate(fs.fedavg(), data)
        loss = sim.evaluate(sim.init())["test_loss"]
        return sim.engine.global_scorer.slicing.most, loss

    (many, expected), (few, loss) = scored(100), scored(0.004)
    assert few * 20_000 * 4 < 0.004e9 < many * 20_000 * 4
    assert loss == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", [fs.fedavg, fs.ditto])
def test_evaluation_holds_only_so_many_logits_at_once(algorithm, monkeypatch):
    tokens, held = 100, []
    monkeypatch.setattr(CpuBackend, "slice_outputs", 4 * 4 * tokens)
    monkeypatch.setattr("fedjax_sim.engine.evaluation.by_client._CLIENT_OUTPUTS", 4 * 4 * tokens)
    ids = np.arange(24).reshape(6, 4)
    split = Split({"x": ids, "y": ids + 1}, np.array([0, 6]))
    data = fs.FederatedData(
        client_ids=np.array(["a"]), splits={"train": split, "test": split}, num_classes=tokens
    )

    def rows(logits, examples):
        held.append(len(logits))
        return examples.x[:, 0]

    model = fs.Function(lambda key: np.zeros(1), lambda w, x: w * jnp.ones((*x.shape, tokens)))
    task = fs.make_task(model, data, metrics={"first": fs.Metric.of_means(rows)})
    sim = support.simulate(algorithm(), data, task)
    assert sim.evaluate(sim.init())["test_first"] == 10
    assert max(held) == 4
