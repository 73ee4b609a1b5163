import math
from functools import cache

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.tramark import region_size, tramark
from fedjax_sim.algos.tramark_triggers import hit_rates
from fedjax_sim.core import keys
from tests import support
from tests.support import FEATURES, assert_close, gradient, matrix, run, simulate

SIZES = (3, 7, 12, 9)
DATA = support.federation(SIZES, classes=4)
R0, K, ROUNDS = 3, 0.3, 6

_rng = np.random.default_rng(1)
_patterns = 3 * _rng.normal(size=(4, 1, FEATURES))
TRIGGERS = (_patterns + _rng.normal(size=(4, 5, FEATURES))).astype("float32")
VERIFICATION = [
    (pattern + _rng.normal(size=(count, FEATURES))).astype("float32")
    for pattern, count in zip(_patterns, (60, 7, 31, 20), strict=True)
]


def marking(**settings):
    sets = {"triggers": TRIGGERS, "verification": VERIFICATION}
    return tramark(**sets | {"r0": R0, "k": K} | settings)


@cache
def history():
    """A simulation and its states. The injection rate is 0 in the last round."""
    algorithm = marking(
        injection_epochs=2,
        injection_batch_size=3,
        injection_lr=lambda round: 0.05 * (round < ROUNDS - 1),
        injection_momentum=lambda round: 1.0 * (round % 2),
    )
    sim = simulate(algorithm, DATA, clients_per_round=3, chunk_size=2)
    states, metrics = [sim.init()], []
    for _ in range(ROUNDS):
        state, found = sim.step(states[-1])
        states.append(state)
        metrics.append(found)
    return sim, states, metrics


@cache
def fedavg_models():
    sim = simulate(fs.fedavg(), DATA, clients_per_round=3)
    state, models = sim.init(), []
    for _ in range(R0):
        state, _ = sim.step(state)
        models.append(matrix(sim.model(state).params))
    return models


def models(sim, state):
    return np.array([matrix(sim.model(state, i).params) for i in range(len(SIZES))])


def smallest(w):
    """The region of a logreg matrix, whose kernel and bias are ranked apart."""

    def of(tensor):
        main = np.argsort(-np.abs(tensor.ravel()))[: math.floor((1 - K) * tensor.size)]
        return ~np.isin(np.arange(tensor.size), main).reshape(tensor.shape)

    return np.vstack([of(w[:-1]), of(w[-1])])


def test_every_clients_model_matches_a_numpy_loop_under_partial_participation():
    sim, states, _ = history()
    theta = models(sim, states[0])
    mask = np.zeros(theta[0].shape, bool)
    for round in range(ROUNDS):
        if round + 1 == R0:
            mask = smallest(theta[0])
        cohort, y = sim.plan(round).clients, theta.copy()
        for i in cohort:
            for batch in support.batches(sim, round, i):
                y[i] -= 0.1 * gradient(y[i], *batch)
        theta = np.where(mask, y, np.average(y[cohort], 0, np.array(SIZES)[cohort]))
        for i in range(len(SIZES)):
            key = keys.derive(jax.random.key(sim.seed), "round", round, "injection", i)
            velocity = 0
            for epoch in range(2 * (round < ROUNDS - 1)):
                order = np.array(jax.random.permutation(keys.derive(key, epoch), 5))
                for rows in (order[:3], order[3:]):
                    found = gradient(theta[i], TRIGGERS[i, rows], np.full(len(rows), i))
                    velocity = (round % 2) * velocity + mask * found
                    theta[i] -= 0.05 * velocity
        assert_close(models(sim, states[round + 1]), theta)
    with pytest.raises(fs.UsageError, match="tramark has no global model"):
        sim.model(states[-1])


def test_warm_up_is_fedavg_and_the_first_injection_changes_nothing_outside_the_region():
    sim, states, _ = history()
    for state, expected in zip(states[1:R0], fedavg_models(), strict=False):
        assert_close(models(sim, state), np.array([expected] * 4), 1e-6)
    outside = ~smallest(fedavg_models()[R0 - 2])
    assert_close(models(sim, states[R0])[0, outside], fedavg_models()[R0 - 1][outside], 1e-6)


def test_models_are_bit_identical_outside_the_region_and_differ_inside_it():
    sim, states, _ = history()
    for state in states[R0:]:
        theta = models(sim, state)
        assert np.array_equal((theta != theta[0]).any(axis=0), smallest(fedavg_models()[R0 - 2]))


@pytest.mark.slow
def test_with_an_empty_region_it_is_its_base_method():
    ours = simulate(fs.fedprox(mu=1.0) + marking(k=0, r0=1), DATA, clients_per_round=3)
    base = simulate(fs.fedprox(mu=1.0), DATA, clients_per_round=3)
    assert ours.algorithm.name == "tramark+fedprox"
    expected = matrix(base.model(run(base, 3)[0]).params)
    assert_close(models(ours, run(ours, 3)[0]), np.array([expected] * 4), 1e-6)


def test_the_verification_rate_counts_the_models_traced_to_their_owners():
    sim, states, _ = history()
    assert sim.diagnose(states[R0 - 1])["verification_rate"] == 1 / 4  # all models are alike
    rates = np.array(
        [
            [np.mean((x @ w[:-1] + w[-1]).argmax(axis=1) == j) for j, x in enumerate(VERIFICATION)]
            for w in models(sim, states[-1])
        ]
    )
    assert_close(hit_rates(sim.task, sim.model(states[-1], 2), VERIFICATION), rates[2])
    found = sim.diagnose(states[-1])
    assert found["verification_rate"] == np.mean(rates.argmax(axis=1) == np.arange(4)) > 1 / 4
    assert found["watermark_accuracy"] == pytest.approx(rates.diagonal().mean())


def test_one_model_travels_each_way():
    for metrics in history()[2]:
        assert metrics["bytes_down"] == metrics["bytes_up"] == 3 * 4 * (FEATURES + 1) * 4


def test_the_region_of_the_papers_cnn():
    images = support.federation((2,) * 10, (28, 28, 1), 10)
    shapes = jax.eval_shape(fs.make_task("fedavg_cnn", images).init, jax.random.key(0)).params
    layers = ("conv1", "conv2", "dense", "head")
    sizes = [shapes[f"{layer}/{name}"].size for layer in layers for name in ("kernel", "bias")]
    assert [region_size(size, 0.01) for size in sizes] == [8, 1, 512, 1, 16057, 6, 52, 1]
    assert region_size(10, 0.9) == 9  # (1 - 0.9) * 10 is just below 1 in floats


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 2}, "k must be"),
        ({"k": None}, "k must be"),
        ({"r0": 0}, "r0 must be"),
        ({"r0": None}, "r0 must be"),
        ({"injection_lr": None}, "injection_lr must be"),
        ({"triggers": "mnist"}, "array of inputs for each client"),
        ({"triggers": VERIFICATION}, "same number of triggers"),
        ({"triggers": TRIGGERS * np.nan}, "not finite"),
        ({"triggers": TRIGGERS[:3]}, "3 sets for 4 clients"),
        ({"verification": TRIGGERS[..., :2]}, r"inputs of float32\[2\]"),
        ({"triggers": np.ones(TRIGGERS.shape, np.uint8)}, "already scaled"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(fs.UsageError, match=message):
        simulate(marking(**settings), DATA)


def test_too_many_clients_another_task_and_invalid_combinations_are_refused():
    with pytest.raises(fs.UsageError, match="7 clients for 3 classes"):
        simulate(marking())
    two = support.federation((3, 4), classes=2)
    with pytest.raises(fs.UsageError, match="needs a multiclass task"):
        simulate(marking(), two, fs.make_task("logreg", two, "binary"))
    with pytest.raises(fs.UsageError, match="which parameters stay on the client"):
        marking() + fs.fedper()
    with pytest.raises(fs.UsageError, match="the server's optimizer"):
        marking() + fs.fedadam()
    with pytest.raises(fs.UsageError, match="takes no server_optimizer"):
        simulate(marking(), DATA, training=fs.Training(server_optimizer="adam"))
    with pytest.raises(fs.UsageError, match="a round of its own"):
        marking() + marking()
