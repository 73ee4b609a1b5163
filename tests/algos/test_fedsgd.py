import numpy as np
import pytest

import fedjax_sim as fs
from tests import support
from tests.support import assert_close, examples, gradient, matrix, run, simulate


@pytest.mark.parametrize("sizes", [support.SIZES, (2, 700, 5)])  # 700 needs many microbatches
def test_with_every_client_it_is_centralized_gradient_descent(sizes):
    data = support.federation(sizes)
    sim = simulate(fs.fedsgd(), data, clients_per_round=len(sizes), chunk_size=2)
    w, pooled = matrix(sim.model(sim.init()).params), data.splits["train"].fields
    for _ in range(5):
        w = w - 0.1 * gradient(w, pooled["x"], pooled["y"])
    state, history = run(sim, 5)
    assert_close(matrix(sim.model(state).params), w)
    assert (history[0]["local_steps"], history[0]["examples_trained"]) == (len(sizes), sum(sizes))


def test_matches_a_numpy_loop_and_full_batch_fedavg():
    sim = simulate(fs.fedsgd())
    w = matrix(sim.model(sim.init()).params)
    for round in range(4):
        clients = sim.plan(round).clients
        grads = [gradient(w, *examples(sim.data, client)) for client in clients]
        w = w - 0.1 * np.average(grads, 0, np.array(support.SIZES)[clients])
    assert_close(matrix(sim.model(run(sim, 4)[0]).params), w)
    fedavg = simulate(fs.fedavg(), training=fs.Training(batch_size=0))
    assert_close(matrix(fedavg.model(run(fedavg, 4)[0]).params), w)
