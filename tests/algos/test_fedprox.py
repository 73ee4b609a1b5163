import numpy as np

import fedjax_sim as fs
from tests import quadratics, support
from tests.support import assert_close, batches, gradient, matrix, run, simulate


def test_matches_a_numpy_loop():
    sim = simulate(fs.fedprox(mu=0.7), chunk_size=4)
    w = matrix(sim.model(sim.init()).params)
    for round in range(4):
        clients, trained = sim.plan(round).clients, []
        for client in clients:
            y = w
            for batch in batches(sim, round, client):
                y = y - 0.1 * (gradient(y, *batch) + 0.7 * (y - w))
            trained.append(y)
        w = np.average(trained, 0, np.array(support.SIZES)[clients])
    assert_close(matrix(sim.model(run(sim, 4)[0]).params), w)


def test_it_is_fedavg_at_mu_zero_or_with_one_local_step():
    sims = simulate(fs.fedprox(mu=lambda round: 5.0 * round)), simulate(fs.fedavg())
    models = []
    for sim in sims:
        state, _ = sim.step(sim.init())
        state, _ = sim.step(state, sim.plan(1)._replace(steps=np.ones(4)))
        models.append(sim.model(state))
    assert_close(*models)


def test_local_training_converges_to_the_proximal_point():
    sim = simulate(fs.fedprox(mu=2), *quadratics.problem())
    state, _ = sim.step(sim.init(), fs.Plan([1], [200], [True]))  # this client's curvature is 1
    assert_close(sim.model(state).params["y"], (quadratics.CENTRES[1] + 2 * 1) / (1 + 2))
