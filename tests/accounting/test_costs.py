from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedjax_sim as fs
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.shapes import Shapes
from tests import support


def costs_of(algorithm, data, task):
    return Shapes(Program.on(data, algorithm, task, fs.Training(client_optimizer="sgd"))).costs


@cache
def on_images(model, classes):
    data = support.federation((2,), (28, 28, 1), classes)
    return data, fs.make_task(model, data)


def by_hand(layers, params, steps, examples):
    """A product costs 2 FLOPs a weight. There are three a layer, but no gradient of the input.

    SGD costs 2 FLOPs a parameter in each step, and the final delta costs 1.
    """
    return examples * 2 * (3 * sum(layers) - layers[0]) + (2 * steps + 1) * params


def taps(side):
    """The products of a 5 x 5 convolution for one pair of channels. XLA skips padded taps."""
    return (5 * side - 6) ** 2


STEPS, EXAMPLES = np.array([1, 1, 3, 20]), np.array([1, 10, 23, 200])


@pytest.mark.parametrize(
    ("model", "classes", "layers", "params"),
    [
        ("mlp", 10, [784 * 200, 200 * 200, 200 * 10], 199_210),
        ("leaf_cnn", 62, [taps(28) * 32, taps(14) * 32 * 64, 3136 * 2048, 2048 * 62], 6_603_710),
    ],
)
def test_flops_are_within_five_percent_of_a_hand_count(model, classes, layers, params):
    found = costs_of(fs.fedavg(), *on_images(model, classes)).flops([STEPS], [EXAMPLES])
    assert found == pytest.approx(by_hand(layers, params, STEPS, EXAMPLES), rel=0.05)


def recurrent(params, x):
    def cell(hidden, x_t):
        return jnp.tanh(jnp.concatenate([x_t, hidden], axis=1) @ params["cell"]), None

    return lax.scan(cell, jnp.zeros((len(x), 64)), x.swapaxes(0, 1))[0] @ params["head"]


def test_flops_count_every_turn_of_an_inner_scan():
    data = support.federation((2,), (80, 16))
    model = fs.Function(
        lambda key: {"cell": jnp.ones((80, 64)), "head": jnp.ones((64, 3))}, recurrent
    )
    found = costs_of(fs.fedavg(), data, fs.make_task(model, data)).flops([STEPS], [EXAMPLES])
    cell, params = 80 * 64, 80 * 64 + 64 * 3
    summing_gradients = STEPS * 80 * cell
    expected = by_hand([0, 80 * cell, 64 * 3], params, STEPS, EXAMPLES) + summing_gradients
    assert found == pytest.approx(expected, rel=0.05)


def test_the_cnn_moves_exactly_its_size_each_way_and_scaffold_twice_that():
    for algorithm, expected in ((fs.fedavg(), 26_414_840), (fs.scaffold(), 2 * 26_414_840)):
        costs = costs_of(algorithm, *on_images("leaf_cnn", 62))
        assert costs.bytes_down == costs.bytes_up == expected


def test_a_round_counts_a_short_last_batch_for_what_it_is_at_any_chunk_size():
    sizes = np.array([1, 10, 11, 19, 20])
    data = support.federation(tuple(sizes), (784,), 10)
    task, found = fs.make_task("mlp", data), []
    for chunk_size in (1, 5):
        options = {"training": fs.Training(client_lr=0.01), "chunk_size": chunk_size}
        sim = support.simulate(fs.fedavg(), data, task, clients_per_round=5, **options)
        (metrics,) = support.run(sim, 1)[1]
        found.append(metrics.by_client["flops"].tolist())
    expected = by_hand([784 * 200, 200 * 200, 200 * 10], 199_210, -(-sizes // 10), sizes)
    assert found[0] == found[1] == pytest.approx(expected, rel=0.05)
    assert metrics["flops"] == sum(found[0])

    costs = sim.costs()
    assert costs["server_flops_per_round"] == pytest.approx((2 * 5 + 4) * 199_210, rel=0.01)
    assert 2 * 4 * 199_210 <= costs["step_peak_memory_bytes"] <= 5 * 4 * 199_210
    assert 2 * 4 * 199_210 <= costs["step_memory_traffic_bytes"] <= 15 * 4 * 199_210
