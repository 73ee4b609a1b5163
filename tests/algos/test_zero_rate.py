"""A schedule may begin or end at a rate of zero."""

import chex
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from tests.algos.test_conformance import CASES
from tests.support import simulate

DIVIDE_BY_THE_RATE = ("scaffold", "qfedavg")


@pytest.mark.parametrize(
    "name",
    [
        name if name in DIVIDE_BY_THE_RATE else pytest.param(name, marks=pytest.mark.slow)
        for name in (*DIVIDE_BY_THE_RATE, "fednova", "fedgh", "local", "reptile", "fedadam")
    ],
)
def test_a_round_at_a_rate_of_zero_moves_nothing_and_training_goes_on(name):
    task, data = CASES[name].problem()
    training = fs.Training(client_lr=lambda round: 0.1 * (round % 2), batch_size=4)
    hparams = {"rates": None} if name == "local" else CASES[name].hparams
    sim = simulate(ALGORITHMS[name](**hparams), data, task, training=training, clients_per_round=6)
    state = sim.init()
    models = [sim.model(state, 0)]
    for _ in range(4):
        state, _ = sim.step(state)
        models.append(sim.model(state, 0))
    chex.assert_trees_all_close(models[1], models[0])
    chex.assert_tree_all_finite(models[-1])
    assert not np.allclose(models[-1].params["kernel"], models[0].params["kernel"])
