"""DP-SGD on the clients: its batches, its steps and each client's epsilon."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import fedjax_sim as fs
from fedjax_sim.core import keys
from tests.algos.loops import LR, follow, sgd
from tests.algos.test_conformance import linear, normalized
from tests.conditions.test_modern_privacy import directly, normal, sampled
from tests.support import SIZES, examples, federation, gradient, run, simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("debug", [False, True])
def test_steps_clip_each_example_of_a_poisson_batch_and_divide_by_the_expected_size(debug):
    algorithm = fs.example_privacy(clip=1.5, noise=0.4) + fs.fedprox(mu=0.5)
    training = fs.Training(batch_size=2, local_steps=5)
    sim, sizes, clients = simulate(algorithm, training=training, debug=debug), [], []

    def train(w, i, _):
        round, y, (x, labels) = len(clients) // 4, w, examples(sim.data, i)
        clients.append(i)
        for step in range(5):
            key = keys.derive(jax.random.key(0), "round", round, "batch", i, step)
            taken = np.flatnonzero(jax.random.randint(key, (30,), 0, len(x))[: len(x)] < 2)
            each = [gradient(y, x[[j]], labels[[j]]) for j in taken]
            total = sum(g * min(1, 1.5 / np.linalg.norm(g)) for g in each)
            label = (round, "dp_sgd", i, step + 1)
            noise = np.vstack(
                [
                    normal(*label, "head/kernel", shape=(6, 3)),
                    normal(*label, "head/bias", shape=(3,)),
                ]
            )
            y = y - LR * ((total + 0.4 * 1.5 * noise) / min(2, len(x)) + 0.5 * (y - w))
            sizes.append(len(taken))
        return y

    follow(sim, train, rounds=2 if debug else 4)
    assert min(sizes) == 0 and max(sizes) > 2


def test_without_noise_or_clipping_whole_sets_are_full_batch_fedavg():
    training = fs.Training(batch_size=0, local_epochs=2)
    sim = simulate(fs.example_privacy(clip=1e9, noise=0), training=training)
    assert follow(sim, lambda w, i, steps: sgd(w, steps))[2][-1]["epsilon"] == np.inf


def test_each_example_joins_each_batch_independently_with_its_chance():
    sim = simulate(fs.example_privacy(clip=1, noise=1))
    program = sim.engine.program
    client = program.context(sim.stepper.scalars(0), {}).client(5, 13, 0)
    plan = jax.tree.map(lambda one: np.ravel(one)[0], program.routes[0].plan_batches(np.array([5])))
    rows, sizes = jax.vmap(lambda n: program.routes[0].poisson_rows(plan, client, n))(
        np.arange(8000)
    )
    taken = np.array(
        [np.isin(range(30), own[:n]) for own, n in zip(*jax.device_get((rows, sizes)), strict=True)]
    )
    assert not taken[:, 13:].any() and taken[:, :13].mean(axis=0) == pytest.approx(4 / 13, abs=0.02)
    assert np.cov(taken[:, :13].T) == pytest.approx(np.eye(13) * 4 / 13 * 9 / 13, abs=0.01)


@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_each_clients_epsilon_counts_the_steps_it_took_and_a_round_logs_the_largest(accountant):
    fleet = fs.Fleet("lognormal", dropout=0.3, over_selection=1.5)
    algorithm = fs.example_privacy(clip=1, noise=2, accountant=accountant)
    sim = simulate(algorithm, clients_per_round=2, fleet=fleet)
    steps, spent = np.zeros(len(SIZES), int), np.zeros(len(SIZES))
    state, history = run(sim, 3)
    for metrics in history:
        table = metrics.by_client
        steps[table["client"]] += table["local_steps"]
        for i in table["client"][steps[table["client"]] > 0]:
            spent[i] = directly(accountant, sampled(min(1, 4 / SIZES[i]), 2), int(steps[i]))
        assert table["epsilon"] == pytest.approx(spent[table["client"]], 1e-6)
        assert metrics["epsilon"] == pytest.approx(spent.max(), 1e-6)
    fresh = sim.variant(algorithm, sim.training, 0)  # which has to count the earlier rounds again
    assert fresh.step(state)[1]["epsilon"] == sim.step(state)[1]["epsilon"]


def test_a_target_epsilon_is_met_by_the_client_that_spends_most(tmp_path):
    settings = {"dp_unit": "example", "dp_clip": 1, "dp_epsilon": 3, "clients_per_round": 2}
    summary = fs.train(
        data=federation(), model="logreg", rounds=6, out=tmp_path, report=False, **settings
    )
    assert 2.99 < summary["epsilon"] <= 3


def test_on_a_users_own_data_the_batches_are_secret():
    data = replace(federation(), is_public=False)
    one, other = (simulate(fs.example_privacy(clip=1, noise=0), data) for _ in range(2))
    assert (one.plan(0).clients == other.plan(0).clients).all()
    assert run(one, 1)[1][0]["train_loss"] != run(other, 1)[1][0]["train_loss"]


def test_it_conforms_and_has_a_gradient_through_rounds():
    fs.check_algorithm(fs.example_privacy(clip=1, noise=1), *linear(), bytes_up=lambda p: 4 * p)
    sim = simulate(fs.example_privacy(clip=1, noise=0.1), differentiable=True)

    def size(rate):
        inputs = jax.tree.map(lambda one: one[0], sim.inputs([0], client_lr=rate))
        return fs.trees.norm(sim.model(sim.round(sim.fixed(), sim.init(), inputs)[0]).params)

    assert float(jax.grad(size)(0.1)) == pytest.approx(float(size(0.11) - size(0.09)) / 0.02, 0.02)


def test_whatever_else_reads_the_examples_is_refused():
    private = fs.example_privacy(clip=1, noise=1)
    with pytest.raises(fs.UsageError, match="without BatchNorm"):
        simulate(private, *normalized()[::-1])
    with pytest.raises(fs.UsageError, match="reads the batch's loss"):
        simulate(private, training=fs.Training(client_optimizer=optax.polyak_sgd))
    curious = fs.Part(
        name="curious", scale=lambda messages, context: messages.metrics["train_loss"]
    )
    with pytest.raises(fs.UsageError, match="reads the clients' metrics"):
        simulate(private + fs.compose(curious))
    with pytest.raises(fs.UsageError, match="A plan of your own"):
        (sim := simulate(private)).step(sim.init(), sim.plan(0))
