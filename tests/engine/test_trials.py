from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.trials import most_trials
from tests.support import (
    assert_close,
    devices,
    federation,
    on_four_devices,
    run,
    run_together,
    simulate,
)

ROUNDS = 3


def variants(base, *changes):
    return [
        base.variant(algorithm or base.algorithm, replace(base.training, client_lr=rate), seed)
        for algorithm, rate, seed in changes
    ]


def assert_as_alone(trial, state, rows):
    alone, history = run(trial, ROUNDS)
    assert_close(state.server, alone.server)
    for found, expected in zip(rows, history, strict=True):
        assert dict(found) == pytest.approx(dict(expected), rel=1e-4)
        np.testing.assert_array_equal(found.by_client["client"], expected.by_client["client"])
    return alone


def test_a_variant_is_the_simulation_of_its_settings():
    (variant,) = variants(simulate(fs.fedprox(mu=0.1)), (fs.fedprox(mu=2.0), 0.05, 7))
    fresh = simulate(fs.fedprox(mu=2.0), training=variant.training, seed=7)
    assert_close(run(variant, ROUNDS)[0].server, run(fresh, ROUNDS)[0].server, 0)
    with pytest.raises(fs.UsageError, match="cannot run"):
        variants(fresh, (fs.fedavg(), 0.1, 0))


def test_trials_of_one_seed_equal_their_own_runs_and_one_that_diverges_harms_none():
    changes = [(fs.fedprox(mu=1e30), 1e30, 0), (None, 0.1, 0), (fs.fedprox(mu=2.0), 0.02, 0)]
    trials = variants(simulate(fs.fedprox(mu=0.1)), *changes)
    states, rows = run_together(trials, ROUNDS)
    assert (states[0], rows[0]) == (None, [])
    for at in (1, 2):
        assert_as_alone(trials[at], states[at], rows[at])


@pytest.mark.four_devices
def test_seeds_with_client_state_on_several_devices():
    base = simulate(fs.scaffold(), devices=devices(2), clients_per_round=5, chunk_size=2)
    trials = variants(base, (None, 0.1, 0), (None, 0.1, 1), (None, 0.03, 2))
    states, rows = run_together(trials, ROUNDS)
    for at, trial in enumerate(trials):
        alone = assert_as_alone(trial, states[at], rows[at])
        kept = ([trial.client_state(one, i) for i in range(7)] for one in (states[at], alone))
        assert_close(*kept)


def test_a_server_that_needs_each_update():
    trials = variants(simulate(fs.fedgh()), (None, 0.1, 0), (None, 0.3, 1))
    states, rows = run_together(trials, ROUNDS)
    assert_as_alone(trials[1], states[1], rows[1])


def test_each_trial_has_its_own_state_for_each_example():
    def step(count, examples, client):
        return count, examples.state + client.hparams["client_lr"] * examples.fields["x"][:, 0]

    algorithm = fs.Algorithm(
        name="tally",
        init_server=lambda model, context: model,
        init_example=lambda context: 0.0,
        broadcast=lambda server, client: None,
        passes=(fs.Pass(begin=lambda _, client: 0.0, step=step, per_example=True),),
        end=lambda carry, client: fs.Upload(0.0, 1.0),
        update=lambda server, uploads, context: (server, {}),
        global_model=lambda server, context: server,
    )
    base = simulate(algorithm, clients_per_round=7, chunk_size=3)
    trials = variants(base, (None, 0.1, 0), (None, 0.5, 0))
    for trial, state in zip(trials, run_together(trials, ROUNDS)[0], strict=True):
        x = federation().splits["train"].fields["x"][:, 0]
        assert_close(trial.example_state(state), ROUNDS * trial.training_in_force.client_lr * x)


def test_convolutions_run_one_trial_at_a_time_on_a_cpu():
    images = federation(shape=(8, 8, 1))
    heavy = simulate(fs.fedavg(), images, fs.make_task("small_cnn", images))
    assert most_trials(heavy) == 1 or jax.default_backend() != "cpu"
    assert most_trials(simulate(fs.fedavg())) >= 32


@pytest.mark.parametrize("count", [1, on_four_devices(2)])
def test_trials_are_scored_in_one_pass_as_they_would_be_alone(count, monkeypatch):
    base = simulate(fs.fedavg(), devices=devices(count))
    trials = variants(base, (None, 0.1, 0), (None, 0.3, 0), (None, 0.03, 0))
    states, _ = run_together(trials, ROUNDS)
    several, passes = base.engine.global_scorer.several, []
    monkeypatch.setattr(
        base.engine.global_scorer, "several", lambda *a: passes.append(a) or several(*a)
    )
    for split, clients in (("val", None), ("test", None), ("test", [1, 4])):
        # An earlier state is none of those that were stepped last, so it is scored by itself.
        for trial, state in (*zip(trials, states, strict=True), (trials[0], trials[0].init())):
            alone = dict(base.evaluate(state, split, clients=clients))
            assert dict(trial.evaluate(state, split, clients=clients)) == pytest.approx(alone, 1e-5)
    assert len(passes) == 3


def test_a_trial_that_is_behind_catches_up_to_the_bits_of_an_unbroken_batch():
    base = simulate(fs.scaffold(), sampler="poisson")
    trials = variants(base, (None, 0.1, 0), (None, 0.3, 0), (None, 0.2, 0))
    unbroken, _ = run_together(trials, ROUNDS)
    ahead = run_together(trials, 2)[0][0]
    resumed, rows = run_together(trials, ROUNDS, [ahead, trials[1].init(), trials[2].init()])
    assert list(map(len, rows)) == [ROUNDS - 2, ROUNDS, ROUNDS]
    chex.assert_trees_all_equal(resumed, unbroken)
