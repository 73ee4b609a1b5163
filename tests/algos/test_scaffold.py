import numpy as np
import pytest

import fedjax_sim as fs
from tests import quadratics, support
from tests.algos.loops import follow, sgd
from tests.support import assert_close, batches, examples, gradient, matrix, run, simulate


def controls(sim, state):
    own = [sim.client_state(state, i).parts["scaffold"] for i in range(sim.data.num_clients)]
    return np.array([matrix(c_i) for c_i in own])


@pytest.mark.parametrize("option", [1, 2])
def test_matches_a_numpy_loop_and_c_stays_the_mean_of_all_clients(option):
    sim = simulate(fs.scaffold(option=option), chunk_size=3)
    state = sim.init()
    w = matrix(sim.model(state).params)
    c, own = np.zeros_like(w), np.zeros((7, *w.shape))
    for round in range(5):
        trained, changes = [], []
        for i in sim.plan(round).clients:
            y, raw = w, []
            for batch in batches(sim, round, i):
                raw.append(gradient(y, *batch))
                y = y - 0.1 * (raw[-1] - own[i] + c)
            # Option 2's formula comes to the mean of the raw gradients along the way.
            new = gradient(w, *examples(sim.data, i)) if option == 1 else np.mean(raw, 0)
            trained.append(y)
            changes.append(new - own[i])
            own[i] = new
        w, c = np.mean(trained, 0), c + np.sum(changes, 0) / 7
        state, _ = sim.step(state)
        assert_close(matrix(sim.model(state).params), w)
        assert_close(controls(sim, state), own)
        assert_close(matrix(state.server.parts["scaffold"]), controls(sim, state).mean(0))


@pytest.mark.slow
def test_round_one_is_uniformly_weighted_fedavg():
    uniform = fs.compose(fs.Part(name="uniform", weight=lambda local: 1.0))
    assert_close(*(sim.model(run(sim, 1)[0]) for sim in map(simulate, (fs.scaffold(), uniform))))


@pytest.mark.slow
def test_the_options_agree_after_one_full_batch_step():
    sims = [simulate(fs.scaffold(option=o), training=fs.Training(batch_size=0)) for o in (1, 2)]
    assert_close(*(controls(sim, run(sim, 3)[0]) for sim in sims))


@pytest.mark.slow
def test_it_reaches_the_optimum_of_mismatched_quadratics_where_fedavg_does_not():
    def error(algorithm, cohort):
        training = fs.Training(client_lr=0.02, local_steps=10)
        sim = simulate(
            algorithm, *quadratics.problem(), training=training, clients_per_round=cohort
        )
        return np.abs(sim.model(run(sim, 200)[0]).params["y"] - quadratics.OPTIMUM).max()

    assert error(fs.scaffold(), cohort=2) < 1e-4
    assert error(fs.fedavg(), cohort=4) > 0.1


def test_option_two_refuses_momentum():
    with pytest.raises(fs.UsageError, match="option=1"):
        simulate(fs.scaffold(), training=fs.Training(client_momentum=0.9))


@pytest.mark.slow
def test_option_one_keeps_its_variates_on_the_scale_of_a_step_when_the_loss_is_summed():
    data = support.federation()
    task = fs.make_task("logreg", data, summed_loss=True)
    sim = simulate(
        fs.scaffold(option=1), data, task, training=fs.Training(client_lr=0.02, batch_size=4)
    )
    own, c = np.zeros((7, support.FEATURES + 1, support.CLASSES)), 0

    def summed(y, x, labels):
        return len(x) * gradient(y, x, labels)

    def train(w, i, steps):
        y = sgd(w, steps, lambda y, *batch: summed(y, *batch) - own[i] + c, lr=0.02)
        own[i] = np.mean([summed(w, *batch) for batch in steps], axis=0)
        return y

    def combine(w, ys, clients):
        nonlocal c
        c = own.mean(axis=0)
        return ys.mean(axis=0)

    state, _, _ = follow(sim, train, combine)
    assert_close(controls(sim, state), own, 1e-4)
    idle, _ = sim.step(state, fs.Plan([3, 4, 5, 6], [0] * 4, [True] * 4))
    assert_close(controls(sim, idle), own, 1e-4)
