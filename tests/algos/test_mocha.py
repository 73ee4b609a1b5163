from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.linalg import sqrtm
from scipy.optimize import minimize

import fedjax_sim as fs
from fedjax_sim.algos.mocha import mocha, task_covariance
from fedjax_sim.core import keys
from fedjax_sim.data.federated import Split
from tests import support
from tests.support import FEATURES, SIZES, assert_close, examples, run, simulate

DATA = support.federation(classes=2)
N, LAMBDA = len(SIZES), 0.1


def simulation(algorithm, data=DATA, model="logreg", **options):
    options.setdefault("clients_per_round", None)
    return simulate(algorithm, data, fs.make_task(model, data, "binary"), **options)


@cache
def signed(client):
    """A client's rows y * [x, 1]."""
    x, y = examples(DATA, client)
    return (2.0 * y[:, None] - 1) * np.column_stack([x, np.ones(len(x))])


def models(sim, state):
    rows = state.server.w
    return np.hstack([rows["head/kernel"][..., 0], rows["head/bias"]]).astype(float)


def by_client(sim, state):
    return np.split(sim.example_state(state).astype(float), np.cumsum(SIZES)[:-1])


def objectives(a, sigma):
    """The primal as the paper writes it, with an inverse, and the dual."""
    v = np.array([own @ signed(i) / len(own) for i, own in enumerate(a)])
    w = sigma @ v / LAMBDA
    hinge = sum(np.maximum(1 - signed(i) @ w[i], 0).mean() for i in range(N))
    primal = hinge + LAMBDA / 2 * np.trace(w.T @ np.linalg.solve(sigma, w))
    return primal, sum(own.mean() for own in a) - np.trace(v.T @ sigma @ v) / (2 * LAMBDA)


@cache
def unreliable():
    return simulation(mocha(lambda_=LAMBDA, f=(0.1, 1.5), block=3, dropout=0.3), chunk_size=3)


@cache
def frozen():
    return simulation(mocha(lambda_=LAMBDA, f=1, block=None))


def test_models_duals_and_objectives_match_a_numpy_loop_with_stragglers_and_dropped_clients():
    sim, sigma, safety = unreliable(), np.eye(N) / N, 1
    state, v, a = sim.init(), np.zeros((N, FEATURES + 1)), [np.zeros(n) for n in SIZES]
    for round in range(8):
        plan, w, (primal, dual) = sim.plan(round), sigma @ v / LAMBDA, objectives(a, sigma)
        for i, steps in zip(plan.clients[plan.delivered], plan.steps[plan.delivered], strict=True):
            n, s, u = SIZES[i], safety * sigma[i, i] / LAMBDA, 0
            epochs = np.array([[i, i], [0, 1], [n, n]])
            for j in keys.shuffles(sim.seed, round, "train", *epochs)[:steps]:
                row = signed(i)[j]
                new = np.clip(a[i][j] + n * (1 - row @ (w[i] + s * u)) / (s * row @ row), 0, 1)
                u, a[i][j] = u + (new - a[i][j]) * row / n, new
            v[i] += u
        w = sigma @ v / LAMBDA
        if round % 3 == 2:
            left, singular, _ = np.linalg.svd(w)
            sigma = left * np.maximum(singular, 1e-7**0.5) @ left.T
            sigma /= np.trace(sigma)
            safety = (np.abs(sigma).sum(axis=1) / sigma.diagonal()).max()
        state, metrics = sim.step(state)
        assert_close(models(sim, state), w, 1e-4)
        assert_close(sim.example_state(state), np.concatenate(a), 1e-4)
        assert_close(state.server.sigma, sigma, 1e-4)
        expected = [primal, dual, primal - dual, 1 - dual / primal]
        names = ("primal", "dual", "duality_gap", "relative_duality_gap")
        assert [metrics[name] for name in names] == pytest.approx(expected, rel=1e-3, abs=1e-6)
        assert metrics["bytes_down"] == N * 4 * (FEATURES + 1 + 1)
        assert metrics["bytes_up"] == plan.delivered.sum() * 4 * (FEATURES + 1)
        assert metrics["local_steps"] == plan.steps.sum()
    for i, accuracy in enumerate(sim.evaluate(state).by_client["accuracy"]):
        x, y = examples(DATA, i, "test")
        assert accuracy == np.mean((x @ w[i, :-1] + w[i, -1] >= 0) == y)


def test_plans_draw_work_and_dropout_for_each_client_and_round():
    plans = [unreliable().plan(round) for round in range(500)]
    steps = np.array([plan.steps for plan in plans])
    assert (steps[:, -1].min(), steps[:, -1].max()) == (3, 44)  # floor(30 * U(0.1, 1.5))
    assert steps.min() == 1 and abs(np.corrcoef(steps[:, -1], steps[:, -2])[0, 1]) < 0.15
    assert np.mean([plan.delivered for plan in plans]) == pytest.approx(0.7, abs=0.03)
    assert simulation(mocha(f=0.5)).plan(0).steps.tolist() == [1, 1, 2, 3, 6, 6, 15]


@pytest.mark.slow
def test_the_dual_never_falls_and_stays_below_the_primal_whoever_drops_out():
    sim, rng = frozen(), np.random.default_rng(0)
    state = sim.init()
    # Coupled tasks, where adding up the clients' steps is safe only because of sigma'.
    sigma, safety = task_covariance(rng.normal(2, size=(N, 10)).astype("float32"))
    state = replace(state, server=state.server._replace(sigma=sigma, safety=safety))
    found = []
    for round in range(40):
        plan = sim.plan(round)._replace(delivered=rng.permutation(N) < 4)
        state, _ = sim.step(state, plan)
        found.append(objectives(by_client(sim, state), sigma.astype(float)))
    primal, dual = np.transpose(found)
    assert np.diff(dual).min() > -1e-6 and dual[-1] > dual[0] and (primal >= dual).all()


@pytest.mark.slow
def test_a_frozen_covariance_gives_independent_svms_and_the_gap_closes():
    sim = frozen()
    state, history = run(sim, 200)
    assert abs(history[-1]["relative_duality_gap"]) < 1e-4
    for i, found in enumerate(models(sim, state)):
        rows, d = signed(i), FEATURES + 1
        exact = minimize(  # the primal, with a slack for each example
            lambda z, d=d: z[d:].mean() + LAMBDA * N / 2 * z[:d] @ z[:d],
            np.ones(d + len(rows)),
            bounds=[(None, None)] * d + [(0, None)] * len(rows),
            constraints={"type": "ineq", "fun": lambda z, r=rows, d=d: r @ z[:d] + z[d:] - 1},
            tol=1e-12,
        )
        assert_close(found, exact.x[:d], 1e-2)


def test_a_partial_cohort_reports_no_objectives_and_leaves_the_others_duals():
    sim = frozen()
    state, metrics = sim.step(sim.init(), fs.Plan([1, 3, 4, 5], [3, 7, 12, 13], [True] * 4))
    assert np.isnan(metrics["duality_gap"])
    assert [i for i, own in enumerate(by_client(sim, state)) if own.any()] == [1, 3, 4, 5]


@pytest.mark.parametrize("features", [3, 12])
def test_the_learned_covariance(features):
    w = np.random.default_rng(0).normal(size=(5, features))
    sigma, safety = task_covariance(w)
    assert np.array_equal(sigma, sigma.T) and np.trace(sigma) == pytest.approx(1)
    assert np.linalg.eigvalsh(sigma).min() > 1e-5
    # sigma' is what makes the diagonal an upper bound of the whole.
    assert safety >= 1 and np.linalg.eigvalsh(safety * np.diag(sigma.diagonal()) - sigma).min() > 0
    if features >= 5:
        assert_close(sigma, sqrtm(w @ w.T) / np.linalg.norm(w, "nuc"), 1e-10)
        penalty = np.trace(w.T @ np.linalg.solve(sigma, w))
        assert penalty == pytest.approx(np.linalg.norm(w, "nuc") ** 2)


@pytest.mark.slow
def test_no_intercept_a_zero_example_and_a_held_out_client():
    def split(x, y, sizes):
        return Split({"x": np.array(x, "float32"), "y": np.array(y)}, np.cumsum([0, *sizes]))

    splits = {
        "train": split([[0, 0], [2, 0], [0, 1]], [0, 1, 0], [2, 1, 0]),
        "test": split([[1, 1]], [1], [0, 0, 1]),
    }
    data = fs.FederatedData(np.array(["a", "b", "new"]), splits, num_classes=2)
    linear = fs.Function(lambda key: {"w": np.ones(2, "float32")}, lambda p, x: x @ p["w"])
    sim = simulation(mocha(lambda_=LAMBDA, f=1, block=None), data, linear)
    state, history = run(sim, 2)
    found = [sim.model(state, i).params["w"] for i in range(3)]
    assert_close(
        np.array(found), np.array([[0.5, 0], [0, -1], [0.25, -0.5]])
    )  # each margin is exactly 1
    assert history[-1]["duality_gap"] == pytest.approx(0, abs=1e-6)
    assert (history[0]["bytes_down"], history[0]["bytes_up"]) == (2 * 4 * 3, 2 * 4 * 2)


@pytest.mark.parametrize(
    "settings",
    [{"lambda_": 0}, {"lambda_": None}, {"f": 0}, {"f": (1, 0.1)}, {"f": (1, 2, 3)}, {"block": 0}],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(fs.UsageError, match=next(iter(settings)).rstrip("_")):
        mocha(**settings)


def test_other_tasks_and_models_are_refused():
    with pytest.raises(fs.UsageError, match="need the task 'binary'"):
        simulate(mocha(), DATA)
    with pytest.raises(fs.UsageError, match="weight_decay would have no effect"):
        simulation(mocha(), training=fs.Training(weight_decay=0.1))
    for model in ("mlp", "leaf_logreg"):
        with pytest.raises(fs.UsageError, match="linear in its parameters"):
            simulation(mocha(), model=model)


@pytest.mark.slow
def test_the_gap_closes_on_the_authors_data(real_data):
    cells = loadmat(real_data / "multitask" / "small.mat")
    tasks = zip(cells["X"].ravel(), cells["Y"].ravel(), strict=True)
    data = fs.FederatedData.from_clients(
        {i: {"x": x, "y": y.ravel() > 0} for i, (x, y) in enumerate(tasks)}
    )
    state, history = run(simulation(mocha(lambda_=0.1), data), 1000)
    assert abs(history[-1]["relative_duality_gap"]) < 1e-3
    assert state.server.safety > 1  # the tasks have become coupled
