"""HeteroFL, FedRolex and FlexLoRA, against NumPy loops that slice the arrays by hand."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.algos.structures.tiers import Widths
from fedjax_sim.algos.structures.units import Units, find_units
from tests.algos.loops import LR, cross_entropy, numeric_gradient, sizes
from tests.algos.test_conformance import layered, weights
from tests.support import assert_close, batches, federation, run, simulate, slow


def numbers(sim, state):
    return {name: np.array(array, float) for name, array in sim.model(state).params.items()}


def descend(arrays, steps, forward):
    """SGD with gradients by finite differences."""
    for x, y in steps:
        slopes = {
            name: numeric_gradient(
                lambda a, name=name, x=x, y=y, now=arrays: cross_entropy(
                    forward(now | {name: a}, x), y
                ),
                array,
            )
            for name, array in arrays.items()
        }
        arrays = {name: array - LR * slopes[name] for name, array in arrays.items()}
    return arrays


@pytest.mark.parametrize(("method", "chunk"), [slow(fs.heterofl, 1), (fs.fedrolex, 2)])
def test_sub_models_match_a_numpy_loop(method, chunk, one_and_four_devices):
    (task, data), capacities = layered(), (0.75, 0.25, 0.4)
    sim = simulate(method(capacities=capacities), data, task, clients_per_round=3, chunk_size=chunk)
    state = sim.init()
    w, first = numbers(sim, state), numbers(sim, state)
    for round in range(6):
        sums, counts = ({name: 0 * array for name, array in w.items()} for _ in range(2))
        for i in sim.plan(round).clients:
            r = capacities[i % 3]
            units = (np.arange(math.ceil(4 * r)) + round * (method is fs.fedrolex)) % 4
            at = {"first": np.s_[:, units], "bias": units, "head": units}

            def forward(p, x, r=r):
                return np.tanh(x @ p["first"] + p["bias"]) / r @ p["head"]

            trained = descend({k: w[k][at[k]] for k in w}, batches(sim, round, i), forward)
            for name in w:
                sums[name][at[name]] += trained[name]
                counts[name][at[name]] += 1
        w = {k: np.where(counts[k], sums[k] / np.maximum(counts[k], 1), w[k]) for k in w}
        state, metrics = sim.step(state)
        assert_close(*(fs.trees.sub(one, first) for one in (numbers(sim, state), w)), 1e-3)
        rows = metrics.by_client
        assert rows["capacity"] == pytest.approx(np.array(capacities)[rows["client"] % 3])


def test_in_n_rounds_the_window_holds_each_unit_equally_often():
    widths = Widths(find_units(layered()[0], sample(layered()[1])), [0.5])
    model = fs.Model({"bias": np.arange(4.0)}, {})
    held = [widths.cut(widths.rolled(model, np.int32(n)), 0).params["bias"] for n in range(4, 8)]
    assert np.array(held).tolist() == [[0, 1], [1, 2], [2, 3], [3, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("method", [fs.heterofl, fs.fedrolex])
def test_at_full_capacity_it_is_fedavg_with_equal_weights(method):
    data, task = federation((8,) * 6), layered()[0]
    sims = [simulate(fs.fedadam() + one, data, task) for one in (method(capacities=1), fs.fedavg())]
    assert_close(*(sim.model(run(sim, 3)[0]) for sim in sims), 1e-4)


def test_two_capacities_by_hand():
    """The faster device has all 4 hidden units and 40 parameters, and the other 2 and 20."""
    task, data = layered()[0], federation((4, 4))
    speeds = {"download_bytes_per_second": 80, "upload_bytes_per_second": 40}
    fleet = fs.Fleet(flops_per_second=[100, 200], **speeds)

    def spent(method, task):
        sim = simulate(method, data, task, fleet=fleet)
        return sim.stepper.planner.attempts(np.arange(2), np.ones(2, bool), np.inf)

    half = fs.Function(
        lambda key: {"first": weights(6, 2), "bias": weights(2), "head": weights(2, 3)},
        lambda p, x: jax.numpy.tanh(x @ p["first"] + p["bias"]) @ (p["head"] / 0.5),
    )
    flops = [spent(fs.fedavg(), one)["flops"][0] for one in (fs.make_task(half, data), task)]
    table = spent(fs.heterofl(capacities="1,1/2"), task)
    assert table["bytes_down"].tolist() == table["bytes_up"].tolist() == [80, 160]
    assert table["flops"].tolist() == flops
    assert table["simulated_seconds"] == pytest.approx(
        [1 + flops[0] / 100 + 2, 2 + flops[1] / 200 + 4]
    )


def sample(data):
    return fs.Examples(
        {k: v[:1] for k, v in data.splits["train"].fields.items()}, jax.random.key(0)
    )


class Residual(nnx.Module):
    def __init__(self, spec, rngs):
        self.stem, self.norm = nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.up, self.down = nnx.Conv(8, 12, (1, 1), rngs=rngs), nnx.Conv(12, 8, (1, 1), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8 * 2 * 2, spec.num_outputs, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x)))
        x = nnx.avg_pool(x + self.down(nnx.gelu(self.up(x))), (2, 2), (2, 2))
        return self.head(self.dropout(x.transpose(0, 3, 1, 2).reshape(len(x), -1)))


def test_units_are_followed_through_norms_residuals_and_flattening():
    data = federation(shape=(4, 4, 3))
    axes, readers = find_units(fs.make_task(Residual, data), sample(data))
    wide, inner = Units(1, 8, 1), Units(1, 12, 1)
    vectors = ("stem/bias", "down/bias", "norm/scale", "norm/bias", "norm/mean", "norm/var")
    assert axes == {name: {0: wide} for name in vectors} | {
        "stem/kernel": {3: wide},
        "up/kernel": {2: wide, 3: inner},
        "up/bias": {0: inner},
        "down/kernel": {2: inner, 3: wide},
        "head/kernel": {0: Units(1, 8, 4)},
    }
    assert readers == {"up/kernel", "down/kernel", "head/kernel"}


@pytest.mark.parametrize("model", ["small_cnn", slow("moon_cnn"), slow("mlp"), slow("resnet10")])
def test_a_cut_model_computes_what_the_whole_one_does_with_its_other_units_zero(model):
    data = federation(shape=(16, 16, 3))
    task = fs.make_task(model, data)
    widths = Widths(find_units(task, sample(data)), [0.3])

    @jax.jit
    def outputs(key):
        cut = widths.cut(widths.rolled(task.init(key), 3), 0)
        both = cut, widths.padded(cut)
        assert fs.trees.size(both[0]) < 0.3 * fs.trees.size(both[1])
        return [task.apply(one, sample(data), train=False).outputs for one in both]

    assert_close(*outputs(jax.random.key(1)), 1e-4)


@pytest.mark.slow
def test_a_network_with_running_statistics_and_compression_learns():
    data = federation(shape=(4, 4, 3))
    method = fs.fedrolex(capacities=(1, 0.5)) + fs.compression(bits=8, download_bits=8)
    training = fs.Training(client_lr=0.02, batch_size=4, local_epochs=5)
    sim = simulate(method, data, fs.make_task(Residual, data), training=training)
    state, rows = run(sim, 30)
    before, after = (sim.evaluate(one, "train")["train_loss"] for one in (sim.init(), state))
    assert after < 0.5 * before
    assert (sim.model(state).buffers["norm/var"] > 0).all()
    assert rows[0].by_client["bytes_down"].max() < 2 * fs.trees.size(sim.model(state))


@pytest.mark.slow
def test_the_default_rate_learns_on_unscaled_features(tmp_path):
    summary = fs.train(num_clients=30, model="mlp", algorithm="heterofl", rounds=30, out=tmp_path)
    assert summary["test_accuracy"] > summary["constant_guess"]["test_accuracy"] + 0.1


class Grouped(Residual):
    def __init__(self, spec, rngs):
        super().__init__(spec, rngs)
        self.norm = nnx.GroupNorm(8, 2, rngs=rngs)


def written_in(params, x):
    return jax.numpy.tanh(x.reshape(len(x), -1) @ params["a"]).reshape(-1, 4) @ params["b"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("logreg", "no hidden layer"),
        (Grouped, "pass through the operation"),
        (
            fs.Function(lambda key: {"a": weights(48, 4), "b": weights(4, 3)}, written_in),
            "fails on narrower",
        ),
    ],
)
def test_a_model_that_cannot_be_narrowed_is_refused(model, message):
    data = federation(shape=(4, 4, 3))
    with pytest.raises(fs.UsageError, match=f"heterofl cannot narrow this model: .*{message}"):
        simulate(fs.heterofl(), data, fs.make_task(model, data))


@pytest.mark.parametrize("capacities", ["", "1,0", 2, "half", "1/0", [0.5, None], float("nan")])
def test_wrong_capacities_are_refused(capacities):
    with pytest.raises(fs.UsageError, match="capacities must be shares"):
        fs.heterofl(capacities=capacities)


def adapted(rank):
    model = fs.Function(
        lambda key: {"dense": {"kernel": weights(6, 5)}, "head": {"kernel": weights(5, 3)}},
        lambda params, x: jax.numpy.tanh(x @ params["dense"]["kernel"]) @ params["head"]["kernel"],
    )
    return fs.make_task(model, federation(), lora_rank=rank, lora_alpha=1.5 * rank)


@pytest.mark.parametrize(("rank", "capacities"), [(3, (1, 1 / 3)), slow(6, (1 / 3, 1 / 6))])
def test_flexlora_matches_a_numpy_loop(rank, capacities):
    training = fs.Training(client_optimizer="sgd", batch_size=4)
    method, task = fs.flexlora(capacities=capacities), adapted(rank)
    sim = simulate(method, task=task, training=training, clients_per_round=3)
    state, base = sim.init(), np.asarray(task.frozen["dense/kernel"], float)

    def forward(p, x):
        return np.tanh(x @ (base + 1.5 * p["a"] @ p["b"])) @ p["head"]

    for round in range(3):
        w, clients = numbers(sim, state), sim.plan(round).clients
        ranks = [math.ceil(rank * capacities[i % 2] - 1e-9) for i in clients]
        starts = [
            {"a": w["dense/lora_a"][:, :r], "b": w["dense/lora_b"][:r], "head": w["head/kernel"]}
            for r in ranks
        ]
        ys = [
            descend(y, batches(sim, round, i), forward)
            for y, i in zip(starts, clients, strict=True)
        ]
        mean = np.average([y["a"] @ y["b"] for y in ys], 0, sizes(sim, clients))
        u, s, vt = np.linalg.svd(mean, full_matrices=False)
        state, metrics = sim.step(state)
        w = numbers(sim, state)
        for r in (1, rank):
            product = w["dense/lora_a"][:, :r] @ w["dense/lora_b"][:r]
            assert_close(product, u[:, :r] * s[:r] @ vt[:r], 1e-3)
        if sum(ranks) <= rank:
            assert_close(product, mean, 1e-3)
        assert np.linalg.norm(w["dense/lora_a"][:, 0]) == pytest.approx(1, rel=1e-4)
        assert_close(
            w["head/kernel"], np.average([y["head"] for y in ys], 0, sizes(sim, clients)), 1e-4
        )
        assert metrics.by_client["bytes_up"].tolist() == [4 * (11 * r + 15) for r in ranks]
