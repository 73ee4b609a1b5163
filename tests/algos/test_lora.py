"""FedIT, FFA-LoRA, FedSA-LoRA, FedEx-LoRA and DiLoCo against NumPy loops, with their traffic."""

from functools import cache

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from tests.algos.loops import equally, follow, sizes
from tests.support import (
    CLASSES,
    FEATURES,
    assert_close,
    batches,
    examples,
    federation,
    gradient,
    simulate,
    softmax_loss_and_gradient,
)

RANK, SCALE, RATE, ROUNDS = 2, 1.5, 0.2, 3
A, B, BIAS, W = "dense/lora_a", "dense/lora_b", "head/bias", "dense/kernel"
BASE = np.random.default_rng(0).normal(size=(FEATURES, CLASSES)).astype("float32")
SGD = fs.Training(client_optimizer="sgd", client_lr=RATE, batch_size=2)
ONES = np.ones((2, 1, FEATURES), "float32")
IN_A, IN_B = RANK * FEATURES, RANK * CLASSES


@cache
def adapted():
    """Logistic regression with an adapter on its matrix, and its bias as the head."""
    model = fs.Function(
        lambda key: {"dense": {"kernel": BASE}, "head": {"bias": np.zeros(CLASSES, "float32")}},
        lambda params, x: x @ params["dense"]["kernel"] + params["head"]["bias"],
    )
    return fs.make_task(model, federation(), lora_rank=RANK, lora_alpha=RANK * SCALE)


def tune(algorithm, training=SGD):
    return simulate(algorithm, task=adapted(), training=training, clients_per_round=3)


def arrays(model):
    return {k: np.asarray(v, float) for k, v in ({W: BASE} | model.params | model.buffers).items()}


def merged(own):
    return np.vstack([own[W] + SCALE * own[A] @ own[B], own[BIAS]])


def train(own, steps, names=(A, B, BIAS)):
    for x, y in steps:
        g = gradient(merged(own), x, y)
        grads = {A: SCALE * g[:-1] @ own[B].T, B: SCALE * own[A].T @ g[:-1], BIAS: g[-1]}
        own = own | {name: own[name] - RATE * grads[name] for name in names}
    return own


def rounds(sim, names=(A, B, BIAS)):
    """Each round's mean arrays and mean layer by NumPy, with its model and its metrics."""
    state = sim.init()
    for round in range(ROUNDS):
        start, clients = arrays(sim.model(state)), sim.plan(round).clients
        trained = [train(start, batches(sim, round, i), names) for i in clients]
        state, metrics = sim.step(state)
        weights = sizes(sim, clients)
        mean = {k: np.average([one[k] for one in trained], 0, weights) for k in start}
        layer = np.average([merged(one) for one in trained], 0, weights)
        yield mean, layer, arrays(sim.model(state)), metrics
    expected = softmax_loss_and_gradient(
        merged(arrays(sim.model(state))), *sim.data.splits["test"].fields.values()
    )
    assert sim.evaluate(state)["test_loss"] == pytest.approx(expected[0], rel=1e-5)


def traffic(metrics):
    """The numbers that one client receives and sends."""
    return [metrics.by_client[name][0] / 4 for name in ("bytes_down", "bytes_up")]


def test_fedavg_averages_the_factors_apart_which_is_not_the_mean_of_the_layers():
    for mean, layer, found, metrics in rounds(tune(fs.fedavg())):
        assert_close(found, mean)
        assert np.abs(merged(found) - layer).max() > 1e-4
        assert traffic(metrics) == [IN_A + IN_B + CLASSES] * 2


def test_ffa_lora_keeps_a_and_so_averages_exactly():
    for mean, layer, found, metrics in rounds(tune(fs.ffa_lora()), (B, BIAS)):
        assert_close((found, merged(found)), (mean, layer))
        assert traffic(metrics) == [IN_B + CLASSES] * 2


def test_fedex_lora_changes_the_base_so_that_the_layer_is_the_mean_of_the_clients():
    for mean, layer, found, metrics in rounds(tune(fs.fedex_lora())):
        assert_close((found | {W: 1}, merged(found)), (mean | {W: 1}, layer))
        assert np.abs(found[W] - mean[W]).max() > 1e-4
        assert traffic(metrics) == [IN_A + IN_B + CLASSES + BASE.size, IN_A + IN_B + CLASSES]


def test_fedsa_lora_shares_only_a():
    sim = tune(fs.fedsa_lora())
    first, kept = arrays(sim.model(sim.init(), 0)), {}

    def visit(a, i, steps):
        kept[i] = train(kept.get(i, first) | {A: a}, steps)
        return kept[i][A]

    state, a, history = follow(sim, visit, read=lambda shared: np.asarray(shared[A], float))
    assert list(sim.model(state).params) == [A] and traffic(history[0]) == [IN_A] * 2
    losses = [
        softmax_loss_and_gradient(
            merged(kept.get(i, first) | {A: a}), *examples(sim.data, i, "test")
        )
        for i in range(sim.data.num_clients)
    ]
    assert_close(sim.evaluate(state).by_client["loss"], np.array([loss for loss, _ in losses]))


def test_diloco_keeps_each_clients_moments_and_takes_nesterovs_step():
    training = fs.Training(client_lr=0.05, batch_size=4, weight_decay=0.1)
    sim, moments, velocity = simulate(fs.diloco(), training=training), {}, [0]

    def adamw(y, i, steps):
        m, v, t = moments.get(i, (0, 0, 0))
        for x, labels in steps:
            g = gradient(y, x, labels)
            m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
            y = y - 0.05 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.1 * y)
        moments[i] = m, v, t
        return y

    def outer(w, ys, clients):
        d = w - ys.mean(axis=0)
        velocity[0] = 0.9 * velocity[0] + d
        return w - 0.7 * (d + 0.9 * velocity[0])

    _, _, history = follow(sim, adamw, outer)
    assert traffic(history[0]) == [BASE.size + CLASSES] * 2


@pytest.mark.slow
def test_diloco_with_sgd_and_no_momentum_is_fedavg_with_equal_weights():
    training = fs.Training(client_optimizer="sgd", batch_size=4, server_lr=1.0)
    follow(simulate(fs.diloco(momentum=0.0), training=training), combine=equally)


@pytest.mark.parametrize(
    ("algorithm", "given", "expected"),
    [
        (fs.fedavg, {}, ("adam", 1e-3)),
        (fs.fedavg, {"client_lr": 0.1}, ("adam", 0.1)),
        (fs.fedavg, {"client_optimizer": "lion"}, ("lion", 3e-4)),
        (fs.fedavg, {"client_momentum": 0.9}, ("sgd", None)),
        (fs.scaffold, {}, ("sgd", None)),
        (fs.diloco, {}, ("adamw", 1e-3)),
    ],
)
def test_adapters_train_with_adam_unless_the_user_or_the_method_needs_another(
    algorithm, given, expected
):
    filled = fs.Training(**given).with_defaults(algorithm().defaults, adapted().defaults)
    assert (filled.client_optimizer, filled.client_lr) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: simulate(fs.ffa_lora()), "ffa_lora needs .* lora_rank"),
        (lambda: simulate(fs.fedsa_lora()), "fedsa_lora needs .* lora_rank"),
        (lambda: simulate(fs.fedex_lora()), "fedex_lora needs .* lora_rank"),
        (
            lambda: fs.tramark(triggers=ONES, verification=ONES, r0=1) + fs.ffa_lora(),
            "holds frozen",
        ),
        (lambda: tune(fs.fedex_lora(), fs.Training(server_optimizer="adam")), "no server_optim"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(fs.UsageError, match=message):
        build()


def test_ffa_lora_has_its_own_rate_and_yields_to_a_method_of_plain_steps():
    def chosen(algorithm):
        training = fs.Training().with_defaults(algorithm.defaults, adapted().defaults)
        return training.client_optimizer, training.client_lr

    assert chosen(fs.fedavg()) == ("adam", 0.001)
    assert chosen(fs.ffa_lora()) == ("adam", 0.01)
    for algorithm in (fs.ffa_lora() + fs.scaffold(), fs.scaffold() + fs.ffa_lora()):
        assert chosen(algorithm) == ("sgd", 0.01)


@pytest.mark.slow
def test_frozen_factors_suit_other_parts_and_stages():
    algorithm = fs.ffa_lora() + fs.ditto() + fs.scaffold(option=1) + fs.compression(top_k=0.5)
    fs.check_algorithm(algorithm, adapted(), federation((3, 4, 3)), rounds=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted(
        ALGORITHMS.keys()
        - {"mocha", "fcfl", "tramark", "moon", "fedalign", "heterofl", "fedrolex"}
        - {"fedproto", "fedrod", "feddf"}
    ),
)
def test_each_method_takes_adapters_with_its_own_defaults(name):
    hparams = {"fedper": {"personal": "bias"}, "hierfavg": {"edges": 2}, "ifca": {"k": 2}}.get(
        name, {}
    )
    hparams = {"head": "bias"} if name in ("fedrep", "fedbabu", "lg_fedavg") else hparams
    sim = fs.Simulation(adapted(), federation(), ALGORITHMS[name](**hparams))
    assert sim.engine.shapes.billed[0].bytes_up <= 2 * 4 * (IN_A + IN_B + CLASSES)
