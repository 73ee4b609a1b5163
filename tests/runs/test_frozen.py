"""Runs with frozen weights: no program, message or checkpoint holds them."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from benchmarks.cross_compile import TPU, targeting
from fedjax_sim.models.transformer.families import architecture_of
from fedjax_sim.models.transformer.network import Transformer
from fedjax_sim.runs.sharpness import sharpness
from tests.support import assert_close, federation, run, run_together, simulate

DATA = federation((4, 7, 3, 4))
X = DATA.splits["test"].fields["x"]


def model(width=8, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"first": (6, width), "second": (width, 5), "head": (5, 3)}
    weights = {k: {"kernel": rng.normal(size=v).astype("float32") / 3} for k, v in shapes.items()}

    def apply(params, x):
        for name in shapes:
            x = jax.numpy.tanh(x) @ params[name]["kernel"]
        return x

    return fs.Function(lambda key: weights, apply)


def lora(algorithm=None, **options):
    task = fs.make_task(model(options.pop("width", 8)), DATA, lora_rank=2)
    return simulate(algorithm or fs.fedavg(), DATA, task, **options)


@pytest.mark.slow
def test_no_program_holds_the_frozen_weights(tmp_path, monkeypatch):
    """A constant of the base's size would take 8 characters for each of its 20,000 entries."""
    lengths, lower = [], jax.stages.Traced.lower

    def watched(traced, **options):
        lowered = lower(traced, **options)
        lengths.append(max(map(len, lowered.as_text().splitlines())))
        return lowered

    monkeypatch.setattr(jax.stages.Traced, "lower", watched)
    with targeting(TPU) as programs:
        sim = lora(fs.fedex_lora(), width=4000)
        state, _ = sim.step(sim.init())
        sim.evaluate(state), sim.evaluate(state, finetune=fs.Training()), sim.costs()
        sharpness(sim, state)
        inputs = jax.tree.map(lambda a: a[0], sim.inputs([0]))
        sim.round(sim.fixed(), state, inputs)
    assert len(programs) >= 8 and len(lengths) > len(programs) and max(lengths) < 20_000
    wide, other = (fs.make_task(model(seed=seed), DATA, lora_rank=2) for seed in (0, 1))
    first, second = (simulate(fs.fedavg(), DATA, task).engine.digests for task in (wide, other))
    assert first["the model"] == second["the model"]


@pytest.mark.slow
def test_rank_8_on_distilgpt2s_blocks_sends_589824_bytes_and_the_round_does_not_grow_with_them():
    class Gpt2(Transformer):
        pretrained = True

    def blank(sizes, spec, rngs):
        architecture = architecture_of(
            {"model_type": "gpt2", "n_layer": 6, "vocab_size": 16} | sizes
        )
        built = nnx.eval_shape(lambda: Gpt2(architecture, spec, nnx.Rngs(0)))
        nnx.update(built, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), nnx.state(built)))
        return built

    tokens = np.arange(16).reshape(4, 4)
    data = fs.FederatedData.from_arrays(tokens, tokens, [0, 0, 1, 1])

    def lowered(sizes):
        task = fs.make_task(partial(blank, sizes), data, "next_token", lora_rank=8)
        with targeting(TPU) as programs:
            sim = fs.Simulation(task, data, fs.fedavg(), chunk_size=2)
            _, metrics = sim.step(sim.init())
        return metrics["bytes_up"] / 2, sum(len(one.lowered.as_text()) for one in programs)

    (sent, large), (_, small) = lowered({}), lowered({"n_embd": 24})
    assert sent == 589_824 and large < 1.1 * small


@pytest.mark.slow
def test_steps_scans_sweeps_and_the_plain_loop_agree(one_and_four_devices):
    sim = lora(chunk_size=2)
    expected = sim.model(run(sim, 2)[0])
    scanned, _ = jax.lax.scan(partial(sim.round, sim.fixed()), sim.init(), sim.inputs(range(2)))
    trials = [sim, sim.variant(sim.algorithm, sim.training, seed=1)]
    (together, _), _ = run_together(trials, 2)
    plain = lora(debug=True)
    looped, _ = run(plain, 2)
    for state in (scanned, together, looped):
        assert_close(sim.model(state), expected, 1e-4)
    assert_close(sim.evaluate(scanned)["test_loss"], plain.evaluate(looped)["test_loss"], 1e-4)


def test_a_cpu_runs_clients_side_by_side_where_they_share_a_large_base():
    def chunk_size(**tuning):
        task = fs.make_task(model(4000), DATA, **tuning)
        return simulate(fs.fedavg(), DATA, task, chunk_size=0, clients_per_round=4).chunk_size

    assert chunk_size() == 1 < chunk_size(trainable="head")


def test_a_folder_holds_only_a_fingerprint_and_refuses_another_base(tmp_path):
    settings = {"data": DATA, "trainable": "head", "out": tmp_path, "batch_size": 8}
    summary = fs.train(model=model(), rounds=1, **settings)
    assert (summary["num_params"], summary["num_frozen_params"]) == (15, 88)
    assert (summary["client_bytes_up"], summary["client_bytes_frozen"]) == (60, 352)
    assert summary["step_peak_memory_bytes"] > 352
    assert list(np.load(tmp_path / "params.npz")) == ["head/kernel"]
    with pytest.raises(fs.UsageError, match="other frozen weights"):
        fs.train(model=model(seed=1), rounds=2, **settings)
    with pytest.raises(fs.UsageError, match="other frozen weights"):
        fs.load_run(tmp_path, model=model(seed=1), trainable="head").predict(X)
    assert fs.load_run(tmp_path, model=model()).predict(X).shape == (len(X),)


@pytest.mark.slow
def test_an_earlier_run_becomes_the_base_and_a_changed_base_is_saved(tmp_path):
    common = {"data": DATA, "model": "mlp", "batch_size": 8}
    full = fs.train(**common, rounds=2, seed=3, out=tmp_path / "full")
    tuning = common | {"lora_rank": 2, "algorithm": "fedex_lora", "init_from": tmp_path / "full"}
    start = fs.train(**tuning, rounds=0, out=tmp_path / "tuned")
    assert start["test_loss"] == pytest.approx(full["test_loss"], rel=1e-5)
    (tmp_path / "full").rename(tmp_path / "moved")
    end = fs.train(**tuning, rounds=2, out=tmp_path / "tuned")
    assert end["test_loss"] != start["test_loss"]
    settings = json.loads((tmp_path / "tuned" / "config.json").read_text())["settings"]
    assert (settings["client_optimizer"], settings["client_lr"]) == ("adam", 1e-3)
    loaded = fs.load_run(tmp_path / "tuned", data=DATA)
    assert loaded.model().buffers.keys() == {"dense1/kernel", "dense2/kernel"}
    further = tuning | {"algorithm": "fedavg", "init_from": tmp_path / "tuned"}
    further = fs.train(**further, rounds=0, out=tmp_path / "further")
    for scores in (loaded.evaluate(), loaded.evaluate(DATA), further):
        assert scores["test_loss"] == pytest.approx(end["test_loss"], rel=1e-5)


def test_a_simulation_refuses_to_start_from_another_base():
    sim = lora()
    other = {name: 2 * array for name, array in sim.task.frozen.items()}
    start = sim.task.init(jax.random.key(0))._replace(buffers=other)
    with pytest.raises(fs.UsageError, match=r"holds frozen.*base=model"):
        sim.init(start)
    assert_close(fs.make_task(sim.task, DATA, base=start).frozen, other)
