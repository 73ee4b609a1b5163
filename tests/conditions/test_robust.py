"""Robust rules and faulty clients, against NumPy."""

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
import scipy.stats

import fedjax_sim as fs
from fedjax_sim.algos.stages.rules import krum, trimmed_mean
from tests.algos import loops
from tests.support import CLASSES, SIZES, federation, matrix, run, simulate


def plain_krum(rows, faulty):
    distances = np.sort(((rows[:, None] - rows) ** 2).reshape(len(rows), len(rows), -1).sum(2))
    return distances[:, 1 : 1 + max(len(rows) - faulty - 2, 1)].sum(axis=1).argmin()


@pytest.mark.parametrize("slots", [9, 70])  # it counts ranks in the one, and sorts in the other
def test_the_rules_ignore_padding_and_survive_ties_and_values_that_are_not_finite(slots):
    rng = np.random.default_rng(0)
    rows = rng.integers(-3, 4, (slots, 4, 5)).astype("float32")
    spread = rng.normal(size=rows.shape).astype("float32")
    mean, choose = jax.jit(trimmed_mean), jax.jit(krum)
    for n in range(1, 10):
        np.testing.assert_allclose(mean(rows, n, (n - 1) // 2), np.median(rows[:n], axis=0))
        expected = scipy.stats.trim_mean(rows[:n], 0.3)
        np.testing.assert_allclose(mean(rows, n, int(0.3 * n)), expected, atol=1e-6)
        assert choose([spread[:, :1], spread[:, 1:]], n, n // 4) == plain_krum(spread[:n], n // 4)
    huge = spread.copy()
    spread[:2], huge[:2] = np.array([np.nan, -np.inf])[:, None, None], [[[1e9]], [[-1e9]]]
    np.testing.assert_allclose(mean(spread, 9, 2), mean(huge, 9, 2), atol=1e-6)
    assert choose([spread[:, :1], spread[:, 1:]], 9, 2) == plain_krum(huge[:9], 2)


def faulty_clients(sim):
    everyone = np.arange(len(SIZES))
    _, metrics = sim.step(sim.init(), fs.Plan(everyone, 0 * everyone, everyone >= 0))
    return set(np.flatnonzero(metrics.by_client["faulty"]).tolist())


@pytest.mark.parametrize(
    ("rule", "combine"),
    [
        (fs.robust("median"), lambda ys: np.median(ys, axis=0)),
        (fs.robust("trimmed_mean", trim=0.3), lambda ys: scipy.stats.trim_mean(ys, 0.3)),
        (fs.robust("krum", trim=0.3), lambda ys: ys[plain_krum(ys, 2)]),
    ],
    ids=["median", "trimmed_mean", "krum"],
)
def test_a_rule_on_flipped_scaled_updates_follows_a_numpy_loop(rule, combine):
    sim = simulate(rule + fs.faults("flip", fraction=0.3, scale=5), clients_per_round=7)
    faulty = faulty_clients(sim)
    assert len(faulty) == 2

    def train(w, client, steps):
        return w + (loops.sgd(w, steps) - w) * (-5 if client in faulty else 1)

    loops.follow(sim, train, lambda w, ys, clients: combine(ys))


@pytest.mark.slow
def test_a_client_that_diverges_ends_a_run_only_if_nothing_bounds_it():
    def diverging(clients):
        def start(local):
            return fs.trees.scale(jax.numpy.where(local.index < clients, np.nan, 1), local.params)

        return fs.compose(fs.Part(name="diverging", start=start))

    def first_round(algorithm):
        return run(simulate(algorithm, clients_per_round=7), 1)[1][0]

    for bound in (fs.robust("median"), fs.privacy(clip=1.0, noise=1.0, rate=1)):
        losses = first_round(diverging(2) + bound).by_client["train_loss"]
        assert np.isnan(losses).tolist() == [True] * 2 + [False] * 5
    with pytest.raises(fs.DivergedError):
        first_round(diverging(4) + fs.robust("median"))


def test_a_median_takes_whole_numbers_too():
    def signs(delta, local):
        return delta | {"head/bias": jax.numpy.sign(delta["head/bias"]).astype("int8")}

    def train(w, client, steps):
        delta = loops.sgd(w, steps) - w
        return w + np.vstack([delta[:-1], np.sign(delta[-1])])

    sim = simulate(fs.robust("median") + fs.compose(fs.Part(name="signs", delta=signs)))
    loops.follow(sim, train, lambda w, ys, clients: np.median(ys, axis=0), rounds=2)


def test_simulating_a_fault_costs_the_clients_nothing():
    def flops(algorithm):
        return simulate(algorithm).engine.shapes.costs.flops([np.array([2])], [np.array([7])])

    assert flops(fs.faults("noise", scale=1)) == flops(fs.faults("labels")) == flops(fs.fedavg())


def test_flipped_labels_follow_a_numpy_loop_and_a_larger_share_includes_a_smaller_one():
    fraction = loops.Knob(0.3)
    sim = simulate(fs.faults("labels", fraction=fraction))
    few, fraction.value = faulty_clients(sim), 0.6
    faulty = faulty_clients(sim)
    assert few < faulty and len(faulty) == 4

    def train(w, client, steps):
        return loops.sgd(w, [(x, CLASSES - 1 - y if client in faulty else y) for x, y in steps])

    loops.follow(sim, train)


@pytest.mark.slow
def test_noise_has_its_deviation():
    sim = simulate(fs.faults("noise", fraction=1, scale=3.0))
    first, idle = sim.init(), fs.Plan(np.array([2]), np.array([0]), np.array([True]))
    states = [sim.step(replace(first, round=round), idle)[0] for round in range(100)]
    sent = [matrix(sim.model(s).params) - matrix(sim.model(first).params) for s in states]
    assert np.sqrt(np.var(sent, axis=0, ddof=1).mean()) == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_cohorts_of_many_sizes_share_the_compilations_of_a_median():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=2)  # one chunk, or two
    def scale(uploads, context):
        return 1.0

    count = fs.Part(name="count", scale=scale)
    options = {"sampler": "poisson", "fleet": fs.Fleet(dropout=0.3), "chunk_size": 4}
    sim = simulate(fs.robust("median") + fs.compose(count), **options)

    def median(w, ys, clients):
        arrived = ys[sim.plan(next(rounds)).delivered]
        return np.median(arrived, axis=0) if len(arrived) else w

    rounds = iter(range(20))
    _, _, history = loops.follow(sim, combine=median, rounds=20)
    assert len({m["delivered"] for m in history}) >= 5


def test_a_diagnostic_beside_a_rule_sees_no_padding():
    def rows(deltas, own, change, context):
        return {"rows": len(deltas.each.weights)}

    counting = fs.compose(fs.Part(name="counting", metrics=rows, needs_each=True))
    sim = simulate(fs.robust("median") + counting)
    plan = sim.plan(0)._replace(delivered=np.array([True, False, True, True]))
    assert sim.step(sim.init(), plan)[1]["rows"] == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fs.robust("mean"), "Did you mean 'median'"),
        (lambda: fs.robust("median", trim=0.1), "no effect on the median"),
        (lambda: fs.robust("krum", trim=0.5), "below 0.5"),
        (lambda: fs.faults("flipped"), "Did you mean 'flip'"),
        (lambda: fs.faults("flip", fraction=20), "fault_fraction must be"),
        (lambda: fs.faults("flip", seed=None), "seed must be"),
        (lambda: fs.faults("noise"), "needs a fault_scale"),
        (lambda: fs.faults("labels", scale=2), "no effect on flipped labels"),
        (lambda: fs.faults("labels") + fs.faults("flip"), "faults stage is given twice"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(fs.UsageError, match=message):
        build()


def test_quantities_cannot_be_flipped():
    task = replace(fs.make_task("logreg", federation()), kind="regression")
    with pytest.raises(fs.UsageError, match="Only classes can be flipped"):
        run(simulate(fs.faults("labels"), task=task), 0)
