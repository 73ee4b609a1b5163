"""Rounds that share a dispatch give what single steps give, and can stop after any of them."""

import signal
from dataclasses import replace

import chex
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.trials import Trials
from tests.runs.resumable import Interruption, assert_same_run, checkpoints, job, use_store
from tests.support import assert_close, run, run_together, simulate, slow


@pytest.fixture(autouse=True)
def blocks_double_however_slow_the_machine(monkeypatch):
    """So the blocks hold the rounds 1, 2, 3 to 4, 5 to 6, 7 to 10, 11 to 14, and so on."""
    monkeypatch.setattr("fedjax_sim.engine.trials._BLOCK_SECONDS", 1e6)


def counting(algorithm):
    def update(server, uploads, context):
        return algorithm.update(server, uploads, context)[0], {"arrived": uploads.delivered}

    return replace(algorithm, update=update)


def assert_same_metrics(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert repr(ours) == repr(theirs)  # names, order, types and bits
        np.testing.assert_equal(ours.by_client, theirs.by_client)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (counting(fs.scaffold()), {"fleet": fs.Fleet("lognormal", dropout=0.8)}),
        slow(fs.fedavgm(), {"sampler": "poisson", "clients_per_round": 1, "chunk_size": 1}),
        slow(fs.fedgh(), {}),
    ],
)
def test_blocks_equal_steps_to_the_bit(algorithm, options):
    sim = simulate(algorithm, **options)
    expected, history = run(sim, 16)
    assert min(one["delivered"] for one in history) == (0 if options else 4)
    (state,), (found,) = run_together([sim], 16)
    chex.assert_trees_all_equal(state, expected)
    assert_same_metrics(found, history)


def test_a_block_has_many_rounds_and_ends_at_the_horizon():
    sim, lengths = job(None, 0).simulation, []
    trials, state = Trials([sim]), sim.init()
    while state.round < 60:
        block = trials.advance([state], lambda round: min(60 - round, 20 - round % 20))
        state = block.states[0]
        lengths.append(block.rounds)
    assert {20, 40, 60} <= set(np.cumsum(lengths))
    assert len(lengths) < 12


@pytest.mark.parametrize("kind", ["device", slow("host"), slow("disk")])
def test_a_callback_stops_the_run_at_its_own_round_within_a_block(kind, tmp_path, monkeypatch):
    def fail(row):
        if row["round"] == 8:
            raise Interruption

    def terminate(row):
        if row["round"] == 13:
            signal.raise_signal(signal.SIGTERM)

    use_store(kind, monkeypatch.setattr)
    job(tmp_path / "whole", 20, eval_every=0).execute()
    for callback, error, round in ((fail, Interruption, 8), (terminate, SystemExit, 13)):
        with pytest.raises(error):
            job(tmp_path / "cut", 20, eval_every=0).execute(callback)
        assert checkpoints(tmp_path / "cut")[-1] == round
    job(tmp_path / "cut", 20, eval_every=0).execute()
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_divergence_within_a_block_names_its_round_and_keeps_the_state_before(tmp_path):
    base = job(None, 0).simulation
    exploding = replace(base.training, server_lr=lambda round: 1.0 if round != 8 else np.inf)
    doomed = base.variant(base.algorithm, exploding, base.seed)
    failed = job(tmp_path, 20, doomed, eval_every=0)
    with pytest.raises(fs.DivergedError, match="round 9") as raised:
        failed.execute()
    assert (raised.value.round, checkpoints(tmp_path)) == (9, [8])
    expected = run(base, 8)[0]
    chex.assert_trees_all_equal(failed.state.server, expected.server)
    chex.assert_trees_all_equal(failed.state.clients.rows, expected.clients.rows)

    states, rows = run_together([doomed, base.variant(base.algorithm, base.training, 0)], 12)
    assert (states[0], list(map(len, rows))) == (None, [8, 12])
    assert_close(states[1].server, run(base, 12)[0].server)


def test_a_schedule_sees_what_the_callback_did_in_the_round_before(tmp_path):
    base, rate = job(None, 0).simulation, [1.0]

    def freeze(row):
        rate[0] *= row["round"] != 8

    steered = replace(base.training, server_lr=lambda round: rate[0])
    run_ = job(tmp_path, 14, base.variant(base.algorithm, steered, base.seed), eval_every=0)
    run_.execute(freeze)
    chex.assert_trees_all_equal(base.model(run_.state), base.model(run(base, 8)[0]))
