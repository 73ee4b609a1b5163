import numpy as np
import optax
import pytest

import fedjax_sim as fs
from tests import support
from tests.support import assert_close, batches, gradient, matrix, run, simulate


def reference(sim, rounds, local_step, server_step=lambda delta: delta):
    """FedAvg as a NumPy loop. `local_step(y, g, velocity, round)` gives (y, velocity)."""
    w = matrix(sim.model(sim.init()).params)
    for round in range(rounds):
        clients = sim.plan(round).clients
        deltas = []
        for client in clients:
            y, velocity = w, 0
            for batch in batches(sim, round, client):
                y, velocity = local_step(y, gradient(y, *batch), velocity, round)
            deltas.append(y - w)
        w = w + server_step(np.average(deltas, 0, sim.data.splits["train"].sizes[clients]))
    return w


@pytest.mark.parametrize("work", [{"local_epochs": 2}, {"local_steps": 5}])
def test_matches_a_numpy_loop(work):
    sim = simulate(fs.fedavg(), training=fs.Training(batch_size=4, **work), chunk_size=3)
    expected = reference(sim, 4, lambda y, g, velocity, round: (y - 0.1 * g, 0))
    assert_close(matrix(sim.model(run(sim, 4)[0]).params), expected)


def test_every_training_option_matches_a_numpy_loop_although_steps_are_padded():
    training = fs.Training(
        client_lr=optax.linear_schedule(0.2, 0.1, 4),
        lr_decay=0.9,
        batch_size=4,
        client_momentum=0.8,
        weight_decay=0.05,
        clip_norm=1.5,
        server_lr=0.7,
    )

    def local_step(y, g, velocity, round):
        velocity = 0.8 * velocity + g * min(1, 1.5 / np.linalg.norm(g)) + 0.05 * y
        return y - (0.2 - 0.025 * round) * 0.9**round * velocity, velocity

    sim = simulate(fs.fedavg(), training=training, chunk_size=4)
    expected = reference(sim, 4, local_step, lambda delta: 0.7 * delta)
    assert_close(matrix(sim.model(run(sim, 4)[0]).params), expected)


def test_optax_optimizers_on_both_sides_count_only_real_steps():
    training = fs.Training(
        client_lr=0.05,
        batch_size=4,
        client_optimizer="adam",
        server_optimizer=lambda rate: optax.sgd(rate, momentum=0.5),
    )

    def adam(y, g, moments, round):
        m, v, t = moments or (0, 0, 0)
        m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
        return y - 0.05 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), (m, v, t)

    velocity = np.zeros((support.FEATURES + 1, support.CLASSES))

    def momentum(delta):
        velocity[:] = 0.5 * velocity + delta
        return velocity

    sim = simulate(fs.fedavg(), training=training, chunk_size=4)
    expected = reference(sim, 3, adam, momentum)
    assert_close(matrix(sim.model(run(sim, 3)[0]).params), expected, 1e-4)


def test_the_order_of_the_cohort_and_undelivered_clients_change_nothing():
    sim = simulate(fs.fedavg(), chunk_size=2)
    state, plan = sim.init(), sim.plan(0)
    other = np.setdiff1d(np.arange(7), plan.clients)[0]
    turned = fs.Plan([other, *plan.clients[::-1]], [1, *plan.steps[::-1]], [False] + [True] * 4)
    (a, metrics), (b, with_other) = sim.step(state, plan), sim.step(state, turned)
    assert_close(sim.model(b), sim.model(a))
    assert with_other["bytes_up"] == metrics["bytes_up"]
    assert with_other["bytes_down"] == metrics["bytes_down"] * 5 / 4
    assert with_other["flops"] > metrics["flops"]
    assert with_other["train_loss"] == pytest.approx(metrics["train_loss"])


def test_an_empty_cohort_leaves_the_server_unchanged():
    sim = simulate(fs.fedavg())
    state = sim.init()
    after, metrics = sim.step(state, fs.Plan([], [], []))
    assert_close(after.server, state.server, 0)
    assert (after.round, metrics["flops"], metrics["clients"]) == (1, 0, 0)


def test_one_client_is_centralized_sgd_and_logs_its_running_loss():
    sim = simulate(fs.fedavg(), support.federation((23,)))
    w, losses = matrix(sim.model(sim.init()).params), []
    for batch in batches(sim, 0, 0):
        loss, g = support.softmax_loss_and_gradient(w, *batch)
        w, losses = w - 0.1 * g, losses + [loss] * len(batch[1])
    state, (metrics,) = run(sim, 1)
    assert_close(matrix(sim.model(state).params), w)
    assert metrics["train_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_adamw_takes_the_weight_decay_as_its_own():
    training = fs.Training(client_optimizer="adamw", weight_decay=0.5, batch_size=4, local_steps=1)
    sim = simulate(fs.fedavg(), training=training)
    expected = reference(sim, 2, lambda y, g, *_: (y - 0.1 * (g / (abs(g) + 1e-8) + 0.5 * y), 0))
    assert_close(matrix(sim.model(run(sim, 2)[0]).params), expected, 1e-4)
