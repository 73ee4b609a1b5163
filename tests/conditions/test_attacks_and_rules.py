"""The rules that compare whole updates, and the attacks that collude against them."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, special_ortho_group

import fedjax_sim as fs
from fedjax_sim.algos.stages import rules
from tests.algos.loops import follow, sizes
from tests.support import assert_close, federation, simulate, slow

ROOM = 13


def krum_scores(u, f):
    squares = np.sort(((u[:, None] - u) ** 2).sum(axis=2))
    return squares[:, 1 : 1 + max(len(u) - f - 2, 1)].sum(axis=1)


def multi_krum(u, f):
    return u[np.argsort(krum_scores(u, f))[: len(u) - f]].mean(axis=0)


def bulyan(u, f):
    left, picked = list(u), []
    while len(picked) < len(u) - 2 * f:
        picked.append(left.pop(krum_scores(np.array(left), f).argmin()))
    picked = np.array(picked)
    nearest = np.argsort(np.abs(picked - np.median(picked, axis=0)), axis=0)[: len(u) - 4 * f]
    return np.take_along_axis(picked, nearest, axis=0).mean(axis=0)


def geometric_median(u, passes=8):
    v = np.median(u, axis=0)
    for _ in range(passes):
        v = np.average(u, 0, 1 / np.maximum(np.linalg.norm(u - v, axis=1), 1e-6))
    return v


def clipped(u, v, tau=None):
    lengths = np.linalg.norm(u - v, axis=1, keepdims=True)
    return v + np.mean((u - v) * np.minimum(1, (tau or np.median(lengths)) / lengths), axis=0)


@partial(jax.jit, static_argnums=0)
def apply(rule, padded, n, *more):
    return jax.numpy.concatenate(rule([padded[:, :2], padded[:, 2:]], n, *more))


def estimate(rule, u, *more):
    padded = np.concatenate([u, np.full((ROOM - len(u), u.shape[1]), np.nan)]).astype("float32")
    return np.asarray(apply(rule, padded, len(u), *more))


@given(st.integers(0, 99), st.integers(3, ROOM), st.integers(0, 2))
def test_the_rules_match_numpy_whatever_the_padding(seed, n, f):
    u, f = np.random.default_rng(seed).normal(size=(n, 5)), min(f, (n - 3) // 4)
    v = np.linspace(-1, 1, 5, dtype="float32")
    assert_close(estimate(rules.multi_krum, u, f), multi_krum(u, f), 1e-4)
    assert_close(estimate(rules.bulyan, u, f), bulyan(u, f), 1e-4)
    assert_close(estimate(rules.geometric_median, u), geometric_median(u), 1e-4)
    for tau in (None, 0.5):
        found = estimate(rules.centered_clipping, u, [v[:2], v[2:]], tau)
        assert_close(found, clipped(u, v, tau), 1e-4)
    assert np.linalg.norm(found - v) <= 0.5
    for mean in (
        estimate(rules.bulyan, u, 0),
        estimate(rules.centered_clipping, u, [v[:2], v[2:]], 1e9),
    ):
        assert_close(mean, u.mean(axis=0), 1e-4)


def test_the_geometric_median_on_a_line_and_under_a_rotation():
    rng = np.random.default_rng(0)
    line = rng.normal(size=(9, 1)) * np.ones(5)
    assert_close(estimate(rules.geometric_median, line), np.median(line, axis=0), 1e-4)
    u, turn = 3 + rng.normal(size=(ROOM, 5)), special_ortho_group.rvs(5, random_state=0)
    assert_close(estimate(rules.geometric_median, u @ turn), geometric_median(u, 200) @ turn, 1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_one_update_that_is_not_finite_moves_no_rule_far(bad):
    u, zero = np.random.default_rng(0).normal(size=(9, 5)), np.zeros(5, "float32")
    u[3] = bad
    more = {"multi_krum": (1,), "bulyan": (1,), "centered_clipping": ([zero[:2], zero[2:]], None)}
    for name in (*more, "geometric_median"):
        assert np.abs(estimate(getattr(rules, name), u, *more.get(name, ()))).max() < 2


def test_centered_clipping_keeps_its_centre_from_round_to_round():
    sim, v = simulate(fs.robust("centered_clipping", tau=0.05)), 0

    def combine(w, ys, clients):
        nonlocal v
        v = clipped((ys - w).reshape(len(ys), -1), v, 0.05)
        return w + v.reshape(w.shape)

    follow(sim, combine=combine)


@pytest.mark.parametrize(
    ("attack", "rule"), [("alie", "median"), slow("alie", None), slow("ipm", None)]
)
def test_colluding_clients_act_before_the_rule(attack, rule):
    method = fs.faults(attack, fraction=0.3) + (fs.robust(rule) if rule else fs.fedavg())
    sim = simulate(method, federation((3, 5) * 5), clients_per_round=8)
    rows = sim.step(sim.init(), fs.Plan(range(10), [1] * 10, [True] * 10))[1].by_client
    assert rows["faulty"].sum() == 3

    def combine(w, ys, clients):
        u, faulty = ys - w, rows["faulty"][clients] > 0
        mean, f = u[~faulty].mean(axis=0), faulty.sum()
        z = norm.ppf((8 - f - (5 - f)) / (8 - f))
        u[faulty] = mean + z * u[~faulty].std(axis=0, ddof=1) if attack == "alie" else -0.1 * mean
        return w + (np.median(u, axis=0) if rule else np.average(u, 0, sizes(sim, clients)))

    follow(sim, combine=combine)
