from dataclasses import replace
from functools import cache
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import expit, logsumexp, softmax

import fedjax_sim as fs
from fedjax_sim.algos.fcfl import fcfl
from fedjax_sim.algos.fcfl_directions import min_max_weight, pareto_weights, smooth_max_weights
from fedjax_sim.records.migration import migrated
from fedjax_sim.runs.settings.build import make_simulation
from fedjax_sim.runs.settings.config import RunConfig
from tests.support import assert_close, matrix, run, simulate

SIZES, FEATURES = (24, 40, 300), 4  # the last client needs several microbatches


@cache
def federation():
    """Clients whose features and labels depend on the group."""
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(len(SIZES)), SIZES)
    group = rng.random(len(owners)) < 0.6
    x = rng.normal(size=(len(owners), FEATURES)) + 0.5 * rng.normal(size=(3, FEATURES))[owners]
    x[:, 0] += group
    y = x @ [1, -1, 0.5, 0] + rng.normal(size=len(x)) > 0
    return fs.FederatedData.from_arrays(x, y, owners, sensitive=group.astype(int))


def simulation(algorithm, data=None, training=None, **options):
    data = data or federation()
    task, training = fs.make_task("logreg", data, "binary"), training or fs.Training(client_lr=0.1)
    options = {"clients_per_round": None} | options
    return simulate(algorithm, data, task, training=training, **options)


def by_hand(w, client, disparity):
    """L_i, D_i, their gradients, and the hard disparity."""
    own = federation().splits["train"].client(client)
    x, y = np.column_stack([own["x"], np.ones(len(own["y"]))]), own["y"]
    counted = y == 1 if disparity == "eo" else np.ones(len(y), bool)
    z, one, zero = x @ w, counted & (own["sensitive"] == 1), counted & (own["sensitive"] == 0)

    def gap(values):
        return values[one].mean(axis=0) - values[zero].mean(axis=0)

    soft = expit(10 * z)
    slope = np.sign(gap(soft)) * gap((10 * soft * (1 - soft))[:, None] * x)
    loss = np.mean(np.logaddexp(0, z) - y * z)
    return loss, abs(gap(soft)), x.T @ (expit(z) - y) / len(y), slope, gap(z >= 0)


def stage1_by_solver(gl, gg, feasible):
    both = np.array([gl, gg])
    limits = {} if feasible else {"A_ub": [-both @ gl], "b_ub": [0]}
    return linprog(-both @ (gl if feasible else gg), A_eq=[[1, 1]], b_eq=[1], **limits).x


def stage2_by_vertices(vectors):
    """The best of all the points at which enough constraints meet."""
    count, gram = len(vectors), vectors @ vectors.T
    faces, corners = np.vstack([np.eye(count), gram]), []
    for chosen in combinations(faces, count - 1):
        system = np.vstack([np.ones(count), *chosen])
        if np.linalg.cond(system) < 1e12:
            corners.append(np.linalg.solve(system, np.eye(count)[0]))
    allowed = [alpha for alpha in corners if (faces @ alpha).min() > -1e-12]
    return max(allowed, key=lambda alpha: gram[:-1].mean(axis=0) @ alpha)


@pytest.mark.parametrize(
    ("disparity", "eps", "decay", "keep_feasible"),
    [
        ("dp", (0.45, 0.4, 0.22), None, False),
        ("eo", lambda round: 0.9 if round % 6 == 2 else 0.05, 0.01, True),
    ],
)
def test_both_stages_match_a_numpy_loop(disparity, eps, decay, keep_feasible):
    algorithm = fcfl(eps=eps, disparity=disparity, stage1_rounds=12, keep_feasible=keep_feasible)
    sim = simulation(algorithm, training=fs.Training(client_lr=0.1, weight_decay=decay))
    state, t, cases, kept = sim.init(), np.full(2, 0.5), set(), None
    for round in range(24):
        # From the simulation's own model: rounding would grow at the kinks of a min-max.
        w = matrix(state.server.params)[:, 0]
        found = (by_hand(w, client, disparity) for client in range(3))
        losses, gaps, loss_grads, gap_grads, hard = map(np.array, zip(*found, strict=True))
        excess = gaps - (eps(round) if callable(eps) else eps)
        feasible = excess.max() <= 0
        gl, gg = softmax(losses / t[0]) @ loss_grads, softmax(excess / t[1]) @ gap_grads
        if round < 12:
            d = stage1_by_solver(gl, gg, feasible) @ [gl, gg]
            assert d @ gl > -1e-9
            t = np.where((t > 1e-4) & (0.1 * np.linalg.norm([gl, gg], axis=1) <= t), t / 100, t)
        else:
            vectors = np.vstack([loss_grads, gg * (not feasible)])
            d = stage2_by_vertices(vectors) @ vectors
        cases.add((round < 12, feasible))
        state, metrics = sim.step(state)
        new = matrix(state.server.params)[:, 0]
        assert (w - new) / 0.1 == pytest.approx(d + (decay or 1e-4) * w, abs=1e-5)
        kept = w if feasible and keep_feasible else kept
        assert np.array_equal(matrix(sim.model(state).params)[:, 0], new if kept is None else kept)
        assert_close(state.server.temperatures, t)
        assert_close(metrics.by_client["soft_disparity"], gaps)
        assert_close(metrics.by_client["hard_disparity"], hard)
        names = ("stage", "max_train_loss", "max_soft_disparity", "max_budget_excess")
        expected = [1 + (round >= 12), losses.max(), gaps.max(), excess.max()]
        assert [metrics[name] for name in names] == pytest.approx(expected, abs=1e-5)
    assert len(cases) == 4, cases  # each stage, within and beyond the budget
    assert metrics["bytes_down"] == 3 * 4 * (FEATURES + 1)
    assert metrics["bytes_up"] == 3 * 4 * (2 * (FEATURES + 1) + 2)


@pytest.mark.parametrize("t", [0.5, 0.005, 0.00005])
def test_the_weights_are_the_gradient_of_a_maximum_that_is_within_t_ln_n(t):
    values = (0.7 + t * np.array([0, 1, -2, 0.5])).astype("float32")
    weights = np.array(smooth_max_weights(values, t), float)
    # smax(v) is the largest weights . v + t * entropy, and only its gradient attains it.
    smax = weights @ (values - values.max()) - t * weights @ np.log(weights)
    assert smax == pytest.approx(t * logsumexp((values - values.max()) / t), rel=1e-5)
    assert 0 <= smax <= t * np.log(4)


def test_the_closed_form_of_stage_1_matches_a_solver():
    pairs = np.random.default_rng(0).normal(size=(100, 2, 3)) * [[1], [1.5]]
    grams = pairs @ pairs.swapaxes(1, 2)
    for feasible in (True, False):
        found = np.array(jax.jit(jax.vmap(min_max_weight, (0, None)))(grams, feasible))
        assert found == pytest.approx([stage1_by_solver(*p, feasible)[0] for p in pairs], abs=1e-5)
        assert (found * grams[:, 0, 0] + (1 - found) * grams[:, 0, 1]).min() > -1e-5


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_stage_2_finds_the_best_direction_that_harms_nobody(scale):
    rng = np.random.default_rng(0)
    for count in (2, 3, 4, 5) * 5:
        vectors = rng.normal(size=(count, 8))
        assert pareto_weights(scale * vectors) == pytest.approx(stage2_by_vertices(vectors))
    many = rng.normal(0.3, size=(61, 100))
    d = pareto_weights(scale * many) @ many
    assert (many @ d).min() > -1e-6 and d @ many[:-1].mean(axis=0) > 1
    stuck = rng.normal(size=(30, 3))  # they surround the origin
    assert pareto_weights(scale * stuck) @ stuck == pytest.approx(0, abs=1e-6)
    assert np.isfinite(pareto_weights(np.zeros((3, 2)))).all()


@pytest.mark.slow
def test_the_authors_toy_problem_reaches_its_exact_optima():
    u, budget = np.full(20, 20**-0.5), [0.0]

    def logits(params, x):
        """Group 1's soft prediction is the constraint. Group 0's is zero, and carries the loss."""
        near, far = (jnp.sum(jnp.square(params["x"] + sign * u)) for sign in (-1, 1))
        return jnp.where(x[:, 0] == 1, jnp.log(jnp.expm1(far)) / 10, jnp.exp(-near) - 4)

    def loss(logit, examples):
        return jnp.where(examples["sensitive"] == 0, 2 * (-3 - logit), 0)

    data = fs.FederatedData.from_arrays([[0.0], [1.0]], [0, 1], [0, 0], sensitive=[0, 1])
    # The authors' start, beyond every budget. The loss never rises, so it must start high enough.
    model = fs.Function(lambda key: {"x": np.tile(np.float32([0.3, -0.3]), 10)}, logits)
    task = fs.make_task(model, data, "binary", loss=loss)
    training = fs.Training(client_lr=0.03, weight_decay=0)
    sim = simulate(fcfl(eps=lambda round: budget[0]), data, task, training=training)
    one_step = 0.03 * 2 / np.e  # the most it can overshoot: the rate times the largest |gradient|^2
    for budget[0] in (0.2, 0.4, 0.6, 0.8):
        last = run(sim, 600)[1][-1]
        optimum = 1 - np.exp(-((2 - np.sqrt(-np.log(1 - budget[0]))) ** 2))
        assert last["max_train_loss"] == pytest.approx(optimum, abs=one_step)
        assert last["max_soft_disparity"] == pytest.approx(budget[0], abs=one_step)


def test_without_a_budget_stage_1_follows_the_worst_loss():
    sim = simulation(fcfl(eps=None))
    w = matrix(sim.model(sim.init()).params)[:, 0]
    losses, _, grads, *_ = zip(*(by_hand(w, i, "dp") for i in range(3)), strict=True)
    expected = w - 0.1 * (softmax(np.array(losses) / 0.5) @ grads + 1e-4 * w)
    assert_close(matrix(sim.model(run(sim, 1)[0]).params)[:, 0], expected)


def test_a_run_ends_within_its_budget_or_says_that_no_model_was(tmp_path, caplog):
    sim = simulation(fcfl(eps=0.2), training=fs.Training(client_lr=1.0))
    start = {"head/kernel": np.zeros((FEATURES, 1)), "head/bias": np.zeros(1)}
    summary = fs.train(sim, rounds=2, init_from=fs.Model(start, {}), out=tmp_path / "fair")
    run = fs.load_run(tmp_path / "fair", simulation=sim)
    assert run.rounds()["max_budget_excess"][-1].as_py() > 0  # training has left the budget
    w = matrix(run.model().params)[:, 0]
    assert summary["feasible"] == 1 and max(by_hand(w, i, "dp")[1] for i in range(3)) <= 0.2
    assert "budgets" not in caplog.text

    start["head/kernel"] = np.eye(FEATURES, 1) * 9
    summary = fs.train(sim, rounds=2, init_from=fs.Model(start, {}), out=tmp_path / "unfair")
    assert summary["feasible"] == 0 and "no model within its budgets" in caplog.text


def test_a_folder_of_format_1_keeps_its_last_model():
    defaults = migrated({"settings": {"dataset": "adult"}}, {})["defaults"]
    config = RunConfig.from_settings({"data": federation(), "task": "binary", "algorithm": "fcfl"})
    sim = make_simulation(config.with_defaults(defaults))
    state = sim.init()
    state.server.kept["head/bias"] += 1
    state = replace(state, server=state.server._replace(kept_round=jnp.array(0)))
    assert_close(sim.model(state).params, state.server.params, 0)


def with_fields(change):
    train = federation().splits["train"]
    return replace(
        federation(), splits={"train": replace(train, fields=change(dict(train.fields)))}
    )


def test_a_client_with_an_empty_group_is_refused():
    def positives_in_group_1(fields):
        own = np.repeat([0, 1, 0], SIZES) * fields["y"]
        return fields | {"sensitive": fields["sensitive"] | own}

    data = with_fields(positives_in_group_1)
    simulation(fcfl(disparity="dp"), data)
    with pytest.raises(fs.UsageError, match=r"Client '1' has no .* label 1 .* group 0"):
        simulation(fcfl(disparity="eo"), data)
    for change, message in (
        (lambda f: f | {"sensitive": 0 * f["y"]}, "Client '0' has no training example in .* 1"),
        (lambda f: f | {"sensitive": 2 * f["y"]}, "two groups, 0 and 1"),
        (lambda f: {"x": f["x"], "y": f["y"]}, "--sensitive_column"),
    ):
        with pytest.raises(fs.UsageError, match=message):
            simulation(fcfl(), with_fields(change))


def test_wrong_settings_are_refused():
    for settings, message in (
        ({"eps": -0.1}, "eps must be"),
        ({"eps": (0.1, 0.1)}, "2 budgets for 3 clients"),
        ({"eps": (0.1, None, 0.1)}, "must be numbers"),
        ({"disparity": "odds"}, "Unknown disparity"),
    ):
        with pytest.raises(fs.UsageError, match=message):
            simulation(fcfl(**settings))
    with pytest.raises(fs.UsageError, match="takes no client_momentum"):
        simulation(fcfl(), training=fs.Training(client_momentum=0.9))
    with pytest.raises(fs.UsageError, match="needs the task 'binary'"):
        simulate(fcfl(), federation())
    with pytest.raises(fs.UsageError, match="needs all 3 clients"):
        simulation(fcfl(), clients_per_round=2)


@pytest.mark.slow
def test_on_adult_it_matches_the_official_accuracies_within_its_budget(real_data):
    data = fs.load_data("adult", real_data / "adult", variant="fcfl", sensitive_column="race")
    sim = simulation(fcfl(eps=0.05), data, fs.Training(client_lr=0.03))
    state, _ = run(sim, 2300)
    assert sim.evaluate(state).by_client["accuracy"] == pytest.approx([0.729, 0.820], abs=0.02)
    w = matrix(sim.model(state).params)[:, 0]
    for own in map(data.splits["train"].client, range(2)):
        soft, white = expit(10 * (own["x"] @ w[:-1] + w[-1])), own["sensitive"] == 1
        assert abs(soft[white].mean() - soft[~white].mean()) <= 0.05 + 1e-6  # float32 rounding
