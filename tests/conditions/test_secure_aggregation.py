"""Secure aggregation's rounding, exact sums, bytes and threshold."""

import numpy as np
import pytest

import fedjax_sim as fs
from tests.algos import loops
from tests.algos.loops import follow, sgd
from tests.algos.test_conformance import linear
from tests.support import assert_close, batches, matrix, on_four_devices, run, simulate, slow


@pytest.mark.slow
@pytest.mark.parametrize(("cohort", "width"), [(None, 32), (4, 25), (7, 25), (8, 26)])
def test_it_is_fedavg_to_a_level_and_an_entry_travels_in_the_bits_of_the_sum(cohort, width):
    sim = simulate(fs.secure_aggregation(cohort=cohort, range=1.0))
    metrics = follow(sim)[2][-1]
    assert set(metrics.by_client["bytes_up"]) == {np.ceil(21 * width / 8)}
    assert metrics["secure_clipped"] == 0


@pytest.mark.slow
def test_rounding_is_unbiased_and_within_a_level_and_larger_entries_are_clipped():
    centres = ((0.3, -0.11, 9.0), (-0.05, 0.4, 9.0))
    data, task = loops.bowls(centres, (1, 1))
    algorithm = fs.secure_aggregation(bits=3, range=1.0)
    sim = simulate(algorithm, data, task, training=fs.Training(client_lr=1.0))
    zero, found = fs.Model({"y": np.zeros(3)}, {}), []
    for seed in range(200):
        other = sim.variant(algorithm, sim.training, seed)
        state, metrics = other.step(other.init(zero))
        found.append(other.model(state).params["y"])
    errors = np.array(found) - np.clip(centres, -1, 1).mean(axis=0)
    assert 0.05 < np.abs(errors).max() < 2 / 8 and np.abs(errors.mean(axis=0)).max() < 0.02
    assert metrics["secure_clipped"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("options", [slow({"chunk_size": 3}), on_four_devices({})])
def test_the_order_of_the_clients_changes_no_bit(options):
    sim = simulate(fs.secure_aggregation(), clients_per_round=7, **options)
    plan = sim.plan(0)._replace(steps=np.ones(7, int))
    orders = (np.random.default_rng(seed).permutation(7) for seed in range(3))
    plans = [fs.Plan(*(column[order] for column in plan)) for order in orders]
    first, *others = (sim.model(sim.step(sim.init(), one)[0]) for one in plans)
    assert_close(others, [first] * 2, 0)


@pytest.mark.slow
def test_a_round_below_the_threshold_is_paid_for_and_changes_no_state():
    algorithm = fs.secure_aggregation(threshold=3) + fs.feddyn()
    sim, plain = (simulate(one, fleet=fs.Fleet(dropout=0.4)) for one in (algorithm, fs.fedavg()))
    state, lost = sim.init(), []
    for round in range(8):
        before = (
            matrix(sim.model(state).params),
            np.array(state.clients.rows.parts["feddyn"]["head/bias"]),
        )
        state, metrics = sim.step(state)
        after = (
            matrix(sim.model(state).params),
            np.array(state.clients.rows.parts["feddyn"]["head/bias"]),
        )
        survivors = plain.plan(round).delivered.sum()
        lost.append(survivors < 3)
        assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [lost[-1]] * 2
        assert (metrics["delivered"], metrics["bytes_up"]) == (
            0 if lost[-1] else survivors,
            84 * survivors,
        )
    assert 0 < sum(lost) < 8


@pytest.mark.slow
def test_the_mean_is_over_the_survivors():
    sim = simulate(fs.secure_aggregation(threshold=1, range=1.0), fleet=fs.Fleet(dropout=0.5))
    w, plan = matrix(sim.model(sim.init()).params), sim.plan(0)
    clients = plan.clients[plan.delivered]
    assert 0 < len(clients) < 4
    expected = loops.by_size(sim)(w, [sgd(w, batches(sim, 0, i)) for i in clients], clients)
    assert_close(matrix(sim.model(run(sim, 1)[0]).params), expected)


@pytest.mark.slow
def test_it_conforms():
    fs.check_algorithm(fs.secure_aggregation() + fs.scaffold(), *linear(), bytes_up=lambda p: 8 * p)


def test_a_sum_that_could_overflow_or_never_be_decoded_is_refused():
    fs.secure_aggregation(cohort=1023)
    with pytest.raises(fs.UsageError, match="Lower secure_bits to 21"):
        fs.secure_aggregation(cohort=1024)
    with pytest.raises(fs.UsageError, match="room for a cohort of 3, not 4"):
        simulate(fs.secure_aggregation(cohort=3))
    with pytest.raises(fs.UsageError, match="no cohort of 4 can meet"):
        simulate(fs.secure_aggregation(threshold=5))
