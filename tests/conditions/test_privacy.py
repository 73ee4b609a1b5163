"""DP-FedAvg against its formulas, its accountant, and all that would void its guarantee."""

import math
from dataclasses import replace
from functools import cache

import dp_accounting
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.accounting.privacy import _divergences
from tests.algos import loops
from tests.support import SIZES, assert_close, batches, federation, matrix, run, simulate

N = len(SIZES)


def private(method=None, **settings):
    stage = fs.privacy(**{"clip": 1.0, "noise": 1.0, "rate": 0.3} | settings)
    return stage if method is None else method + stage


def simulate_private(algorithm, *args, **options):
    return simulate(algorithm, *args, **{"clients_per_round": None} | options)


@cache
def compiled():
    return simulate_private(private())


def variant(**settings):
    """Another clip or noise on one compilation."""
    return compiled().variant(private(**settings), compiled().training, 0)


def accountant(rate, noise, rounds):
    one = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.rdp.RdpAccountant().compose(one, rounds)


def test_no_noise_everyone_and_a_huge_clip_is_uniformly_weighted_fedavg():
    sim = simulate_private(private(clip=1e9, noise=0, rate=1))
    _, _, history = loops.follow(sim, combine=loops.equally)
    assert [(m["clients"], m["epsilon"]) for m in history] == [(N, math.inf)] * loops.ROUNDS


def test_updates_are_clipped_and_divided_by_the_expected_cohort():
    clip, sim, norms = 0.15, variant(clip=0.15, noise=0), []

    def combine(w, ys, clients):
        norms.extend(np.linalg.norm(y - w) for y in ys)
        return w + sum((y - w) * min(1, clip / np.linalg.norm(y - w)) for y in ys) / (0.3 * N)

    _, _, history = loops.follow(sim, combine=combine, rounds=8)
    assert min(norms) < clip < max(norms)
    assert len({m["clients"] for m in history}) > 2


@pytest.mark.slow
def test_removing_a_client_moves_the_sum_by_at_most_the_clip_even_if_it_lies_and_compresses():
    method = fs.faults("scale", fraction=1, scale=1e4) + fs.compression(keep=0.2, bits=1)

    def total(absent):
        plan = sim.plan(0)
        state, _ = sim.step(sim.init(), plan._replace(delivered=plan.clients != absent))
        return N * matrix(sim.model(state).params)

    unaccounted = replace(private(method, clip=0.5, noise=0, rate=1), guarantee=None)
    sim = simulate(unaccounted, clients_per_round=N)
    moved = [np.linalg.norm(total(client) - total(None)) for client in range(N)]
    np.testing.assert_allclose(moved, 0.5, rtol=1e-4)


def sending(change):
    """A method whose clients send `change(array, local)` for each array of their update."""
    part = fs.Part(
        name="mine",
        delta=lambda delta, local: {k: change(v, local) for k, v in delta.items()},
        metrics=lambda *_: {"epsilon": 0.0},
    )
    return fs.compose(part)


@pytest.mark.parametrize(
    ("change", "counted"),
    [
        (lambda a, local: jnp.ones(a.shape, "int8"), N),
        (
            lambda a, local: jnp.select(
                [local.index == 2, local.index == 4], [np.nan, np.inf], 1 + 0 * a
            ),
            N - 2,
        ),
    ],
    ids=["whole numbers", "not finite"],
)
def test_no_update_escapes_the_clip(change, counted):
    sim = simulate_private(private(sending(change), clip=0.5, noise=0, rate=1))
    state, (metrics,) = run(sim, 1)
    moved = matrix(sim.model(state).params) - matrix(sim.model(sim.init()).params)
    assert np.linalg.norm(moved) == pytest.approx(0.5 * counted / N, rel=1e-4)
    assert metrics["epsilon"] == math.inf


def test_with_no_updates_a_step_has_the_deviation_of_the_noise_over_the_expected_cohort():
    sim = variant(clip=2.0, noise=1.5)
    empty = [r for r in range(3000) if not len(sim.plan(r).clients)]
    first, steps = sim.init(), []
    for round in empty:
        state, metrics = sim.step(replace(first, round=round))
        steps.append(matrix(sim.model(state).params) - matrix(sim.model(first).params))
        assert metrics["delivered"] == 0
    assert len(empty) == pytest.approx(3000 * 0.7**N, rel=0.2)
    # Along rounds and along coordinates, so that a repeated key would show.
    for axis in (0, (1, 2)):
        deviation = np.sqrt(np.var(steps, axis=axis, ddof=1).mean())
        assert deviation == pytest.approx(1.5 * 2.0 / (0.3 * N), rel=0.04)
    assert abs(np.mean(steps)) < 0.08
    # A key that two arrays shared would make some pair of entries equal.
    assert np.abs(np.triu(np.corrcoef(np.reshape(steps, (len(steps), -1)).T), 1)).max() < 0.3


@pytest.mark.slow
def test_server_momentum_acts_on_the_noisy_mean():
    sim = simulate_private(private(fs.fedavgm(momentum=0.5), clip=1e9, noise=0, rate=1))
    state, m = sim.init(), 0
    w = matrix(sim.model(state).params)
    for round in range(3):
        m = 0.5 * m + np.mean([loops.sgd(w, batches(sim, round, i)) - w for i in range(N)], axis=0)
        state, w = sim.step(state)[0], w + m
    assert_close(matrix(sim.model(state).params), w)


def test_each_rounds_epsilon_is_the_accountants():
    _, history = run(variant(noise=0.8, delta=1e-3), 5)
    expected = [accountant(0.3, 0.8, rounds).get_epsilon(1e-3) for rounds in range(1, 6)]
    assert [m["epsilon"] for m in history] == expected


def test_a_rounds_renyi_divergence_is_the_papers():
    orders, found = _divergences(1, 1.3)
    np.testing.assert_allclose(found, np.array(orders) / (2 * 1.3**2))
    orders, found = _divergences(0.1, 1.3)
    for a in (2, 5, 16):
        terms = (
            math.comb(a, k) * 0.9 ** (a - k) * 0.1**k * math.exp((k * k - k) / (2 * 1.3**2))
            for k in range(a + 1)
        )
        assert found[orders.index(a)] == pytest.approx(math.log(sum(terms)) / (a - 1))


def test_calibrated_noise_is_the_least_that_meets_the_target():
    noise = fs.calibrate_noise(epsilon=2, rate=0.01, rounds=500, delta=1e-6)
    enough, less = (accountant(0.01, z, 500).get_epsilon(1e-6) for z in (noise, noise * 0.998))
    assert enough <= 2 < less


def reading(field):
    def scale(uploads, context):
        value = getattr(uploads, field)
        return value["train_loss"] if isinstance(value, dict) else 1 / jnp.maximum(value, 1)

    return fs.compose(fs.Part(name="mine", scale=scale))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: simulate_private(private(), sampler="uniform"), "Another sampler would void"),
        (lambda: simulate_private(private(), sampler=lambda g, s, c: [0]), "Another sampler"),
        (lambda: simulate_private(private(), clients_per_round=5), "cohorts of 2.1 on average"),
        (lambda: compiled().step(compiled().init(), compiled().plan(0)), "plan of your own"),
        (lambda: private(fs.compose(fs.Part(name="n", weight=lambda c: c.size))), "unequally"),
        (lambda: simulate_private(private(fs.scaffold(), rate=1)), "a second message"),
        (lambda: simulate_private(private(reading("metrics"))), "reads the clients' metrics"),
        (lambda: simulate_private(private(reading("measured"))), "reads the clients' metrics"),
        (lambda: simulate_private(private(reading("delivered"))), "or their number"),
        (lambda: simulate_private(private(sending(lambda a, _: 1j * a))), "of real numbers"),
        (lambda: private(replace(fs.fedavg(), revise_plan=lambda p, g: p)), "revises the plan"),
        (lambda: replace(private(), revise_plan=lambda p, g: p), "Replacing revise_plan"),
        (lambda: replace(private(), hparams={"dp_clip": 1, "dp_noise": 0}), "Replacing hparams"),
        (lambda: replace(private(), updates_when_empty=False), "could void the guarantee"),
        (lambda: simulate_private(private(delta=0.5)), "Set it below 0.14"),
        (lambda: private(noise=lambda round: 1.0), "dp_noise must be one number"),
        (lambda: private(noise=-1), "dp_noise must be"),
        (lambda: private(clip=0), "dp_clip must be"),
        (lambda: private(clip=None), "dp_clip must be"),
        (lambda: private(rate=1.5), "rate must be"),
        (lambda: private(delta=0), "dp_delta must be"),
        (lambda: private(private()), "privacy stage is given twice"),
        (lambda: fs.calibrate_noise(epsilon=1, rate=0.1, rounds=0), "rounds must be"),
        (lambda: fs.calibrate_noise(epsilon=0, rate=0.1, rounds=5), "dp_epsilon must be"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(build, message):
    with pytest.raises(fs.UsageError, match=message):
        build()


def test_running_statistics_are_refused():
    task = fs.make_task("logreg", federation())

    def init(key):
        return fs.Model(task.init(key).params, {"norm/mean": jnp.zeros(3)})

    def apply(model, examples, *, train):
        forward = task.apply(fs.Model(model.params, {}), examples, train=train)
        return forward._replace(buffers=model.buffers)

    with pytest.raises(fs.UsageError, match="running statistics, such as norm/mean"):
        simulate_private(private(), task=replace(task, init=init, apply=apply))


def test_client_state_is_allowed_where_nothing_is_sampled():
    sim = simulate_private(private(fs.fedper(personal="bias"), rate=1), sampler="poisson")
    assert sim.plan(0).clients.tolist() == list(range(N))


def test_the_noise_cannot_be_changed_in_place_behind_the_guarantee():
    noise = np.array(1.5)
    algorithm = private(noise=noise)
    noise[...] = 0
    with pytest.raises(TypeError, match="does not support item assignment"):
        algorithm.hparams["dp_noise"] = 0
    assert algorithm.hparams["dp_noise"] == algorithm.guarantee.noise == 1.5
