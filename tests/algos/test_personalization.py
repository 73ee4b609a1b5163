"""FedPer and Ditto: what a client keeps, and what it is evaluated with."""

import numpy as np
import pytest

import fedjax_sim as fs
from tests.algos import loops
from tests.algos.loops import follow, sgd
from tests.support import (
    SIZES,
    assert_close,
    examples,
    gradient,
    matrix,
    simulate,
    softmax_loss_and_gradient,
)


def assert_evaluated_with(sim, state, models):
    losses = [
        softmax_loss_and_gradient(model, *examples(sim.data, i, "test"))[0]
        for i, model in enumerate(models)
    ]
    assert_close(sim.evaluate(state).by_client["loss"], np.array(losses))
    assert_close([matrix(sim.model(state, i).params) for i in range(len(models))], models)


def test_fedper_keeps_its_personal_arrays_off_the_wire_and_new_clients_have_the_initial_ones():
    sim = simulate(fs.fedper(personal="bias"), clients_per_round=3)
    first, biases = matrix(sim.model(sim.init(), 0).params)[-1], {}

    def own(w, i):
        return np.vstack([w[:-1], biases.get(i, first)])

    def train(w, i, steps):
        y = sgd(own(w, i), steps)
        biases[i] = y[-1]
        return np.vstack([y[:-1], first])

    def read(shared):
        assert list(shared) == ["head/kernel"]
        return matrix(shared | {"head/bias": first})

    state, w, history = follow(sim, train, read=read, rounds=3)
    assert biases.keys() == loops.visitors(sim, 3)
    assert history[0]["bytes_up"] == history[0]["bytes_down"] == 3 * 18 * 4
    assert_evaluated_with(sim, state, [own(w, i) for i in range(len(SIZES))])


def test_a_personal_pattern_that_matches_nothing_is_refused_with_the_names():
    with pytest.raises(fs.UsageError, match="matches none of: head/bias, head/kernel"):
        simulate(fs.fedper(personal="tail"))


def test_ditto_trains_a_pulled_model_beside_fedavg_and_new_clients_have_the_global_one():
    training = fs.Training(batch_size=4, client_momentum=0.5)
    sim, own = simulate(fs.ditto(lambda_=2.0), training=training, clients_per_round=3), {}

    def train(w, i, steps):
        def pulled(v, x, labels):
            return gradient(v, x, labels) + 2 * (v - w)

        own[i] = sgd(own.get(i, w), steps, pulled, momentum=0.5)
        return sgd(w, steps, momentum=0.5)

    state, w, history = follow(sim, train, rounds=3)
    assert own.keys() == loops.visitors(sim, 3)
    assert history[0]["bytes_up"] == history[0]["bytes_down"] == 3 * 21 * 4
    assert_evaluated_with(sim, state, [own.get(i, w) for i in range(len(SIZES))])
