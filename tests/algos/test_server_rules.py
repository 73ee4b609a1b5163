"""The methods that change aggregation: FedGH, the FedOpt family, FedNova and q-FedAvg."""

from functools import partial
from itertools import combinations
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.fedgh import harmonize
from fedjax_sim.core.algorithm import Each
from fedjax_sim.core.plan import by_size
from tests.algos import loops
from tests.algos.formulas import fair_step, harmonized_means, nearest, normalized, project, work
from tests.algos.loops import LR, ROUNDS, Knob, equally, follow, sgd, sizes, vector
from tests.support import (
    SIZES,
    assert_close,
    batches,
    examples,
    gradient,
    matrix,
    run,
    simulate,
    softmax_loss_and_gradient,
)

STAR = tuple((9 * np.cos(a), 9 * np.sin(a), a) for a in np.arange(7) * 2 * np.pi / 7)


def test_fedgh_projects_in_some_order_and_logs_the_share_of_conflicts():
    sim = simulate(fs.fedgh(), *loops.bowls(STAR, SIZES))
    state, shares = sim.init(), []
    for round in range(ROUNDS):
        w, plan = vector(sim.model(state).params), sim.plan(round)
        ys = [sgd(w, batches(sim, round, i), lambda y, z, _: y - z[0]) for i in plan.clients]
        deltas = ys - w
        backward, _ = sim.step(state, fs.Plan(*(column[::-1] for column in plan)))
        state, metrics = sim.step(state)
        step = vector(sim.model(state).params) - w
        assert_close(step, nearest(harmonized_means(deltas, sizes(sim, plan.clients)), step), 1e-4)
        assert_close(sim.model(backward), sim.model(state))
        shares.append(np.mean([np.sum(a * b) < 0 for a, b in combinations(deltas, 2)]))
        assert metrics["conflict_share"] == pytest.approx(shares[-1])
    assert min(shares) > 0

    # Neighbours on the star pull the same way, and then it is FedAvg.
    w, pair = vector(sim.model(sim.init()).params), [3, 4]
    ys = [sgd(w, batches(sim, 0, i), lambda y, z, _: y - z[0]) for i in pair]
    state, metrics = sim.step(sim.init(), fs.Plan(pair, [2, 3], [True] * 2))
    assert metrics["conflict_share"] == 0
    assert_close(vector(sim.model(state).params), loops.by_size(sim)(w, ys, pair))


def test_fedgh_draws_its_visiting_orders_from_the_key():
    (part,), rows = fs.fedgh().parts, np.random.default_rng(0).normal(size=(9, 3)).astype("float32")
    deltas = fs.Uploads(None, 9.0, 9, {}, {}, Each({"y": rows}, np.ones(9), np.arange(9)))
    step = jax.jit(lambda key: part.aggregate(deltas, None, SimpleNamespace(key=key))["y"])
    first, again, other = (step(jax.random.key(seed)) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other, atol=1e-3)


def harmonized(deltas, orders=None):
    deltas = np.array(deltas, "float32")
    orders = np.tile(np.arange(len(deltas)), (len(deltas), 1)) if orders is None else orders
    return np.array(jax.jit(harmonize)(deltas @ deltas.T, orders)) @ deltas


def test_harmonizing_projects_both_of_a_pair_and_leaves_agreeing_or_zero_updates_alone():
    assert_close(harmonized([(1, 0), (-1, 1), (0, 0)]), np.array([(0.5, 0.5), (0, 1), (0, 0)]))
    agreeing = np.array([(1, 0), (1, 1), (0, 2)])
    assert np.array_equal(harmonized(agreeing), agreeing)


def test_harmonizing_follows_its_orders_shortens_updates_and_commutes_with_scaling():
    rng = np.random.default_rng(0)
    deltas, orders = rng.normal(size=(9, 3)), np.array([rng.permutation(9) for _ in range(9)])
    h = harmonized(deltas, orders)
    expected = [project(deltas[i], deltas[order[order != i]]) for i, order in enumerate(orders)]
    assert_close(h, np.array(expected))
    assert (np.linalg.norm(h, axis=1) <= np.linalg.norm(deltas, axis=1) * (1 + 1e-6)).all()
    assert_close(harmonized(-3 * deltas, orders), -3 * h)


def test_fedavgm_accumulates_updates_and_without_momentum_is_fedavg():
    momentum, rate, m = Knob(0.9), Knob(0.5), 0
    sim = simulate(
        fs.fedavgm(momentum=momentum), training=fs.Training(batch_size=4, server_lr=rate)
    )

    def combine(w, ys, clients):
        nonlocal m
        m = 0.9 * m + loops.by_size(sim)(w, ys, clients) - w
        return w + 0.5 * m

    follow(sim, combine=combine)
    momentum.value, rate.value = 0, 1
    follow(sim)


SECOND_MOMENTS = {
    "fedadagrad": lambda v, d, b2: v + d**2,
    "fedadam": lambda v, d, b2: b2 * v + (1 - b2) * d**2,
    "fedyogi": lambda v, d, b2: v - (1 - b2) * d**2 * np.sign(v - d**2),
}


@pytest.mark.parametrize("form", ["paper", "code"])
@pytest.mark.parametrize("name", SECOND_MOMENTS)
def test_the_adaptive_server_optimizers(name, form):
    decays = {} if name == "fedadagrad" else {"b2": 0.7}
    b1, tau = 0.9 if decays else 0, 0.02
    algorithm = getattr(fs, name)(tau=tau, form=form, **decays)
    sim = simulate(algorithm, training=fs.Training(batch_size=4, server_lr=0.1), chunk_size=1)
    m, v, t = 0, tau**2 if form == "paper" else 0, 0

    def combine(w, ys, clients):
        nonlocal m, v, t
        d = loops.by_size(sim)(w, ys, clients) - w
        m, v, t = b1 * m + (1 - b1) * d, SECOND_MOMENTS[name](v, d, 0.7), t + 1
        unbias = np.sqrt(1 - 0.7**t) / (1 - b1**t) if decays and form == "code" else 1
        return w + 0.1 * unbias * m / (np.sqrt(v) + tau)

    def first_from_zero(w, ys, clients):
        """The same for Adam and Yogi, and lr_s * D / (abs(D) + tau) for Adagrad."""
        d = loops.by_size(sim)(w, ys, clients) - w
        return w + 0.1 * d / (np.abs(d) + (tau / np.sqrt(0.3) if decays else tau))

    follow(sim, combine=combine)
    if form == "code":
        follow(sim, combine=first_from_zero, rounds=1)


def test_fednova_normalizes_by_steps_and_leaves_out_clients_that_took_none():
    sim = simulate(fs.fednova())
    _, _, history = follow(sim, combine=partial(normalized, weights=partial(sizes, sim)))
    assert (history[0]["bytes_down"], history[0]["bytes_up"]) == (4 * 21 * 4, 4 * 22 * 4)

    def after(clients, steps):
        state, _ = sim.step(sim.init(), fs.Plan(clients, steps, [True] * len(clients)))
        return matrix(sim.model(state).params)

    w = matrix(sim.model(sim.init()).params)
    assert_close(after([3, 4, 6], [2, 3, 0]), after([3, 4], [2, 3]))
    assert np.array_equal(after([3, 6], [0, 0]), w)
    ys = [sgd(w, batches(sim, 0, i)[:2]) for i in (3, 4, 6)]
    assert_close(after([3, 4, 6], [2, 2, 2]), loops.by_size(sim)(w, ys, [3, 4, 6]))


@pytest.mark.slow
def test_fednova_with_momentum():
    sim = simulate(fs.fednova(), training=fs.Training(batch_size=4, client_momentum=0.9))
    seven = SimpleNamespace(steps=7, training=sim.training, hparams=sim.training.hparams(0))
    (a, _), _ = sim.algorithm.parts[0].finish(None, None, seven)
    assert [a, work(7, momentum=0.9)] == pytest.approx([23.046721] * 2, rel=1e-5)
    combine = partial(normalized, weights=partial(sizes, sim), momentum=0.9)
    follow(sim, lambda w, i, steps: sgd(w, steps, momentum=0.9), combine)


@pytest.mark.slow
def test_fednova_with_fedproxs_term_of_any_strength():
    mu = Knob(0.0)
    sim = simulate(fs.fednova() + fs.fedprox(mu=mu))

    def train(w, i, steps):
        return sgd(w, steps, lambda y, *batch: gradient(y, *batch) + mu.value * (y - w))

    for mu.value in (0, 1e-6, 2, 12):
        follow(sim, train, partial(normalized, weights=partial(sizes, sim), mu=mu.value))


@pytest.mark.slow
def test_fednova_finds_the_true_optimum_where_fedavg_favours_clients_with_more_steps():
    centres, counts = ((4.0, 0.0), (0.0, 4.0), (-1.0, -1.0)), (1, 3, 8)
    # A small client rate is the limit in question, and the server's rate makes up for it.
    training = fs.Training(client_lr=1e-3, server_lr=100, batch_size=1)
    for algorithm, weights in ((fs.fednova(), counts), (fs.fedavg(), np.square(counts))):
        sim = simulate(algorithm, *loops.bowls(centres, counts), training=training, chunk_size=1)
        found = vector(sim.model(run(sim, 20)[0]).params)
        np.testing.assert_allclose(found, np.average(centres, axis=0, weights=weights), atol=0.01)


def test_qfedavg_weights_by_loss_at_any_q_and_q_0_is_fedavg_with_equal_weights():
    q = Knob(0.0)
    sim = simulate(fs.qfedavg(q=q))
    _, _, history = follow(sim, combine=equally)
    assert (history[0]["bytes_down"], history[0]["bytes_up"]) == (4 * 21 * 4, 4 * 22 * 4)
    for q.value in (0.5, 5, 200):  # F^200 is far outside float32
        follow(sim, combine=partial(fair_step, q=q.value), tolerance=1e-3 if q.value > 5 else 1e-4)

    q.value, w, plan = 2, matrix(sim.model(sim.init()).params), sim.plan(0)
    deltas = np.array([sgd(w, batches(sim, 0, i)) - w for i in plan.clients])
    losses = np.array(
        [softmax_loss_and_gradient(w, *examples(sim.data, i))[0] for i in plan.clients]
    )
    step = matrix(sim.model(sim.step(sim.init())[0]).params) - w
    mix = np.linalg.lstsq(deltas.reshape(4, -1).T, step.ravel())[0]
    assert_close(mix / mix.sum(), losses**2 / np.sum(losses**2), 1e-3)
    assert 0 < mix.sum() <= 1
    alone, _ = sim.step(sim.init(), fs.Plan(*(column[:1] for column in plan)))
    damping = 1 + 2 * np.sum(deltas[0] ** 2) / (LR * losses[0])
    assert_close(matrix(sim.model(alone).params) - w, deltas[0] / damping, 1e-4)


def test_qfedavg_samples_in_proportion_to_size_without_replacement():
    assert (fs.qfedavg() + fs.fedprox()).sampler is by_size
    rng = np.random.default_rng(0)
    drawn = np.concatenate([by_size(rng, np.array([1, 3, 6]), 1) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(drawn) / 2000, [0.1, 0.3, 0.6], atol=0.035)
    assert sorted(by_size(rng, np.array([1, 3, 600]), 3)) == [0, 1, 2]
