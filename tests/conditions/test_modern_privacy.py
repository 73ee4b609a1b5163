"""Adaptive clipping, correlated noise and the PLD accountant, against NumPy and dp-accounting."""

import dp_accounting
import jax
import numpy as np
import pytest
from scipy.linalg import solve_triangular, toeplitz

import fedjax_sim as fs
from fedjax_sim.accounting.privacy import epsilon_after, sensitivity
from fedjax_sim.core import keys
from fedjax_sim.core.guarantee import Correlated
from tests.algos import loops
from tests.algos.loops import sgd
from tests.support import assert_close, batches, federation, matrix, run, simulate

ACCOUNTANTS = {"rdp": dp_accounting.rdp.RdpAccountant, "pld": dp_accounting.pld.PLDAccountant}


def directly(accountant, event, count=1):
    return ACCOUNTANTS[accountant]().compose(event, count).get_epsilon(1e-5)


def sampled(rate, noise):
    return dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))


def normal(round, *labels, shape=()):
    """The standard noise of a seeded run. Only the draw is the product's."""
    key = keys.derive(jax.random.key(0), "round", round, *labels)
    return np.asarray(jax.random.normal(key, shape), float)


def model_noise(round):
    bias, kernel = (
        normal(round, "privacy", 0, shape=(3,)),
        normal(round, "privacy", 1, shape=(6, 3)),
    )
    return np.vstack([kernel, bias])


def deltas(sim, round, w):
    return [sgd(w, batches(sim, round, i)) - w for i in sim.plan(round).clients]


def clipped_sum(updates, clip):
    return sum(u * min(1, clip / np.linalg.norm(u)) for u in updates)


@pytest.mark.slow
def test_the_pld_accountant_is_dp_accountings_and_allows_less_noise():
    sim = simulate(
        fs.privacy(clip=1, noise=1.2, rate=0.3, accountant="pld"), clients_per_round=None
    )
    logged = [one["epsilon"] for one in run(sim, 3)[1]]
    assert logged == pytest.approx([directly("pld", sampled(0.3, 1.2), n) for n in (1, 2, 3)], 1e-9)
    noise = fs.calibrate_noise(epsilon=2, rate=0.05, rounds=20, accountant="pld")
    assert (
        directly("pld", sampled(0.05, noise), 20)
        <= 2
        < directly("pld", sampled(0.05, noise - 0.002), 20)
    )
    assert noise < 0.95 * fs.calibrate_noise(epsilon=2, rate=0.05, rounds=20)


@pytest.mark.slow
def test_an_adaptive_clip_follows_the_noisy_count_and_the_updates_get_more_noise():
    data = federation((3, 5, 9, 4) * 10)
    algorithm = fs.privacy(clip=0.2, noise=1.5, rate=0.5, quantile=0.3, clip_lr=0.4)
    sim = simulate(algorithm, data, clients_per_round=None)
    w, clip = matrix(sim.model(state := sim.init()).params), 0.2
    z_u, m, deviation = (1.5**-2 - (2 * 20 / 20) ** -2) ** -0.5, 20, 20 / 20
    for round in range(4):
        updates = deltas(sim, round, w)
        state, metrics = sim.step(state)
        assert metrics["dp_clip"] == pytest.approx(clip, 1e-5)
        w = w + (clipped_sum(updates, clip) + z_u * clip * model_noise(round)) / m
        bits = np.linalg.norm(updates, axis=(1, 2)) <= clip
        b = 0.5 + (np.sum(bits - 0.5) + deviation * normal(round, "adaptive_clip")) / m
        clip *= np.exp(-0.4 * (b - 0.3))
        assert_close(matrix(sim.model(state).params), w)
        assert 0 < bits.sum() < len(bits)
    assert metrics["epsilon"] == pytest.approx(directly("rdp", sampled(0.5, 1.5), 4))
    assert set(metrics.by_client["bytes_down"]) == {4 * 21 + 4}
    assert set(metrics.by_client["bytes_up"]) == {4 * 21 + 1}


@pytest.mark.slow
def test_the_updates_noise_multiplier_is_1_00504_for_a_cohort_of_100():
    data = federation((1,) * 100)
    algorithm = fs.privacy(clip=1.0, noise=1.0, rate=1, quantile=0.5) + fs.faults(
        "scale", fraction=1, scale=0
    )
    sim = simulate(algorithm, data, clients_per_round=None)
    first, second = (matrix(sim.model(one).params) for one in (sim.init(), run(sim, 1)[0]))
    assert_close(100 * (second - first), 1.00504 * model_noise(0), 2e-5)


@pytest.mark.slow
def test_without_noise_the_clip_tends_to_the_median_norm():
    centres = tuple((float(at),) for at in (1, 2, 3, 5, 8, 13, 21))
    training = fs.Training(client_lr=1.0, server_lr=0.0)
    algorithm = fs.privacy(clip=0.1, noise=0, rate=1, quantile=0.5)
    sim = simulate(
        algorithm, *loops.bowls(centres, (1,) * 7), training=training, clients_per_round=7
    )
    state, history = run(sim, 150)
    norms = np.abs(np.ravel(centres) - sim.model(state).params["y"])
    assert history[-1]["dp_clip"] == pytest.approx(np.median(norms), 0.03)


def encoder(rounds):
    pairs = list(zip(Correlated.THETA, Correlated.OMEGA, strict=True))
    column = [1, *(sum(o * t ** (n - 1) for t, o in pairs) for n in range(1, rounds))]
    return np.tril(toeplitz(column))


def test_blts_sensitivity_is_the_references_and_that_of_its_columns():
    assert encoder(4)[:, 0] == pytest.approx([1, 0.499645, 0.379746, 0.312714], abs=1e-6)
    published = Correlated(noise=1, rate=0.01, min_separation=50, max_participations=2)
    assert sensitivity(published, 100) ** 2 == pytest.approx(6.344532, abs=1e-6)
    for rounds, gap, most in np.random.default_rng(0).integers(1, (60, 12, 6), (30, 3)).tolist():
        own = Correlated(noise=1, rate=0.01, min_separation=gap, max_participations=most)
        columns = encoder(rounds)[:, ::gap][:, :most]
        assert sensitivity(own, rounds) == pytest.approx(np.linalg.norm(columns.sum(axis=1)))


@pytest.mark.slow
@pytest.mark.parametrize("accountant", ACCOUNTANTS)
def test_a_run_with_correlated_noise_is_one_gaussian_event(accountant):
    limits = {"rate": 0.01, "min_separation": 50, "max_participations": 2, "accountant": accountant}
    guarantee = fs.privacy(clip=1, noise=4, correlated=True, **limits).guarantee
    event = dp_accounting.GaussianDpEvent(4 / 6.344532**0.5)
    epsilon = directly(accountant, event)
    assert epsilon_after(guarantee, 100) == pytest.approx(epsilon, 1e-6)
    noise = fs.calibrate_noise(epsilon=epsilon * 1.00001, rounds=100, correlated=True, **limits)
    assert noise == 4


@pytest.mark.slow
def test_correlated_noise_is_a_triangular_solve_and_clients_may_keep_state():
    private = fs.privacy(
        clip=lambda round: 0.3 / (1 + round), noise=0.7, rate=2 / 7, correlated=True
    )
    sim = simulate(private + fs.ditto(), clients_per_round=None)
    fresh = np.array([model_noise(round).ravel() for round in range(6)])
    w = matrix(sim.model(state := sim.init()).params)
    for round, noise in enumerate(solve_triangular(encoder(6), fresh, lower=True)):
        clip = 0.3 / (1 + round)
        w = w + (clipped_sum(deltas(sim, round, w), clip) + 0.7 * clip * noise.reshape(7, 3)) / 2
        state, _ = sim.step(state)
        assert_close(matrix(sim.model(state).params), w)


@pytest.mark.parametrize(("gap", "most"), [(None, None), (2, None), (3, 4)])
def test_the_sampler_keeps_the_limits_on_participation(gap, most):
    limits = {"correlated": True, "min_separation": gap, "max_participations": most}
    algorithm = fs.privacy(clip=1, noise=1, rate=3 / 14, **limits)
    sim = simulate(algorithm, federation((2,) * 14), clients_per_round=None)
    joins = np.array([np.isin(range(14), sim.plan(round).clients) for round in range(40)])
    assert min(np.diff(np.flatnonzero(own)).min() for own in joins.T) == (gap or 4)
    assert set(joins.sum(axis=0)) == {most} if most else set(joins.sum(axis=1)) == {3}
    sim.reseed_privacy(b"lost")  # a run that goes on with a new secret must know who has joined
    assert (sim.plan(9).clients == np.flatnonzero(joins[9])).all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dp_quantile": 0.5}, "cohorts of 3 allow a dp_noise below 0.3"),
        ({"dp_quantile": 0.5, "dp_correlated": True}, "would void the guarantee"),
        ({"dp_clip_lr": 0.5}, "no effect without dp_quantile"),
        ({"dp_min_separation": 2}, "no effect without dp_correlated"),
        ({"dp_correlated": True, "dp_min_separation": 3}, "The most is 2"),
        ({"dp_correlated": True, "dp_max_participations": 1}, "need more than dp_max_part"),
        ({"dp_correlated": True, "sampler": "size"}, "keep its limits on participation"),
        ({"dp_correlated": True, "over_selection": 1.5}, "would void the guarantee"),
        ({"dp_accountant": "pld", "dp_noise": 0.01}, "at least 0.2"),
        ({"dp_unit": "example", "dp_correlated": True}, "is for client-level privacy"),
        ({"dp_unit": "example", "sampler": "oort"}, "steps that follow from the seed"),
        ({"dp_unit": "example", "dp_delta": 0.1}, "30 examples"),
        ({"dp_unit": "example", "algorithm": "feddf"}, "reads them without noise"),
        ({"secure_aggregation": True}, "which a secure sum hides"),
    ],
)
def test_settings_that_void_a_guarantee_or_do_nothing_are_refused(settings, reason, tmp_path):
    usual = {"dp_clip": 1, "dp_noise": 1, "clients_per_round": 3, "rounds": 5, "model": "logreg"}
    with pytest.raises(fs.UsageError, match=reason):
        fs.train(data=federation(), out=tmp_path / "run", **usual | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"dp_correlated": True, "client_dropout": 0.3},
        {"dp_quantile": 0.5, "dp_noise": 0.2},
        {"dp_unit": "example", "secure_aggregation": True, "client_dropout": 0.3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_private_run_resumes_to_the_bit_with_the_same_epsilons(settings, tmp_path):
    usual = {
        "dp_clip": 1,
        "dp_noise": 1,
        "clients_per_round": 3,
        "model": "logreg",
        "report": False,
    }
    for name, lengths in (("whole", [6]), ("parts", [3, 6])):
        for rounds in lengths:
            fs.train(data=federation(), out=tmp_path / name, rounds=rounds, **usual | settings)
    whole, parts = (fs.load_run(tmp_path / name) for name in ("whole", "parts"))
    assert whole.rounds(["epsilon"]) == parts.rounds(["epsilon"])
    assert_close(whole.model(), parts.model(), 0)
    if "dp_correlated" in settings:
        assert {one.stat().st_mode & 0o77 for one in (parts.folder / "checkpoints").iterdir()} == {
            0
        }
