"""FedDyn, FedExP, FedLC, FedRS, MimeLite and APFL, against NumPy loops and exact cases."""

from collections import defaultdict

import numpy as np
import pytest

import fedjax_sim as fs
from tests import quadratics
from tests.algos import loops
from tests.algos.loops import LR, cross_entropy, follow, logits, numeric_gradient, sgd
from tests.support import (
    assert_close,
    batches,
    examples,
    gradient,
    matrix,
    run,
    simulate,
    slow,
)


def sharpened(y, x, labels):
    g = gradient(y, x, labels)
    return gradient(y + 0.1 * g / np.linalg.norm(g), x, labels)


@pytest.mark.parametrize(("other", "slope"), [(fs.fedavg, gradient), slow(fs.fedsam, sharpened)])
def test_feddyn_matches_a_numpy_loop_and_h_is_the_mean_of_all_clients(other, slope):
    sim, own, h = simulate(fs.feddyn(alpha=0.5) + other()), defaultdict(float), 0

    def train(w, i, steps):
        y = sgd(w, steps, lambda y, *batch: slope(y, *batch) + 0.5 * (y - w + own[i]))
        own[i] += y - w
        return y

    def combine(w, ys, clients):
        nonlocal h
        h = h + (ys - w).sum(axis=0) / 7
        return ys.mean(axis=0) + h

    state, _, _ = follow(sim, train, combine)
    each = [matrix(sim.client_state(state, i).parts["feddyn"]) for i in range(7)]
    assert_close(matrix(state.server.parts["feddyn"]), np.mean(each, axis=0), 1e-4)


@pytest.mark.slow
def test_feddyn_reaches_the_optimum_with_partial_cohorts_where_fedavg_does_not():
    def error(method):
        training = fs.Training(client_lr=0.2, local_steps=60)
        sim = simulate(method, *quadratics.problem(), training=training, clients_per_round=2)
        return np.abs(sim.model(run(sim, 200)[0]).params["y"] - quadratics.OPTIMUM).max()

    assert error(fs.feddyn(alpha=1.0)) < 1e-3 and error(fs.fedavg()) > 0.1


def test_fedexp_trains_from_its_last_model_and_scores_the_mean_of_two():
    sim = simulate(fs.fedexp(), loops.regrouped(simulate(fs.fedavg()).data, range(0, 71, 10)))
    state, factors = sim.init(), []
    w = first = matrix(sim.model(state).params)
    for round in range(8):
        deltas = np.array([sgd(w, batches(sim, round, i)) - w for i in sim.plan(round).clients])
        mean = deltas.mean(axis=0)
        factors.append(max(1, np.sum(deltas**2) / 4 / (2 * (np.sum(mean**2) + 1e-3))))
        before, w = w, w + factors[-1] * mean
        state, metrics = sim.step(state)
        assert metrics["extrapolation"] == pytest.approx(factors[-1], rel=1e-4)
        assert_close(matrix(sim.model(state).params) - first, (before + w) / 2 - first, 1e-4)
    assert max(factors) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("centres", "factor"), [(np.eye(6), 3), (np.ones((6, 6)), 1)])
def test_fedexp_on_orthogonal_and_on_equal_updates(centres, factor):
    data, task = loops.bowls(tuple(map(tuple, centres)), (1,) * 6)
    sim = simulate(fs.fedexp(eps=0), data, task, clients_per_round=6)
    _, metrics = sim.step(sim.init(fs.Model({"y": np.zeros(6)}, {})))
    assert metrics["extrapolation"] == pytest.approx(factor, rel=1e-5)


@pytest.mark.parametrize(
    ("method", "change"),
    [
        (fs.fedlc(tau=0.7), lambda z, n: z - 0.7 * np.maximum(n, 1e-8) ** -0.25),
        slow(fs.fedrs(alpha=0.3), lambda z, n: z * np.where(n, 1, 0.3)),
        slow(fs.fedlc(tau=0), lambda z, n: z),
        slow(fs.fedrs(alpha=1), lambda z, n: z),
    ],
)
def test_logits_change_by_the_clients_own_counts(method, change):
    sim = simulate(method)

    def train(w, i, steps):
        counts = np.bincount(examples(sim.data, i)[1], minlength=3)

        def slope(y, x, labels):
            return numeric_gradient(
                lambda y: cross_entropy(change(logits(y, x), counts), labels), y
            )

        return sgd(w, steps, slope)

    follow(sim, train)


@pytest.mark.parametrize("momentum", [0.9, slow(0.0)])
def test_mimelite_matches_a_numpy_loop(momentum):
    sim, s = simulate(fs.mimelite(momentum=momentum)), 0

    def combine(w, ys, clients):
        nonlocal s
        whole = [gradient(w, *examples(sim.data, i)) for i in clients]
        s = momentum * s + np.average(whole, 0, loops.sizes(sim, clients))
        return loops.by_size(sim)(w, ys, clients)

    follow(
        sim, lambda w, i, steps: sgd(w, steps, lambda *at: gradient(*at) + momentum * s), combine
    )


@pytest.mark.parametrize(("first", "adaptive"), [(0.4, True), slow(1.0, False)])
def test_apfl_matches_a_numpy_loop_and_leaves_the_global_model_fedavgs(first, adaptive):
    sim, own = simulate(fs.apfl(a=first, adaptive=adaptive), clients_per_round=2), {}

    def train(y, i, steps):
        v, a = own.get(i, (y, first))
        for batch in steps:
            g = gradient(a * v + (1 - a) * y, *batch)
            v, a = v - LR * a * g, np.clip(a - adaptive * LR * np.sum((v - y) * g), 0, 1)
            y = y - LR * gradient(y, *batch)
        own[i] = v, a
        return y

    state, w, _ = follow(sim, train)
    assert own.keys() == loops.visitors(sim, loops.ROUNDS)
    assert any(a != first for _, a in own.values()) == adaptive
    for i in range(7):
        v, a = own.get(i, (w, 0))
        assert_close(matrix(sim.model(state, i).params), a * v + (1 - a) * w)
